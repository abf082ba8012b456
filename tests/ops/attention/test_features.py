"""Each option against float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import vortex_kernels as vk
from tests.ops.attention.oracle import check, exact, random_qkv
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.fixture
def device(every_path):
    return every_path


DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.usefixtures("each_kernel")
@DTYPES
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, "top_left"])
@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.halved
def test_error_is_at_most_twice_sdpas(dtype, dim, causal, spread):
    q, k, v = random_qkv("cuda", heads=8, kv_heads=2, queries=1500, dim=dim, dtype=dtype)
    q *= spread
    expected = exact(q, k, v, causal=causal)[0]
    ours = check(q, k, v, causal=causal)[0] - expected
    theirs = F.scaled_dot_product_attention(q, k, v, is_causal=bool(causal), enable_gqa=True)
    assert ours.norm() <= 2 * (theirs - expected).norm()
    assert ours.abs().max() <= 2 * (theirs - expected).abs().max()


@pytest.mark.parametrize("dim", range(8, 257, 8))
@pytest.mark.halved
def test_every_head_dim(device, dim):
    dtype = torch.float16 if dim % 24 == 0 else torch.bfloat16
    check(*random_qkv(device, queries=300, keys=420, dim=dim, dtype=dtype), causal=dim % 16 == 0)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("height", range(3))
@pytest.mark.parametrize("dim", [24, 64, 72, 96, 128, 160, 256])
@pytest.mark.parametrize("multiprocessors", [7, 132], ids=["whole", "split"])
@pytest.mark.halved
def test_every_tiling_on_long_keys(force_tiles, height, dim, multiprocessors):
    force_tiles(height, multiprocessors)
    check(*random_qkv("cuda", 1, 7, queries=500, keys=5000, dim=dim), causal=True)


@pytest.mark.parametrize("queries", [3, 300])
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(192, 128), (64, 256), (256, 8), (72, 40), (1, 1), (61, 60), (64, 59)]
)
@pytest.mark.halved
def test_value_dim_is_free_and_odd_widths_are_padded(device, queries, dim, value_dim):
    check(*random_qkv(device, queries=queries, keys=333, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize(
    ("queries", "keys"), [(2, 5), (5, 2), (1, 5), (129, 700), (700, 129), (256, 256), (70, 1)]
)
@pytest.mark.halved
def test_lengths_and_causal_alignment(device, causal, queries, keys):
    check(*random_qkv(device, queries=queries, keys=keys, dim=128), causal=causal)


def test_causal_true_is_bottom_right_and_top_left_is_sdpas(device):
    q, k, v = random_qkv(device, queries=1, keys=5)
    assert same_bits(vk.attention(q, k, v, causal="top_left"), v[:, :, :1])
    torch.testing.assert_close(vk.attention(q, k, v, causal=True), vk.attention(q, k, v))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors(device, dim, causal):
    batch = 7 if device == "cuda" else 1
    check(*random_qkv(device, batch, 12, 4, queries=650, keys=777, dim=dim), causal=causal)


@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(512, 512, False), (300, 441, True), (1, 4096, False)]
)
@pytest.mark.halved
def test_static_lengths(device, queries, keys, causal):
    check(*random_qkv(device, queries=queries, keys=keys, dim=128), causal=causal, static=True)


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize(
    "window", [(0, 0), (100, 0), (37, 300), (None, 5), (130, None), [10**12, 10**12]]
)
@pytest.mark.parametrize(("queries", "keys"), [(600, 750), (750, 600)])
@pytest.mark.halved
def test_window(device, causal, window, queries, keys):
    check(*random_qkv(device, 1, queries=queries, keys=keys), causal=causal, window=window)


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e6])
@pytest.mark.halved
def test_softcap(device, softcap):
    q, k, v = random_qkv(device, dim=128, queries=300)
    check(q * 8, k, v, softcap=softcap, causal=True)


@pytest.mark.parametrize("sink_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(300, 200), (1, 9000)])
@pytest.mark.halved
def test_sinks(device, sink_dtype, queries, keys):
    sinks = torch.tensor([-math.inf, -200, -1, 0, 3, 8, 12, 40], device=device, dtype=sink_dtype)
    check(*random_qkv(device, 1, 8, 2, queries, keys), sinks=sinks, causal=True)


MASK_SHAPES = [
    (2, 1, 1, 442), (2, 4, 300, 442), (300, 442), (4, 1, 442), (442,), (2, 1, 300, 1), (),
]  # fmt: skip


@pytest.mark.parametrize("shape", MASK_SHAPES, ids=str)
@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.halved
def test_masks_broadcast(device, shape, kind):
    mask = torch.rand(shape, device=device) > 0.3
    if kind != torch.bool:
        mask = torch.randn(shape, device=device).masked_fill(~mask, -math.inf).to(kind)
    check(*random_qkv(device, kv_heads=2, queries=300, keys=442), mask=mask)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("queries", [1, 260])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.halved
@pytest.mark.large
def test_key_padding_on_either_side(device, additive, queries, dim):
    keys = torch.arange(9001, device=device)
    spans = [(0, 9001), (0, 130), (8500, 9001), (0, 0), (4090, 4100)]
    mask = torch.stack([(keys >= begin) & (keys < end) for begin, end in spans])[:, None, None]
    if additive:
        mask = torch.zeros_like(mask, dtype=torch.bfloat16).masked_fill(~mask, -math.inf)
    check(*random_qkv(device, len(spans), 2, 1, queries, 9001, dim), mask=mask)


@pytest.mark.usefixtures("each_kernel")
def test_hidden_blocks_are_never_read():
    q, k, v = random_qkv("cuda", queries=300, keys=6000)
    mask = torch.ones(6000, dtype=torch.bool, device="cuda")
    mask[300:5000] = False
    expected, _ = check(q, k, v, mask=mask)
    v[:, :, 600:4700] = math.nan
    assert same_bits(vk.attention(q, k, v, mask=mask), expected)


@pytest.mark.parametrize("layout", ["transposed", "expanded", "odd length", "offset", "sliced"])
def test_mask_layouts(device, layout):
    keys = 441 if layout == "odd length" else 442
    noise = torch.rand(2, 4, 450, 450, device=device) > 0.5
    mask = {
        "transposed": noise.mT[..., :300, :keys],
        "expanded": noise[:, :1, :1, :keys].expand(2, 4, 300, keys),
        "odd length": noise[..., :300, :keys].contiguous(),
        "offset": noise[..., :300, 1 : keys + 1],
        "sliced": noise[..., :300, :keys],
    }[layout]
    check(*random_qkv(device, queries=300, keys=keys), mask=mask)


@pytest.mark.large
def test_block_sparse_mask(device):
    blocks = torch.rand(2, 4, 5, 24, device=device) > 0.6
    mask = blocks.repeat_interleave(192, 2).repeat_interleave(256, 3)[..., :900, :6000]
    check(*random_qkv(device, queries=900, keys=6000), mask=mask)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (7, 1), (4, 4), (71, 1), (128, 1)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 5000), (5, 100), (40, 3000)])
@pytest.mark.halved
def test_short_queries_pack_heads_and_split_keys(device, heads, kv_heads, queries, keys):
    check(*random_qkv(device, 1, heads, kv_heads, queries, keys, dim=128), causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(3, 4000), (50, 700), (400, 700)])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.halved
def test_all_options_together(device, queries, keys, dim):
    check(
        *random_qkv(device, 2, 6, 2, queries, keys, dim),
        causal=True,
        scale=0.3,
        window=(keys // 2, None),
        softcap=20.0,
        sinks=torch.randn(6, device=device),
        mask=torch.randn(2, 6, queries, keys, device=device),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype", "precision", "source"),
    [
        (64, torch.bfloat16, "exact", "portable/exact.cu"),
        (64, torch.bfloat16, "int8", "int8/portable.cu"),
        (64, torch.float32, "exact", "wide/portable.cu"),
    ],
)
def test_the_portable_kernel_can_be_asked_for(launched, dim, dtype, precision, source):
    q, k, v = random_qkv("cuda", dim=dim, dtype=dtype)
    out, expected = vk.attention(q, k, v, kernel="portable", precision=precision), exact(q, k, v)[0]
    assert (out - expected).norm() < (0.043 if precision == "int8" else 0.004) * expected.norm()
    assert [path for path, _ in launched] == [f"attention/{source}"]


@pytest.mark.hopper
@pytest.mark.parametrize(("dim", "outer"), [(128, (1, 4)), (64, (2, 1))])
def test_a_long_bias_comes_through_shared_memory(force_tiles, launched, dim, outer):
    force_tiles(0, multiprocessors=3)
    q, k, v = random_qkv("cuda", 2, 4, 2, 601, 712, dim)
    bias = torch.randn(*outer, 601, 720, device="cuda").to(q.dtype)[..., 8:]
    bias[..., 128:256], bias[..., 300:, 320:470] = 0, -torch.inf
    check(q, k, v, mask=bias)
    check(q, k, v, mask=bias, causal=True)
    assert all(constants["STAGED_BIAS"] for _, constants in launched)
    # The same class of lengths, but rows that TMA cannot read.
    check(q, k[:, :, :-2], v[:, :, :-2], mask=bias[..., :-2].contiguous())
    assert not launched[-1][1]["STAGED_BIAS"]
