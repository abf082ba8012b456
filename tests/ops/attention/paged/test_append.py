"""append_to_cache writes the new tokens' slots, and no others."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import offsets
from tests.ops.attention.paged.caches import FP8, Batch
from tests.support import DEVICES, same_bits

pytestmark = pytest.mark.parametrize("device", DEVICES)


def expect(batch, cache, counts, stored):
    """A copy of `cache` with the rows of `stored` in each sequence's last slots."""
    cache = cache.clone()
    for i, rows in enumerate(stored[: sum(counts)].split(counts)):
        if length := batch.lengths[i]:
            cache[batch.places(i, length - len(rows), length)] = rows
    return cache


@pytest.mark.parametrize("page", [16, 1, 7, None])
def test_ragged_tokens_from_a_fused_projection(device, page):
    batch, counts = Batch(device, [40, 0, 300, 9, 17], page, dims=(72, 40)), [1, 2, 300, 0, 3]
    k, v = torch.randn(310, 2, 112, device=device).bfloat16().split([72, 40], -1)
    expected = expect(batch, batch.k_cache, counts, k), expect(batch, batch.v_cache, counts, v)
    version = batch.k_cache._version
    vk.append_to_cache(*batch.arguments, k, v, cu_seqlens=offsets(counts, device))
    assert all(map(same_bits, batch.arguments[:2], expected))
    assert batch.k_cache._version > version


def test_fp8_is_divided_by_its_scale_and_saturates(device):
    batch = Batch(device, [40, 300], stored=FP8)
    k, v = torch.randn(2, 6, 2, 128, device=device).half() * 100
    k[0, 0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    scales = torch.tensor([0.3, 7.0], device=device), torch.tensor(0.11, device=device)
    expected = [
        expect(batch, cache, [3, 3], (x.float() / scale.view(-1, 1)).clamp(-448, 448).to(FP8))
        for cache, x, scale in zip(batch.arguments, (k, v), scales, strict=False)
    ]
    vk.append_to_cache(*batch.arguments, k, v, k_scale=scales[0], v_scale=0.11)
    for cache, own in zip(batch.arguments, expected, strict=False):
        torch.testing.assert_close(cache.float(), own.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("parts", [1, 2])
def test_mlas_cache_takes_whole_rows_or_their_two_parts(device, parts):
    batch = Batch(device, [70, 5], 64, 1, (576, 8))
    rows = torch.randn(4, 1, 576, device=device).bfloat16()
    expected, rest = expect(batch, batch.k_cache, [2, 2], rows), batch.arguments[2:]
    if parts == 1:
        vk.append_to_cache(batch.k_cache[:, :, 0], None, *rest, rows[:, 0], None)
    else:
        vk.append_to_cache(*batch.k_cache.split(512, -1), *rest, *rows.split(512, -1))
    assert same_bits(batch.k_cache, expected)


def test_a_compiled_step_writes_to_interleaved_caches(device):
    def step(both, table, lengths, k):
        vk.append_to_cache(both[:, 0], both[:, 1], table, lengths, k, k * 2)
        return vk.paged_attention(k.repeat(1, 4, 1), both[:, 0], both[:, 1], table, lengths)

    batch = Batch(device, [40, 300])
    caches = [torch.stack(batch.arguments[:2], 1) for _ in range(2)]
    rest = *batch.arguments[2:], batch.queries([2], 2)
    assert same_bits(torch.compile(step, fullgraph=True)(caches[0], *rest), step(caches[1], *rest))
    assert same_bits(*caches)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_tokens_go_to_their_slots_and_negative_ones_nowhere(device, stored, dtype):
    batch = Batch(device, [40, 300], 7, dims=(64, 32), stored=stored)
    k, v = torch.randn(50, 2, 96, device=device).bfloat16().split([64, 32], -1)
    slots = torch.randperm(7 * len(batch.k_cache), device=device)[:50].to(dtype)
    slots[::4] = -1 - slots[::4]
    caches, kept = batch.arguments[:2], slots >= 0
    expected = [cache.clone() for cache in caches]
    for cache, rows in zip(expected, (k / 2, v), strict=True):
        cache.flatten(0, 1)[slots[kept].long()] = rows[kept].to(stored)
    for count in (50, 0):
        vk.write_to_cache(*caches, slots[:count], k[:count], v[:count], k_scale=2.0)
        assert all(map(same_bits, caches, expected))


def test_mlas_cache_takes_slots_in_a_compiled_step(device):
    cache = torch.zeros(3, 64, 576, dtype=torch.bfloat16, device=device)
    rows, slots = torch.randn_like(cache[0, :2]), torch.tensor([130, 5], device=device)
    torch.compile(vk.write_to_cache, fullgraph=True)(cache, None, slots, rows, None)
    assert same_bits(cache.flatten(0, 1)[slots], rows)
    assert cache.count_nonzero() == rows.count_nonzero()
