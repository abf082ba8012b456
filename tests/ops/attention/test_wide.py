"""fp32, and head dims above 256: the wide kernels."""

import math
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import (
    draws,
    layouts,
    packing,
    two_part_keys,
)
from tests.ops.attention.oracle import FP32_ERROR, check, check_packed, exact, random_qkv
from tests.support import same_bits


@pytest.fixture
def device(every_path, poisoned_outputs):
    return every_path


@pytest.fixture(
    params=[(64, torch.float32), (136, torch.float32), (328, torch.bfloat16)],
    ids=["fp32", "fp32-parked", "bf16-parked"],
)
def kind(request):
    """The output stays in registers, or waits in memory between spans of keys."""
    return dict(zip(("dim", "dtype"), request.param, strict=True))


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        *((d, dv, torch.float32) for d, dv in [(1, 3), (32, 32), (72, 96), (128, 128), (256, 256)]),
        *((d, d, torch.float32) for d in (1024, 2048)),
        *((d, dv, torch.float16) for d, dv in [(264, 8), (8, 264), (576, 512)]),
        *((d, dv, torch.bfloat16) for d, dv in [(512, 512), (1024, 1024), (2047, 100)]),
    ],
    ids=str,
)
@pytest.mark.halved
def test_head_dims(device, dim, value_dim, dtype):
    check(*random_qkv(device, 1, 2, 1, 200, 1100, dim, value_dim, dtype))


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.halved
@pytest.mark.large
def test_lengths(device, kind, causal):
    for queries, keys in [(2, 5), (5, 2), (7, 0), (1, 9000), (129, 513), (700, 256), (300, 2500)]:
        check(*random_qkv(device, 2, 4, 2, queries, keys, **kind), causal=causal)


@pytest.mark.parametrize("queries", [3, 300])
@pytest.mark.halved
def test_all_options_together(device, kind, queries):
    mask = torch.randn(2, 6, queries, 2000, device=device)
    mask[..., 900:1500], mask[:, :, 1] = -math.inf, -math.inf
    check(
        *random_qkv(device, 2, 6, 2, queries, 2000, **kind),
        causal=True,
        scale=-0.1,
        window=(1500, None),
        softcap=20.0,
        sinks=torch.randn(6, device=device),
        mask=mask,
        static=True,
    )


@pytest.mark.halved
@pytest.mark.large
def test_key_padding_on_either_side(device, kind):
    keys = torch.arange(9001, device=device)
    spans = [(0, 9001), (0, 130), (8500, 9001), (0, 0), (3500, 4700)]
    mask = torch.stack([(keys >= begin) & (keys < end) for begin, end in spans])[:, None, None]
    q, k, v = random_qkv(device, len(spans), 1, 1, 130, 9001, **kind)
    expected, _ = check(q, k, v, mask=mask)
    k[1, :, 130:], v[1, :, 130:] = 1e38, -3e38
    assert same_bits(vk.attention(q, k, v, mask=mask), expected)


@pytest.mark.parametrize(("start", "stop"), [(-20, 20), (20, -20)])
def test_a_maximum_that_moves_within_and_between_spans(device, kind, start, stop):
    q, k, v = random_qkv(device, keys=1500, **kind)
    q[..., 0] = 2 ** round(math.log2(kind["dim"]) / 2)
    k[..., 0] = torch.linspace(start, stop, 1500, device=device).bfloat16()
    check(q, k, v)


def test_nan_in_a_query_stays_in_its_row(device, kind):
    q, k, v = random_qkv(device, keys=1200, **kind)
    expected = vk.attention(q, k, v)
    q[1, 2, 5, 3] = math.nan
    out = vk.attention(q, k, v)
    assert out[1, 2, 5].isnan().all()
    out[1, 2, 5] = expected[1, 2, 5]
    assert same_bits(out, expected)


@pytest.mark.parametrize("keys", [1024, 131072])
@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.large
def test_fp32_error_does_not_grow_with_length(device, keys, mean):
    q, k, v = random_qkv(device, 1, 1, queries=128, keys=keys, dtype=torch.float32)
    batch = 264 if device == "cuda" else 1  # Enough tiles that the keys are not split.
    out = vk.attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v + mean)))[-1:]
    expected = exact(q, k, v + mean)[0]
    assert (out - expected).norm() <= FP32_ERROR * expected.norm()


@pytest.mark.parametrize("dim", [64, 136])
def test_fp32_keeps_its_range(device, dim):
    q, k, v = random_qkv(device, dim=dim, dtype=torch.float32)
    check(q * 2.0**90, k * 2.0**-90, v * 1e-30)
    v[..., 0] = 3.4e38  # More than bf16 holds.
    assert torch.allclose(vk.attention(q, k[:, :, :1], v[:, :, :1]), v[:, :, :1], rtol=1e-4)


@pytest.mark.parametrize("dim", [64, 128, 136])
def test_fp32_is_as_exact_as_sdpa_on_large_scores_of_any_magnitude(each_kernel, dim):
    q, k, v = (18 * torch.rand(2, 4, 512, dim, device=each_kernel) - 9 for _ in "qkv")
    expected = exact(q, k, v)[0]
    theirs = (torch.nn.functional.scaled_dot_product_attention(q, k, v) - expected).abs().max()
    for power in (0, 10, -20, 110, -110):
        out = vk.attention(q * 2.0**power, k / 2.0**power, v * 2.0**power).double() / 2.0**power
        assert (out - expected).abs().max() <= 3 * theirs, power


def test_fp32_columns_that_grow_along_a_query(device):
    q, k, v = random_qkv(device, dim=136, dtype=torch.float32)
    check(q * 2.0 ** torch.linspace(-100, 1, 136, device=device), k, v)


@pytest.mark.parametrize("dim", [64, 136])
def test_fp32_rows_of_very_different_magnitudes(device, dim):
    q, k, v = random_qkv(device, 2, 4, 2, dim=dim, dtype=torch.float32)
    q[:, :, ::2] *= 2.0**60
    k[:, :, 1::3] *= 2.0**-60
    mask = torch.ones(200, 200, dtype=torch.bool, device=device)
    mask[::2, ::3] = mask[::2, 2::3] = False
    check(q, k, v, mask=mask)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@pytest.mark.halved
def test_any_layout(device, kind, layout):
    check(*layouts.LAYOUTS[layout](*random_qkv(device, **kind)), causal=True)


@pytest.mark.parametrize("lengths", packing.LENGTHS)
@pytest.mark.halved
def test_packed_sequences(device, kind, lengths):
    queries, keys = packing.LENGTHS[lengths]
    qkv = random_qkv(device, 1, 4, 2, sum(queries) + 3, sum(keys) + 300, **kind)
    q, k, v = (x[0].transpose(0, 1) for x in qkv)
    k[sum(keys) :], v[sum(keys) :] = math.nan, math.nan
    out, _ = check_packed(q, k, v, queries, keys, causal=True)
    assert (out[-3:] == 0).all()


@pytest.mark.parametrize(("nope", "dtype"), [(128, torch.float32), (512, torch.bfloat16)], ids=str)
@pytest.mark.halved
def test_keys_in_two_parts(device, nope, dtype):
    two_part_keys.check(*two_part_keys.deepseek(device, nope=nope, dtype=dtype))


@pytest.mark.parametrize("case", range(8))
@pytest.mark.halved
def test_random_combinations(each_kernel, force_tiles, poisoned_outputs, case):
    rng = random.Random(3000 + case)
    force_tiles(case % 2, multiprocessors=rng.choice([3, 132]))
    kv_heads, queries = rng.randint(1, 3), draws.random_length(rng)
    heads, keys = kv_heads * rng.choice([1, 2, 5]), 5 * draws.random_length(rng)
    dtype = rng.choice([torch.float16, torch.float32])
    dims = rng.randint(1 if dtype == torch.float32 else 257, 400), rng.randint(1, 400)
    qkv = random_qkv(each_kernel, 3, heads, kv_heads, queries, keys, *dims, dtype)
    check(
        *(draws.scattered(tensor, rng) for tensor in qkv),
        mask=draws.random_mask(rng, (3, heads, queries, keys), dtype, each_kernel),
        **draws.random_options(rng, heads, each_kernel),
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.halved
def test_strides_of_2_to_the_30(each_kernel, kind, axis):
    check(*layouts.far_apart(axis, **kind)[:3])


def test_graph_replay(each_kernel, kind):
    q, k, v = random_qkv(each_kernel, 4, 16, queries=1100, **kind)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = vk.attention(q, k, v, causal=True)
    for tensor in (q, k, v):
        tensor.normal_()
    graph.replay()
    assert same_bits(out, vk.attention(q, k, v, causal=True))


def test_memory_does_not_grow_with_the_square_of_the_length(each_kernel):
    def extra(tokens):
        q, k, v = random_qkv(each_kernel, 1, 1, queries=tokens, dim=512)
        return layouts.extra_bytes(lambda: vk.attention(q, k, v))

    assert extra(2**17) == extra(2**15) < 2**26
