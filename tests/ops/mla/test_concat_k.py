import pytest
import torch

import vortex_kernels as vk
from tests.ops.mla.support import LAYOUTS, random_bits
from tests.support import Guarded, needs_gpu_memory, same_bits


def deepseek(device, tokens=33, heads=128):
    k_nope = random_bits(device, tokens, heads, 256)[..., :128]
    return random_bits(device, tokens, heads, 192), k_nope, random_bits(device, tokens, 1, 64)


def check(k, k_nope, k_rope):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[k.element_size()]
    nope, rope = k_nope.view(bits).clone(), k_rope.view(bits).clone()
    assert vk.concat_mla_k(k, k_nope, k_rope) is None
    assert torch.equal(k.view(bits), torch.cat([nope, rope.expand(-1, k.shape[1], -1)], -1))
    assert torch.equal(k_nope.view(bits), nope)
    assert torch.equal(k_rope.view(bits), rope)


@pytest.mark.parametrize(
    ("heads", "nope", "rope", "dtype"),
    [
        (128, 128, 64, torch.bfloat16),
        (128, 128, 64, torch.float16),
        (12, 128, 64, torch.float8_e4m3fn),
        (17, 128, 64, torch.float32),
        (1, 512, 64, torch.bfloat16),
        (17, 100, 28, torch.bfloat16),
        (12, 7, 3, torch.float8_e5m2),
        (3, 5, 0, torch.float64),
        (3, 0, 8, torch.bfloat16),
        (65_536, 8, 8, torch.bfloat16),
    ],
    ids=str,
)
def test_equals_cat_and_writes_nothing_else(device, heads, nope, rope, dtype):
    for tokens in (1, 37):
        output = Guarded(tokens * heads * (nope + rope), dtype, device)
        check(
            output.inside.view(tokens, heads, nope + rope),
            random_bits(device, tokens, heads, 2 * nope, dtype=dtype)[..., :nope],
            random_bits(device, tokens, 1, rope, dtype=dtype),
        )
        assert output.guards_intact()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    tensors = deepseek(device, heads=12)
    check(*tensors)  # A plan for the usual layout must not be mistaken for this one's.
    check(*LAYOUTS[layout](*deepseek(device, heads=12)))


def test_output_interleaved_with_its_input_leaves_the_gaps_alone(device):
    buffer = random_bits(device, 33, 12, 336)
    gaps = buffer[..., 320:].clone()
    check(buffer[..., :192], buffer[..., 192:320], random_bits(device, 33, 1, 64))
    assert same_bits(buffer[..., 320:], gaps)


def test_zero_tokens_compile_and_launch_nothing(device, cache):
    check(*deepseek(device, tokens=0, heads=5))
    assert not cache.exists()


@pytest.mark.gpu
def test_90000_tokens_with_no_extra_memory():
    needs_gpu_memory(14)
    k, k_nope, k_rope = deepseek("cuda", tokens=90_000)
    assert k.numel() > 2**31
    torch.cuda.reset_peak_memory_stats()
    vk.concat_mla_k(k, k_nope, k_rope)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    for start in range(0, 90_000, 5_000):
        part = slice(start, start + 5_000)
        assert same_bits(k[part], torch.cat([k_nope[part], k_rope[part].expand(-1, 128, -1)], -1))


@pytest.mark.gpu
def test_token_stride_of_2_to_the_30():
    needs_gpu_memory(6)
    buffer = torch.empty(2**31 + 2**14, dtype=torch.bfloat16, device="cuda")
    sources = deepseek("cuda", tokens=3, heads=12)
    views = (
        buffer.as_strided(source.shape, (2**30, source.shape[2], 1), 4096 * i).copy_(source)
        for i, source in enumerate(sources)
    )
    check(*views)


@pytest.mark.gpu
def test_side_stream_and_graph_replay():
    k, k_nope, k_rope = deepseek("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)
        check(k, k_nope.normal_(), k_rope)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        vk.concat_mla_k(k, k_nope, k_rope)
    k_nope.normal_()
    k_rope.normal_()
    graph.replay()
    assert same_bits(k, torch.cat([k_nope, k_rope.expand(-1, 128, -1)], -1))


def test_autograd_learns_that_k_changed(device):
    k, k_nope, k_rope = deepseek(device)
    loss = (torch.ones((), device=device, requires_grad=True) * k).sum()
    vk.concat_mla_k(k, k_nope, k_rope)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_under_inference_mode_and_torch_compile(device):
    with torch.inference_mode():
        check(*deepseek(device))
    k, k_nope, k_rope = deepseek(device)
    torch.compile(vk.concat_mla_k, backend="eager")(k, k_nope, k_rope)
    assert same_bits(k[..., :128], k_nope)


BAD = {
    "k_rope is a NoneType": lambda k, n, r: (k, n, None),
    "k_nope is torch.float16, but k is torch.bfloat16": lambda k, n, r: (k, n.half(), r),
    "k_rope is on meta": lambda k, n, r: (k, n, r.to("meta")),
    r"k_rope has shape \[33, 64\]": lambda k, n, r: (k, n, r[:, 0]),
    r"k_rope has shape \[33, 128, 64\]": lambda k, n, r: (k, n, r.expand(-1, 128, -1)),
    r"k_nope has shape \[32": lambda k, n, r: (k, n[1:], r),
    "k is 192 wide": lambda k, n, r: (k, n, r[..., :32]),
    "k overlaps k_nope": lambda k, n, r: (k, k[..., 64:], r),
    "k overlaps k_rope": lambda k, n, r: (k, n, k.view(-1)[-33 * 64 :].view(33, 1, 64)),
    "its elements overlap": lambda k, n, r: (k[:1].expand_as(k), n, r),
    "k_nope requires a gradient": lambda k, n, r: (k, n.requires_grad_(), r),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_change_nothing(device, message):
    k, k_nope, k_rope = deepseek(device)
    check(*deepseek(device))
    before = k.clone()
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.concat_mla_k(*BAD[message](k, k_nope, k_rope))
    assert same_bits(k, before)


def test_an_overlap_is_noticed_in_a_layout_that_has_a_plan(device, loaded_launcher):
    memory = torch.randn(4 * 2 * 24 + 2 * 4 * 8, device=device)
    k, k_nope = memory[32:-32].view(4, 2, 24), torch.randn(4, 2, 16, device=device)
    for apart in (memory[:32], memory[-32:]):
        check(k, k_nope, apart.view(4, 1, 8))
    for touching in (memory[4:36], memory[-36:-4]):
        with pytest.raises(vk.UnsupportedInput, match="k overlaps k_rope"):
            vk.concat_mla_k(k, k_nope, touching.view(4, 1, 8))


@pytest.mark.gpu
def test_two_devices():
    k, k_nope, k_rope = deepseek("cuda")
    with pytest.raises(vk.UnsupportedInput, match="k_rope is on cpu, but k is on cuda"):
        vk.concat_mla_k(k, k_nope, k_rope.cpu())
