"""Values that break a careless softmax."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import check, exact, random_qkv
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.fixture
def device(every_path):
    return every_path


@pytest.mark.parametrize("length", [1, 63, 64, 65, 129])
def test_padding_does_not_outweigh_very_low_scores(device, length):
    q, k, v = random_qkv(device, queries=length)
    q, k = q / 8 + 4, k / 8 - 4
    assert (q.float() @ k.float().mT / 8).max() < -90
    check(q, k, v)


def test_a_row_with_every_key_hidden_is_zero(device):
    mask = torch.ones(200, 200, dtype=torch.bool, device=device)
    mask[77] = False
    out, lse = check(*random_qkv(device), mask=mask)
    assert (out[:, :, 77] == 0).all()
    assert (lse[:, :, 77] == -math.inf).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_keys_after_a_run_at_the_dtypes_minimum_still_count(device, dtype):
    mask = torch.zeros(441, dtype=dtype, device=device)
    mask[:128] = torch.finfo(dtype).min
    qkv_dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
    check(*random_qkv(device, keys=441, dtype=qkv_dtype), mask=mask)


@pytest.mark.parametrize("keys", [441, 9000])
def test_the_dtypes_minimum_is_a_bias_and_hides_nothing(device, keys):
    q, k, v = random_qkv(device, 1, 1, keys=keys)
    mask = torch.full((keys,), torch.finfo(torch.bfloat16).min, device=device).bfloat16()
    out = vk.attention(q, k, v, mask=mask)
    mean = v.double().mean(2, keepdim=True).expand(out.shape)
    torch.testing.assert_close(out.double(), mean, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(("queries", "keys"), [(200, 500), (8, 9000)])
@pytest.mark.parametrize("nan", [math.nan, -math.nan])
def test_nan_in_a_query_stays_in_its_row(device, queries, keys, nan):
    q, k, v = random_qkv(device, queries=queries, keys=keys)
    expected = vk.attention(q, k, v, causal=True)
    q[1, 2, 5, 3] = nan
    out, lse = vk.attention(q, k, v, causal=True, return_lse=True)
    assert out[1, 2, 5].isnan().all()
    assert lse[1, 2, 5].isnan()
    out[1, 2, 5] = expected[1, 2, 5]
    assert same_bits(out, expected)


@pytest.mark.parametrize("case", ["zero q", "constant k", "zero channel", "one key", "no keys"])
def test_degenerate_inputs(device, case):
    q, k, v = random_qkv(device, keys={"one key": 1, "no keys": 0}.get(case, 300))
    if case == "zero q":
        q.zero_()
    if case == "constant k":
        k[:] = k[:, :, :1].clone()
    if case == "zero channel":
        v[..., 7] = 0
    check(q, k, v)


@pytest.mark.parametrize("scale", [0, -0.2, 1e-38, 1e-20, 3.0])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.halved
def test_any_scale(device, scale, causal):
    check(*random_qkv(device, queries=300), scale=scale, causal=causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_values_under_flat_scores(device, dtype):
    q, k, v = random_qkv(device, keys=2000, dtype=dtype)
    check(q / 100, k, v + 1000)


def test_bf16_values_beyond_fp16s_range(device):
    q, k, v = random_qkv(device, keys=500)
    check(q * 2**18, k / 2**18, v * 1e6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_huge_scores_pick_their_key(device, dtype):
    _, k, v = random_qkv(device, keys=500, dtype=dtype)
    chosen = torch.randperm(500, device=device)[:200]
    k = torch.nn.functional.normalize(k.float(), dim=-1).to(dtype) * 3e4
    assert same_bits(vk.attention(k[:, :, chosen], k, v), v[:, :, chosen])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("start", "stop"), [(-60, 60), (0, 30), (60, -60), (600, 800)])
def test_scores_that_drift_along_the_keys(device, dtype, start, stop):
    q, k, v = random_qkv(device, keys=3000, dtype=dtype)
    q[..., 0] = 8
    k[..., 0] = torch.linspace(start, stop, 3000, device=device)
    check(q, k, v)


def test_keys_with_a_shared_offset_and_outlier_channels(device):
    q, k, v = random_qkv(device, keys=1000)
    k[..., :3] *= 50
    check(q, k + 20, v)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("heads", [1, 264], ids=["split", "whole"])
@pytest.mark.parametrize("keys", [1024, 16384, 131072])
def test_error_does_not_grow_with_length(keys, heads):
    q, k, v = random_qkv("cuda", 1, 1, queries=128, keys=keys)
    q, v = q / 16, v + 3
    out = vk.attention(q.expand(heads, -1, -1, -1), *(x.expand(heads, -1, -1, -1) for x in (k, v)))
    expected = exact(q, k, v)[0]
    assert (out[-1:] - expected).norm() <= 1.5 * (expected.bfloat16() - expected).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_tail_behind_a_sink_key_is_kept(device, dtype):
    q, k, v = random_qkv(device, 1, 1, queries=130, keys=32769, dtype=dtype)
    q, v = q / 16, v / 4 + 1
    q[..., 0], k[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 0, 12, 0
    batch = 264 if device == "cuda" else 1  # Enough tiles that the keys are not split.
    out = vk.attention(*(x.expand(batch, -1, -1, -1) for x in (q, k, v)))[-1:]
    expected = exact(q, k, v)[0]
    assert expected.min() > 0.1
    torch.testing.assert_close(out.double(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize("additive", [False, True])
def test_huge_values_in_hidden_keys_change_nothing(device, additive):
    q, k, v = random_qkv(device, keys=500)
    mask = torch.arange(500, device=device) < 333
    if additive:
        mask = torch.zeros(500, device=device).masked_fill(~mask, -math.inf)
    expected, _ = check(q, k, v, mask=mask)
    k[:, :, 333:], v[:, :, 333:] = 3e38, -3e38
    assert same_bits(vk.attention(q, k, v, mask=mask), expected)


@pytest.mark.parametrize(
    ("sizes", "precision"),
    [({}, "exact"), ({"queries": 1, "keys": 4000}, "exact"), ({"dim": 512}, "exact"), ({}, "int8")],
    ids=["plain", "split keys", "wide", "int8"],
)
def test_fp16s_largest_values_stay_finite_and_infinite_ones_do_not(device, sizes, precision):
    q, k, v = random_qkv(device, dtype=torch.float16, **sizes)
    v = torch.full_like(v, 65_504) * v[:, :, :1].sign()
    out = vk.attention(8 * q, k, v, precision=precision)
    torch.testing.assert_close(out, v[:, :, :1].expand_as(out), rtol=2e-3, atol=0)
    v[..., 3, 5] = math.inf
    assert not vk.attention(q, k, v, precision=precision)[..., 5].isfinite().any()
