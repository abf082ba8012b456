import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import layouts, packing
from tests.ops.attention.oracle import assert_matches, error, exact, offsets
from tests.ops.attention.rounding import RANDOM_NORMAL_ERROR, has_fp8_values
from tests.ops.attention.two_part_keys import batched, check, deepseek, whole
from tests.support import needs_gpu_memory, same_bits


@pytest.fixture
def device(every_path, poisoned_outputs):
    return every_path


@pytest.mark.parametrize("heads", [1, 5, 128])
@pytest.mark.large
def test_any_head_count_and_causal_by_default(device, heads):
    tensors = deepseek(device, heads=heads)
    out = check(*tensors)
    assert out.shape == (300, heads, 128)
    assert out.is_contiguous()
    assert same_bits(vk.mla_attention(*tensors), out)


@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_lengths(device, causal):
    for queries, keys in [(1, 1), (2, 5), (5, 2), (65, 700), (700, 129), (1, 9000), (7, 0)]:
        check(*deepseek(device, queries, keys), causal=causal)


def test_no_queries(device, cache):
    out, lse = vk.mla_attention(*deepseek(device, 0, 9), return_lse=True)
    assert (out.shape, lse.shape) == ((0, 5, 128), (0, 5))
    assert not cache.exists()


@pytest.mark.parametrize(
    ("nope", "rope"),
    [(64, 32), (192, 64), (64, 72), (128, 20), (96, 32), (16, 8), (0, 64), (64, 0)],
)
@pytest.mark.halved
def test_other_widths(device, nope, rope):
    check(*deepseek(device, nope=nope, rope=rope, dtype=torch.float16))


def test_the_options_of_attention(device):
    q, k_nope, k_rope, v = deepseek(device, 200, 500, heads=6)
    mask, sinks = torch.rand(500, device=device) > 0.3, torch.randn(6, device=device)
    options = {"scale": 0.1, "window": (300, 0), "softcap": 9.0, "mask": mask, "sinks": sinks}
    check(q, k_nope[:, :2], k_rope, v[:, :2], static=True, **options)


LAYOUTS = {
    "one element in": layouts.shifted,
    "columns strided": layouts.transposed,
    "heads outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded": lambda x: x[:1].expand_as(x),
    "odd stride on size 1": lambda x: x.as_strided(
        x.shape, (x.stride(0), 3 if x.shape[1] == 1 else x.stride(1), 1)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    for changed in range(4):
        tensors = list(deepseek(device))
        tensors[changed] = LAYOUTS[layout](tensors[changed])
        check(*tensors)


def test_chunked_prefill_merges(device):
    q, *kv = deepseek(device, 200, 1100)
    parts = [
        vk.mla_attention(q, *(x[keys] for x in kv), causal=causal, return_lse=True)
        for keys, causal in ((slice(900), False), (slice(900, None), True))
    ]
    merged = vk.merge_attention(*zip(*parts, strict=True))
    assert_matches(*batched(*merged, *whole(q, *kv)), causal=True)


@pytest.mark.parametrize("lengths", packing.LENGTHS)
@pytest.mark.halved
def test_packed_sequences(device, lengths):
    queries, keys = packing.LENGTHS[lengths]
    q, *kv = deepseek(device, sum(queries), sum(keys) + 70)
    for part in kv:
        part[sum(keys) :] = math.nan
    starts = {"cu_seqlens_q": offsets(queries, device), "cu_seqlens_k": offsets(keys, device)}
    for hints in ({}, {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}):
        out, lse = vk.mla_attention(q, *kv, return_lse=True, **starts, **hints)
        by_query = (x.split(queries) for x in (out, lse, q))
        by_key = (x[: sum(keys)].split(keys) for x in whole(q, *kv)[1:])
        for sequence in zip(*by_query, *by_key, strict=True):
            assert_matches(*batched(*sequence), causal=True)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.halved
def test_8_bits_equal_those_of_a_whole_k(device, packed):
    tensors = deepseek(device, 400, 1500)
    tensors[2].mul_(1.2).add_(2)
    if packed:
        starts = offsets([100, 300], device), offsets([777, 723], device)
        named = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True))
        out = vk.mla_attention(*tensors, precision="int8", **named)
        joined = vk.attention_varlen(
            *whole(*tensors), *starts, 400, 1500, causal=True, precision="int8"
        )
    else:
        out = vk.mla_attention(*tensors, precision="int8")
        qkv = batched(*whole(*tensors))
        least = 0.02 if has_fp8_values(qkv[0], qkv[2]) else 0.008
        assert least < error(*batched(out), exact(*qkv, causal=True)[0]) < RANDOM_NORMAL_ERROR
        joined = vk.attention(*qkv, causal=True, precision="int8")[0].transpose(0, 1)
    assert same_bits(out, joined)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4096, 16_384])
def test_no_k_is_allocated_and_the_error_is_within_twice_sdpas(tokens):
    needs_gpu_memory(8)
    tensors = deepseek("cuda", tokens, heads=128)
    assert layouts.extra_bytes(lambda: vk.mla_attention(*tensors)) == 0
    q, k, v = batched(*whole(*(x[:, -2:] for x in tensors)))
    ours = batched(vk.mla_attention(*tensors)[:, -2:])[0]
    sdpa = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    expected = exact(q[:, :, -512:], k, v, causal=True)[0]
    assert error(ours[:, :, -512:], expected) <= 2 * error(sdpa[:, :, -512:], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "bound"), [("exact", 0.005), ("int8", 0.05)])
def test_90000_tokens(precision, bound):
    needs_gpu_memory(14)
    tensors = deepseek("cuda", 70, 90_000, heads=128)
    assert tensors[1].stride(0) * 90_000 > 2**31
    out = vk.mla_attention(*tensors, precision=precision)
    expected = exact(*batched(*whole(*(x[:, -1:] for x in tensors))), causal=True)[0]
    assert error(*batched(out[:, -1:]), expected) < bound


@pytest.mark.usefixtures("each_kernel")
def test_65536_heads_and_a_rope_stride_of_2_to_the_30():
    needs_gpu_memory(10)
    q, k_nope, _, v = deepseek("cuda", 3, heads=65_536)
    buffer = torch.empty(2**31 + 64, dtype=q.dtype, device="cuda")
    tensors = q, k_nope, buffer.as_strided((3, 1, 64), (2**30, 64, 1)).normal_(), v
    out = check(*tensors)
    assert error(vk.mla_attention(*tensors, precision="int8"), out.double()) < RANDOM_NORMAL_ERROR


@pytest.mark.usefixtures("each_kernel")
def test_side_stream_and_graph_replay():
    tensors = deepseek("cuda", 600, heads=64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)
        check(*(x.normal_() for x in tensors))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = vk.mla_attention(*tensors)
    for x in tensors:
        x.normal_()
    graph.replay()
    assert same_bits(out, check(*tensors))


STARTS = torch.tensor([0, 300])
BAD = {
    "k_rope is None": lambda q, n, r, v: vk.mla_attention(q, n, None, v),
    "k_rope is torch.float16, but q": lambda q, n, r, v: vk.mla_attention(q, n, r.half(), v),
    "k_rope is on meta": lambda q, n, r, v: vk.mla_attention(q, n, r.to("meta"), v),
    r"k_rope has shape \[300, 64\]": lambda q, n, r, v: vk.mla_attention(q, n, r[:, 0], v),
    r"k_rope has shape \[299, 1": lambda q, n, r, v: vk.mla_attention(q, n, r[1:], v),
    r"k_rope has shape \[300, 5": lambda q, n, r, v: vk.mla_attention(q, n, n[..., :64], v),
    "with k_rope has head dim 160": lambda q, n, r, v: vk.mla_attention(q, n, r[..., :32], v),
    "but k_nope has": lambda q, n, r, v: vk.mla_attention(q, n, r, v[1:]),
    r"q has shape \[1, 300": lambda q, n, r, v: vk.mla_attention(q[None], n, r, v),
    "cu_seqlens_k is a NoneType": lambda *x: vk.mla_attention(*x, cu_seqlens_q=STARTS),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        BAD[message](*deepseek("cpu"))
