"""What is traced when, what is refused, and torch.compile."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as torchs
from torch.utils.checkpoint import checkpoint

import vortex_kernels as vk
from tests.ops.attention.flex import variants
from tests.ops.attention.flex.variants import alibi, causal, check
from tests.ops.attention.oracle import error, exact, random_qkv
from tests.support import DEVICES
from vortex_kernels.ops.attention.variants import functions, program

SLOPE = 0.1
TABLE = torch.randn(4, 50)


@pytest.fixture
def qkv():
    return random_qkv("cpu", queries=50, dim=16, dtype=torch.float32)


def text_of(score_mod):
    return functions.program_of(score_mod, None, torch.empty(0))[0]


class Slopes(torch.nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.register_buffer("slopes", torch.rand(heads))
        self.config = types.SimpleNamespace(reach=9)

    def distance(self, q, k):
        return abs(q - k).clamp(max=self.config.reach)

    def score_mod(self, s, b, h, q, k):
        return F.silu(s) - self.slopes[h] * self.distance(q, k)


def test_a_warm_call_does_not_run_the_function(qkv, monkeypatch):
    def made(table):
        return lambda s, b, h, q, k: alibi(s, b, h, q, k) + table[h, k] * math.log(2)

    check(*qkv, made(torch.randn(4, 50)))
    check(*qkv, Slopes(4).score_mod)
    monkeypatch.setattr(functions, "Notes", None)
    check(*qkv, made(torch.randn(9, 70)))
    check(*qkv, Slopes(6).score_mod)


def test_whatever_a_function_reads_may_change(qkv, monkeypatch):
    number, tensor = 1.0, torch.randn(4)
    items, settings = [{"gain": 1.0}], types.SimpleNamespace(function=torch.sin)
    layer, holder = Slopes(4), types.SimpleNamespace(gain=1.0)
    each = [
        layer.score_mod,
        lambda s, b, h, q, k: s + settings.function(k),
        lambda s, b, h, q, k: s * (lambda whole: whole.gain)(holder),
        lambda s, b, h, q, k: s * number + SLOPE * k + tensor[h] * q * k / 100,
        lambda s, b, h, q, k: s * items[0]["gain"] + settings.function(k),
        lambda s, b, h, q, k: s * len(tensor) / 4,
        lambda s, b, h, q, k: s * tensor.exp()[h] * tensor[0].item(),
    ]
    before = [check(*qkv, function) for function in each]
    number, tensor, items[0]["gain"], settings.function = 2.0, torch.randn(6), 2.0, torch.cos
    layer.config.reach, holder.gain = 3, 2.0
    for function, old in zip(each, before, strict=True):
        assert not torch.equal(check(*qkv, function), old)
    monkeypatch.setitem(globals(), "SLOPE", -0.1)
    tensor.neg_()
    for function in each:
        check(*qkv, function)


@pytest.mark.parametrize("size_of", [lambda x: x.shape[0], len, torch.numel, lambda x: x.size(-1)])
def test_the_size_of_a_row_may_change(qkv, monkeypatch, size_of):
    def made(table):
        return lambda s, b, h, q, k: s + table[h, k % size_of(table[h])]

    for width in (8, 32, 8):
        table = torch.randn(4, width)
        bias = table[:, None, torch.arange(50) % width]
        assert error(vk.flex_attention(*qkv, made(table)), exact(*qkv, mask=bias)[0]) < 1e-5


def test_a_warm_call_on_vectors_does_not_run_the_function(qkv, monkeypatch):
    def made(points):
        return lambda s, b, h, q, k: s - (points[q] - points[k]).norm(dim=-1)

    variants.check_gradients(qkv, made, [torch.randn(50, 2)])
    check(*qkv, made(torch.randn(50, 3)))
    monkeypatch.setattr(functions, "Notes", None)
    check(*qkv, made(torch.randn(50, 3)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_number_means_the_same_baked_in_and_as_an_argument(device, monkeypatch):
    qkv, table = random_qkv(device, queries=50), torch.randn(50, device=device).bfloat16()

    def results(*numbers):
        monkeypatch.setattr(functions, "_baked", {})
        monkeypatch.setattr(functions, "_by_closure", {})
        for x in numbers:
            out = vk.flex_attention(
                *qkv, lambda s, b, h, q, k, x=x: s + table[k] / x - (x - table[q]) * (table[k] + x)
            )
        return out

    assert torch.equal(results(0.07), results(0.5, 0.3, 0.07))
    bias = table / 0.07 - (0.07 - table[:, None]) * (table + 0.07)
    assert error(results(0.5, 0.3, 0.07), exact(*qkv, mask=bias)[0]) < 0.02


def test_a_function_may_read_torchs_settings(qkv):
    def score_mod(s, b, h, q, k):
        return s * 2 if torch.is_grad_enabled() else s

    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            check(*qkv, score_mod)


def test_a_number_that_keeps_changing_becomes_an_argument(device):
    qkv, texts = random_qkv(device, queries=50), set()

    def made(offset, gain):
        return lambda s, b, h, q, k: (
            s * gain + ((q + offset) // 3 % 5 == k.clamp(offset, 40) % 5) * 2
        )

    for offset in (4, -7, 9, 2**40, -1, 4):
        check(*qkv, made(offset, 1 + offset % 5 / 7))
        texts.add(text_of(made(offset, 1 + offset % 5 / 7)))
    assert len(texts) == 3


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def writes(s, b, h, q, k):
    TABLE[h, q] = s


REFUSED = {
    "cannot branch": lambda s, b, h, q, k: s if q > k else -s,
    "make a number": lambda s, b, h, q, k: math.exp(s),
    "lgamma.*no translation": lambda s, b, h, q, k: s.lgamma(),
    "rand_like.*no translation": lambda s, b, h, q, k: s + torch.rand_like(s),
    r"shape \[50\]": lambda s, b, h, q, k: s + TABLE[h].sum(),
    "cumsum has no translation": lambda s, b, h, q, k: s + TABLE[:, k].cumsum(0)[1],
    "too many indices": lambda s, b, h, q, k: TABLE[h, q, k],
    "one signed integer": lambda s, b, h, q, k: TABLE[h, s],
    "autograd.Function": lambda s, b, h, q, k: Rounded.apply(s),
    "complex64": lambda s, b, h, q, k: s.to(torch.complex64).real,
    "view.dtype": lambda s, b, h, q, k: s.view(torch.int32),
    "NameError": lambda s, b, h, q, k: s + undefined,  # noqa: F821
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_has_the_users_line(qkv, reason):
    line = REFUSED[reason].__code__.co_firstlineno
    with pytest.raises(vk.UnsupportedInput, match=rf"(?s){reason}.*test_functions.py:\d+") as error:
        vk.flex_attention(*qkv, REFUSED[reason])
    assert f":{line}: " in str(error.value) or reason == "autograd.Function"


def test_a_captured_tensor_is_never_written(qkv):
    before = TABLE.clone()
    with pytest.raises(vk.UnsupportedInput, match=r"(?s)writes to a tensor.*TABLE\[h, q\] = s"):
        vk.flex_attention(*qkv, writes)
    assert torch.equal(TABLE, before)


def test_bad_arguments_are_named(qkv):
    q, k, v = qkv
    block_mask = vk.create_block_mask(causal, None, None, 50, 50, "cpu")
    broken = vk.create_block_mask(causal, None, None, 50, 50, "cpu")
    broken.kv_indices.fill_(-1)
    empty, many = torch.empty(0), torch.randn(21, 50).unbind()
    calls = {
        "enable_gqa": lambda: vk.flex_attention(q, k[:, :2], v[:, :2]),
        "kernel_options": lambda: vk.flex_attention(*qkv, kernel_options={"BLOCK_M": 64}),
        "LSE alone": lambda: vk.flex_attention(*qkv, return_aux=torchs.AuxRequest(True, True)),
        "precision is 'auto'": lambda: vk.flex_attention(*qkv, precision="auto"),
        "block_mask is a Tensor": lambda: vk.flex_attention(*qkv, block_mask=q),
        "for 50 queries": lambda: vk.flex_attention(q[:, :, 1:], k, v, None, block_mask),
        "batch and heads of": lambda: vk.flex_attention(
            *qkv, None, vk.create_block_mask(causal, 3, 1, 50, 50, "cpu")
        ),
        "out of range": lambda: vk.flex_attention(*qkv, None, broken),
        r"shape \[0\]": lambda: vk.flex_attention(*qkv, lambda s, b, h, i, j: empty[j]),
        "read 21 tensors": lambda: vk.flex_attention(
            *qkv, lambda s, b, h, i, j: sum(x[j] for x in many)
        ),
        "returns torch.int64": lambda: vk.create_block_mask(lambda b, h, i, j: i, 1, 1, 9, 9),
        "Q_LEN is 0": lambda: vk.create_block_mask(causal, 1, 1, 0, 9),
        "no gradient": lambda: vk.flex_attention(
            q.clone().requires_grad_(), k, v, precision="int8"
        ),
    }
    for message, call in calls.items():
        with pytest.raises(vk.UnsupportedInput, match=message):
            call()


def test_the_source_holds_no_text_of_the_users():
    def secret_name(secret_score, b, h, q, k):
        return F.gelu(secret_score, approximate="tanh") + TABLE[h, k]

    source = vk.flex_source(secret_name, causal)
    assert "::tanh(" in source and "at.query >= at.key" in source
    assert "secret" not in source and "TABLE" not in source
    with pytest.raises(KeyError):
        program.parse(text_of(secret_name).replace('"tanh"', '"system"'))
    with pytest.raises(vk.UnsupportedInput, match="upgrade"):
        program.parse(text_of(secret_name).replace('"version": 1', '"version": 2'))


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 41, device=device))

    def forward(self, q, k, v, ids):
        offset = k.shape[2] - q.shape[2]

        def score_mod(score, b, h, i, j):
            score += self.table[h, (i + offset - j).clamp(-20, 20)]
            return torch.where(j == 3, torch.tensor(-math.inf), F.silu(score))

        shown = torchs.and_masks(lambda b, h, i, j: ids[b, i + offset] == ids[b, j])
        block_mask = vk.create_block_mask(shown, len(q), None, q.shape[2], k.shape[2], q.device)
        return vk.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True)


def step(layer, run, q, k, v, ids):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = run(*leaves, ids)
    return out, *torch.autograd.grad(out.float().square().sum(), [*leaves, layer.table])


def assert_same_step(layer, run, device, queries, keys):
    given = *random_qkv(device, 2, 4, 2, queries, keys), variants.document_ids(2, keys, 90, device)
    for found, expected in zip(step(layer, run, *given), step(layer, layer, *given), strict=True):
        assert error(found, expected.double()) < 0.005


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_whole_and_for_changing_lengths(device):
    torch.compiler.reset()
    layer, backend = Layer(device), "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for lengths in ((200, 200), (150, 333)):
        assert_same_step(layer, compiled, device, *lengths)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(layer, compiled, device, 140, 300)


def test_vectors_inside_torch_compile(qkv):
    points = torch.randn(1, 50, 3)

    def score_mod(s, b, h, q, k):
        x, _, _ = points[0, k].unbind(-1)
        return s - ((points[0, q] - points[0, k]) ** 2).sum(-1) + x * points[0, q][..., 1]

    torch.compiler.reset()
    compiled = torch.compile(vk.flex_attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*qkv, score_mod), check(*qkv, score_mod))


def test_what_torch_compile_cannot_follow_runs_outside_its_graph(qkv):
    def in_place(s, b, h, q, k):
        return torch.relu_(s * 2)

    # torch 2.11 raises for the first. What matters is that its call is not silently left out.
    each = [in_place, lambda s, b, h, q, k: s - abs(q - k)][torch.__version__ < "2.12" :]
    for score_mod in each:
        torch.compiler.reset()
        compiled = torch.compile(vk.flex_attention, backend="aot_eager")
        assert torch.equal(compiled(*qkv, score_mod), check(*qkv, score_mod))
    with pytest.raises(vk.UnsupportedInput, match=r"autograd\.Function"):
        compiled(*(x.requires_grad_() for x in qkv), REFUSED["autograd.Function"])


def test_checkpointing_autocast_and_inference_mode(device):
    layer = Layer(device)
    assert_same_step(layer, lambda *x: checkpoint(layer, *x, use_reentrant=False), device, 99, 99)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        check(*random_qkv(device), lambda s, b, h, q, k: s.exp().log1p())


def test_an_exported_program_is_saved_and_loaded(tmp_path):
    layer, path = Layer("cpu"), tmp_path / "layer.pt2"
    given = *random_qkv("cpu", 2, 4, 2), variants.document_ids(2, 200, 90, "cpu")
    torch.export.save(torch.export.export(layer, given), path)
    assert torch.equal(torch.export.load(path).module()(*given), layer(*given))


def test_the_operators_pass_opcheck(device):
    leaves = [x.requires_grad_() for x in random_qkv(device, 2, 4, 2)]
    table = torch.randn(200, device=device, requires_grad=True)
    text, tensors = functions.program_of(lambda s, b, h, q, k: s * table[k], causal, leaves[0])
    lists = vk.create_block_mask(causal, None, None, 200, 200, device).as_tuple()[2:6]
    given = *leaves, [*tensors, *lists], text, [128, 128], None, "exact", None
    torch.library.opcheck(torch.ops.vortex_kernels.flex_attention, given, atol=0.05, rtol=0.05)
    given = leaves[0].detach(), [table.detach()], text, [64, 32]
    torch.library.opcheck(torch.ops.vortex_kernels.block_lists, given)
