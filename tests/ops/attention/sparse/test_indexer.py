"""`select_keys` against a sort."""

import math
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.sparse.oracle import FP8, best_keys, fp8_pages
from vortex_kernels.ops.attention.reference import indexer


def sets_of(chosen):
    """Returns each row's keys in rising order, after checking that the padding is last."""
    assert chosen.dtype == torch.int32 and (chosen >= -1).all()
    assert ((chosen < 0).int().diff() >= 0).all()
    return [sorted(i for i in row if i >= 0) for row in chosen.tolist()]


@pytest.mark.parametrize("seed", range(30))
def test_random_calls_match_a_sort(device, monkeypatch, seed):
    """Small integers make every sum exact, and many logits equal."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(indexer, "_KEYS_AT_ONCE", draw.choice([7, 64, 4096]))
    monkeypatch.setattr(indexer, "_RANKS_AT_ONCE", draw.choice([1, 300, 2**20]))
    sequences, share, heads = draw.randint(1, 3), draw.randint(1, 11), draw.choice([1, 2, 64, 128])
    tokens, slots, top_k = sequences * share, draw.choice([1, 16, 77]), draw.choice([1, 9, 200])
    dtype = draw.choice([torch.bfloat16, torch.float16, FP8])
    q, k = (
        torch.randint(-1, 2, (*x, 128)).to(device, draw.choice([dtype, dtype, FP8]))
        for x in ((tokens, heads), (9, slots))
    )
    weights = torch.randint(-2, 3, (tokens, heads), device=device).float()
    scales = torch.randint(1, 4, (9, slots), device=device) / 4 if draw.random() < 0.5 else None
    numbers = k.double() * (1 if scales is None else scales[..., None])
    table = torch.randint(9, (sequences, 6), device=device) if draw.random() < 0.5 else None
    if table is None and draw.random() < 0.5:
        k, scales = k.flatten(0, 1), scales if scales is None else scales.flatten()
    room = slots * (9 if table is None else 6)
    starts, ends = torch.randint(room + 1, (2, tokens), device=device)
    bounds = {"starts": starts // 2, "ends": ends}
    bounds = {name: x for name, x in bounds.items() if draw.random() < 0.7}
    chosen = vk.select_keys(q, k, weights, top_k, k_scale=scales, page_table=table, **bounds)
    assert chosen.shape == (tokens, top_k)
    for token, found in enumerate(sets_of(chosen)):
        own = (numbers if table is None else numbers[table[token // share]]).flatten(0, 1)
        start = int(bounds["starts"][token]) if "starts" in bounds else 0
        end = int(bounds["ends"][token]) if "ends" in bounds else room
        assert found == best_keys(q[token], own, weights[token], top_k, start, end)


def test_logits_one_bit_apart(device):
    q, k = (torch.eye(1, 128, device=device).bfloat16().expand(*x, -1) for x in ((1, 1), (9000,)))
    steps = torch.randperm(9000, device=device)
    chosen = vk.select_keys(q, k, q[..., 0], 2048, k_scale=1 + steps * 2.0**-23)
    assert sets_of(chosen) == [(steps >= 9000 - 2048).nonzero().flatten().tolist()]


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "keys", "top_k"), [(1100, 30_000, 2048), (5, 99_000, 40_000)])
def test_long_rows_full_of_ties(each_kernel, tokens, keys, top_k):
    """The first takes two chunks of queries, and the second rows that no registers hold."""
    q, k = (torch.randint(-1, 2, (*x, 128), device="cuda").to(FP8) for x in ((tokens, 2), (keys,)))
    weights = torch.randint(-1, 3, (tokens, 2), device="cuda").float()
    starts, ends = torch.randint(keys // 4, (2, tokens), device="cuda")
    chosen = vk.select_keys(q, k, weights, top_k, starts=starts, ends=keys - ends)
    logits = (weights[..., None] * (q.float() @ k.float().T).relu()).sum(1)
    places = torch.arange(keys, device="cuda")
    logits[(places < starts[:, None]) | (places >= keys - ends[:, None])] = -math.inf
    best = logits.sort(descending=True, stable=True).indices[:, :top_k]
    assert torch.equal(chosen.sort().values, best.sort().values.int())
    assert torch.equal(
        vk.select_keys(q, k, weights, top_k, starts=starts, ends=keys - ends), chosen
    )


def test_rows_that_hold_their_scales(device):
    k, numbers = fp8_pages(132, 3, 64, device)
    q, weights = torch.randn(2, 8, 128, device=device).to(FP8), torch.rand(2, 8, device=device)
    expected = [best_keys(q[i], numbers.flatten(0, 1), weights[i], 20, 0, 192) for i in range(2)]
    assert sets_of(vk.select_keys(q, k, weights, 20)) == expected


def test_what_no_query_sees_may_hold_anything(device):
    q, k = (torch.randn(*x, 128, device=device).bfloat16() for x in ((1, 2), (3, 4)))
    k[0], k[2, 2:] = math.nan, math.nan
    table, ends = torch.tensor([[1, 2, -7, 99]], device=device), torch.tensor([6], device=device)
    chosen = vk.select_keys(q, k, q[..., 0], 8, ends=ends, page_table=table)
    assert sets_of(chosen) == [list(range(6))]


def test_nothing_to_choose(device):
    q, k = (torch.randn(*x, 128, device=device).bfloat16() for x in ((2, 2), (5,)))
    assert vk.select_keys(q, k[:0], q[..., 0], 3).tolist() == [[-1] * 3] * 2
    assert vk.select_keys(q, k, q[..., 0], 0).shape == (2, 0)
    assert vk.select_keys(q[:0], k, q[:0, :, 0], 3).shape == (0, 3)


@pytest.mark.gpu
def test_scratch_stays_under_128_mb():
    q, k = (torch.randn(*x, 128, device="cuda").bfloat16() for x in ((64, 64), (2**20,)))
    torch.cuda.reset_peak_memory_stats()
    chosen = vk.select_keys(q, k, q[..., 0], 2048)
    assert (chosen >= 0).all()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 128e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 2.0}, "top_k is 2.0"),
        ({"weights": torch.ones(2)}, r"accepted: floats, \[4, 2\]"),
        ({"k": torch.ones(6, 64)}, "q has head dim 128, and k 64"),
        ({"k": torch.ones(6, 128).int()}, "k is torch.int32"),
        ({"k_scale": torch.ones(6)}, r"accepted: float32, \[3, 2\]"),
        ({"ends": torch.full((4,), 7)}, "ends must be from 0"),
        ({"starts": torch.full((4,), -1)}, "starts must be from 0"),
        ({"starts": torch.zeros(3).int()}, "starts has 3 tokens"),
        ({"page_table": torch.zeros(3, 1).int()}, "cannot be shared equally"),
        ({"page_table": torch.full((2, 1), 3)}, "page_table must hold page numbers"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = {"q": torch.ones(4, 2, 128), "k": torch.ones(3, 2, 128), "weights": torch.ones(4, 2)}
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.select_keys(**given | {"top_k": 2} | change)
