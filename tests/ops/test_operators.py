"""Every public operation under opcheck, torch.compile and its CUDA graphs."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vortex_kernels as vk
from tests.ops.attention.oracle import offsets
from tests.support import run_python
from vortex_kernels.integrations import flash_attn, flash_mla, sageattention
from vortex_kernels.ops import rotary

# A verdict that another test has stored could move `sdpa` to torch.
pytestmark = pytest.mark.usefixtures("tuning_folder")


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def heads_inside(device, length):
    return [random(device, 4, length, heads, 64).transpose(1, 2) for heads in (16, 4, 4)]


def padding(device, length):
    return torch.rand(4, 1, 1, length, device=device) > 0.2


def concat(k_nope, k_rope):
    k = k_nope.new_empty(len(k_nope), 4, 192)
    vk.concat_mla_k(k, k_nope, k_rope)
    return k


def cached(device, length, *row):
    """Three sequences of one new token, in a cache of pages of 16."""
    table = torch.randperm(3 * length, device=device).int().view(3, length)
    lengths = torch.tensor([length, 1, 2 * length], dtype=torch.int32, device=device)
    return [random(device, 3 * length, 16, *row), table, lengths]


def append(cache, table, lengths, k):
    k_cache, v_cache = cache.clone(), cache.clone()
    vk.append_to_cache(k_cache, v_cache, table, lengths, k, -k)
    return k_cache, v_cache


def write(cache, slots, k):
    k_cache, v_cache = cache.clone(), cache.clone()
    vk.write_to_cache(k_cache, v_cache, slots, k, -k)
    return k_cache, v_cache


def to_write(device, length):
    slots = torch.randperm(16 * length, device=device)[:length]
    return [random(device, length, 16, 2, 128), slots, random(device, length, 2, 128)]


def drafts(q, cache, table, lengths, mask):
    options = {"mask": mask, "out": torch.empty_like(q), "batch_invariant": True}
    return vk.paged_attention(q, cache, cache, table, lengths, **options)


def to_draft(device, length):
    mask = torch.rand(3, 2, 2, device=device) > 0.3
    return [random(device, 6, 8, 128), *cached(device, length, 2, 128), mask]


def to_turn(device, length):
    """q, k, the tables of a rotary embedding, and each sequence's first position."""
    first = torch.tensor([length - 2, 1, 9], dtype=torch.int32, device=device)
    return [*random(device, 2, 3, 2, 4, 64), *random(device, 2, length, 16), first]


def slopes_for(x):
    return 0.5 ** torch.arange(1.0, x.shape[-2] + 1, device=x.device)


def decode(cache, q, k, cos, sin, used):
    k_cache, v_cache = cache.clone(), cache.clone()
    options = {"cache_leftpad": used // 2, "causal": True, "alibi_slopes": slopes_for(q)}
    out = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, -k, cos, sin, used, **options)
    return out, k_cache, v_cache


def sparse(q, cache, extra, indices, sinks):
    return vk.sparse_mla(q, cache, indices, scale=0.1, sinks=sinks, extra=(extra, indices // 2))


def chosen(device, length):
    q, caches = random(device, length, 4, 576), random(device, 2, length, 576)
    return [q, *caches, torch.randint(-1, length, (length, 5), device=device), random(device, 4)]


# A function, and what makes its inputs from a device and a length.
OPERATIONS = {
    "attention": (lambda *x: vk.attention(*x, causal=True), heads_inside),
    "options": (
        lambda q, k, v, mask: vk.attention(
            q, k, v, mask=mask, window=(50, 9), softcap=20.0, scale=0.1, return_lse=True
        ),
        lambda *size: [*heads_inside(*size), padding(*size)],
    ),
    "int8": (lambda *x: vk.attention(*x, precision="int8"), heads_inside),
    "varlen": (
        lambda q, k, v, starts: vk.attention_varlen(q, k, v, starts, starts, len(q), len(k)),
        lambda device, n: [*random(device, 3, n, 4, 64), offsets([30, n - 30], device)],
    ),
    "mla": (
        vk.mla_attention,
        lambda device, n: [random(device, n, *s) for s in ((4, 192), (4, 128), (1, 64), (4, 128))],
    ),
    "merge": (
        lambda a, b, x, y: vk.merge_attention([a, b], [x, y]),
        lambda device, n: [*random(device, 2, 2, 4, n, 64), *random(device, 2, 2, 4, n).float()],
    ),
    "paged": (
        lambda q, cache, *rest: vk.paged_attention(q, cache, cache, *rest, return_lse=True),
        lambda device, n: [random(device, 3, 8, 128), *cached(device, n, 2, 128)],
    ),
    "mla_decode": (
        lambda *x: vk.mla_decode(*x, scale=0.1),
        lambda device, n: [random(device, 3, 16, 576), *cached(device, n, 576)],
    ),
    "sparse_mla": (sparse, chosen),
    "select_keys": (
        lambda q, k, weights, ends: vk.select_keys(q, k, weights, 9, ends=ends),
        lambda device, n: [
            *(random(device, n, *shape) for shape in ((4, 128), (128,), (4,))),
            torch.arange(n, device=device),
        ],
    ),
    "append": (append, lambda device, n: [*cached(device, n, 2, 128), random(device, 3, 2, 128)]),
    "write": (write, to_write),
    "drafts": (drafts, to_draft),
    "rotary": (lambda *x: rotary.rotate(rotary.Inputs(*x), True, True), to_turn),
    "concat": (concat, lambda device, n: [random(device, n, 4, 128), random(device, n, 1, 64)]),
    "absorb": (
        vk.concat_mla_absorb_q,
        lambda device, n: [random(device, n, 4, 512), random(device, n, 4, 64)],
    ),
}
THROUGH_SDPA = {
    "sdpa": (
        lambda *x: vk.sdpa(*x, enable_gqa=True),
        lambda *size: [*heads_inside(*size), padding(*size)],
    ),
    "sdpa 5-D": (vk.sdpa, lambda device, n: list(random(device, 3, 2, 3, 4, n, 64))),
    "ModelNew": (vk.ModelNew(causal=True, precision="int8"), heads_inside),
}
ADAPTERS = {
    "flash_attn": (
        lambda qkv: flash_attn.flash_attn_qkvpacked_func(
            qkv, causal=True, window_size=(50, -1), alibi_slopes=slopes_for(qkv)
        ),
        lambda device, n: [random(device, 2, n, 3, 4, 64)],
    ),
    "flash_attn_varlen": (
        lambda qkv, starts: flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, len(qkv)),
        lambda device, n: [random(device, n, 3, 4, 64), offsets([30, n - 30], device)],
    ),
    "flash_attn_with_kvcache": (
        decode,
        lambda device, n: [random(device, 3, n, 4, 64), *to_turn(device, n)],
    ),
    "flash_mla": (
        lambda q, kv, _, indices, sinks: flash_mla.flash_mla_sparse_fwd(
            q, kv[:, None], indices[:, None], 0.1, attn_sink=sinks
        ),
        chosen,
    ),
    "sageattn": (
        lambda *x: sageattention.sageattn(*x, "NHD", is_causal=True),
        lambda device, n: list(random(device, 3, 2, n, 4, 64)),
    ),
}
EVERY = OPERATIONS | THROUGH_SDPA | ADAPTERS


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def is_infra_mode(cls):
        """Like a tracer. Under any other mode, `sdpa` leaves the call to torch."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "vortex_kernels":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*OPERATIONS, "ModelNew"])
def test_opcheck(device, name):
    function, make = EVERY[name]
    with Recorder() as recorder:
        function(*make(device, 70))
    ((operator, arguments),) = recorder.calls
    torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("name", ["attention", "varlen", "mla", "sparse_mla"])
def test_opcheck_with_gradients(device, name):
    function, make = EVERY[name]
    inputs = [x.requires_grad_(x.is_floating_point()) for x in make(device, 70)]
    with Recorder() as recorder:
        function(*inputs).sum().backward()
    (forward, arguments), (backward, saved) = recorder.calls
    torch.library.opcheck(forward, arguments)
    with torch.no_grad():
        torch.library.opcheck(backward, [x.detach() if torch.is_tensor(x) else x for x in saved])


@pytest.mark.parametrize("name", EVERY)
def test_one_full_graph_serves_every_length(device, name):
    function, make = EVERY[name]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for length in (70, 131, 300):
        inputs = make(device, length)
        with torch.compiler.set_stance("default" if length == 70 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["attention", "sdpa", "flash_attn", "sparse_mla"])
def test_a_compiled_backward(device, name):
    function, make = EVERY[name]
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for length in (70, 131):
        inputs = [x.requires_grad_(x.is_floating_point()) for x in make(device, length)]
        found, expected = (
            torch.autograd.grad(each(*inputs).square().sum(), inputs[:3])
            for each in (compiled, function)
        )
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY)
def test_reduce_overhead(name):
    function, make = EVERY[name]
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    for _ in range(4):  # A warm-up, the recording, and replays.
        inputs = make("cuda", 600)
        torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=0, rtol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_first_call_on_a_cold_cache(cache):
    script = """
import torch, vortex_kernels as vk
def block(x): return vk.attention(x, x, x, causal=True)
compiled = torch.compile(block, fullgraph=True, dynamic=True, mode="reduce-overhead")
for _ in range(3):
    x = torch.randn(8, 16, 600, 64, device="cuda").bfloat16()
    assert torch.equal(compiled(x), block(x))
"""
    assert "compiling" in run_python("-c", script).stderr


def test_a_bad_argument_is_named_when_the_graph_runs(device):
    compiled = torch.compile(vk.attention, fullgraph=True, backend="aot_eager")
    q, k, v = heads_inside(device, 70)
    with pytest.raises(vk.UnsupportedInput, match="k has 3 heads"):
        compiled(q, k[:, :3], v[:, :3])


def test_export_keeps_the_operator(device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return vk.attention(q, k, v, causal=True)

    inputs = tuple(heads_inside(device, 70))
    exported = torch.export.export(Layer(), inputs)
    assert "vortex_kernels.attention" in str(exported)
    assert torch.equal(exported.module()(*inputs), Layer()(*inputs))


@pytest.mark.parametrize(
    "text",
    [
        x
        for path in sorted(Path(__file__).parent.glob("schemas_v*.txt"))
        for x in path.read_text().splitlines()
    ],
    ids=lambda text: text.partition("(")[0],
)
def test_the_schemas_in_exported_programs_still_hold(text):
    released = torch._C.parse_schema(text)
    operator = getattr(torch.ops.vortex_kernels, released.name.partition("::")[2])
    assert operator.default._schema.is_backward_compatible_with(released)
