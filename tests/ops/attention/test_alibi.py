"""ALiBi's slopes, which reach the kernels through the adapter for flash_attn."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import derivatives
from tests.ops.attention.oracle import assert_matches, exact, offsets, random_qkv
from tests.ops.attention.packing import packed_qkv
from vortex_kernels.integrations.flash_attn import flash_attn_func, flash_attn_varlen_func

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def attend(q, k, v, slopes, **options):
    qkv = (x.transpose(1, 2) for x in (q, k, v))
    out, lse, _ = flash_attn_func(*qkv, alibi_slopes=slopes, return_attn_probs=True, **options)
    return out.transpose(1, 2), lse


@pytest.mark.parametrize(
    ("sizes", "shape", "options"),
    [
        ({"queries": 300, "keys": 170}, (2, 4), {}),
        ({"queries": 170, "keys": 300}, (4,), {"causal": True, "softcap": 3.0}),
        ({"queries": 300, "keys": 170, "dim": 320}, (4,), {}),
    ],
    ids=["more queries", "causal and capped", "wide"],
)
@pytest.mark.halved
def test_both_passes(device, sizes, shape, options):
    qkv, slopes = random_qkv(device, kv_heads=2, **sizes), torch.rand(shape, device=device) / 4
    assert_matches(*attend(*qkv, slopes, **options), *qkv, alibi=slopes, **options)
    seeds = [derivatives.seed_for(*qkv[::2])]
    found = derivatives.gradients(lambda *x: attend(*x, slopes, **options), qkv, seeds)
    expected = derivatives.in_float64(lambda *x: exact(*x, alibi=slopes, **options), qkv, seeds)
    derivatives.assert_close(found, expected, qkv)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.halved
def test_heads_that_share_a_tile_and_split_their_keys(device, dtype):
    qkv = random_qkv(device, heads=8, kv_heads=2, queries=3, keys=5000, dtype=dtype)
    slopes = (torch.rand(8, 2, device=device) / 500).T
    assert_matches(*attend(*qkv, slopes), *qkv, alibi=slopes)


def test_each_packed_sequence_has_its_own_slopes_and_diagonal(device):
    lengths = [70, 0, 130, 1], [90, 5, 100, 40]
    qkv, slopes = packed_qkv(device, *map(sum, lengths)), torch.rand(4, 4, device=device) / 4
    rest = *(offsets(each, device) for each in lengths), *map(max, lengths)
    seeds = [derivatives.seed_for(*qkv[::2])]

    def ours(*qkv):
        return flash_attn_varlen_func(*qkv, *rest, alibi_slopes=slopes, deterministic=True)

    def truth(*qkv):
        return derivatives.exact_packed(*qkv, *lengths, alibi=slopes)

    derivatives.assert_close([ours(*qkv)], truth(*qkv)[:1], qkv[:1])
    found = derivatives.gradients(ours, qkv, seeds)
    derivatives.assert_close(found, derivatives.in_float64(truth, qkv, seeds), qkv)

    more = offsets([20] * 5, device)  # Such a call would otherwise have the same plan.
    with pytest.raises(vk.UnsupportedInput, match=r"^alibi_slopes .* \[5, 4\]"):
        flash_attn_varlen_func(*qkv, more, more, *rest[2:], alibi_slopes=slopes, deterministic=True)
