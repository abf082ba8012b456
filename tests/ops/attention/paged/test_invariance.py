"""With `batch_invariant`, a query's bits depend on nothing but its own keys."""

import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import offsets
from tests.ops.attention.paged.caches import FP8, Batch
from tests.support import same_bits
from vortex_kernels.ops.attention.call.keys import pages

pytestmark = pytest.mark.usefixtures("poisoned_outputs", "fresh_plans")

LENGTHS = [13_000, 4200, 300]
# Chunks lie around these positions. Keys are split at about every 4,096th.
MARKS = [(0, 4096), (0, 4128), (0, 4224), (0, 8200), (0, 12_999), (0, 4700), (1, 4100), (2, 70)]
HEADS = 8
# The arguments of `Batch`, and what gives the call's options on a device.
CASES = {
    "plain": ({}, lambda device: {}),
    "window, cap and sinks": (
        {"page": 24, "dims": (72, 40), "stored": torch.float16},
        lambda d: {"window": (600, 0), "softcap": 2.0, "sinks": torch.randn(HEADS, device=d)},
    ),
    "fp8 and alibi": (
        {"stored": FP8},
        lambda d: {"k_scale": 0.7, "alibi_slopes": torch.rand(HEADS, device=d) / 2000},
    ),
    "wide": ({"dims": (512, 512), "kv_heads": 1}, lambda device: {}),
    "mla": ({"page": 64, "kv_heads": 1, "dims": (576, 512)}, lambda device: {"scale": 0.1}),
}


def attend(batch, q, sequences, ends, counts, latent=False, **options):
    """Returns the output and the LSE of each sequence's so many tokens before its end."""
    caches = [batch.k_cache[:, :, 0]] if latent else [batch.k_cache, batch.v_cache]
    lengths = torch.tensor(ends, dtype=torch.int32, device=batch.device)
    options |= {"cu_seqlens_q": offsets(counts, batch.device), "max_seqlen_q": max(counts)}
    function = vk.mla_decode if latent else vk.paged_attention
    return function(q, *caches, batch.table[sequences], lengths, return_lse=True, **options)


def count_changes(device, case, seed, batch_invariant):
    """Returns how many queries of random batches differ from the same query decoded alone."""
    draw, (layout, options_on) = random.Random(seed), CASES[case]
    shrink = 16 if device == "cpu" else 1  # The reference splits no keys.
    lengths = [n // shrink for n in LENGTHS]
    batch, options = Batch(device, lengths, **layout), options_on(device)
    options |= {"batch_invariant": batch_invariant, "latent": case == "mla"}
    dtype = torch.float16 if batch.k_cache.dtype == torch.float16 else torch.bfloat16
    marks = [(s, min(at // shrink + draw.randint(-2, 2), lengths[s] - 1)) for s, at in MARKS]
    queries = 2 * batch.queries([len(marks)], HEADS, dtype)
    alone = [
        attend(batch, q[None], [s], [at + 1], [1], **options)
        for q, (s, at) in zip(queries, marks, strict=True)
    ]
    changes = 0
    for most in (1, 3, 6) if device == "cpu" else (1, 1, 3, 12, 25, 200, 700, 5000):
        batch.shuffle()
        chosen = draw.choices(range(len(marks)), k=draw.choice([2, 5] if most > 3 else [3, 45]))
        sequences = [marks[i][0] for i in chosen]
        ends, counts, rows = [], [], []
        for s, at in (marks[i] for i in chosen):
            count = draw.randint(1, min(most, at + 1))
            ends.append(min(at + draw.randint(1, count), lengths[s]))
            counts.append(count)
            rows.append(sum(counts) - (ends[-1] - at))
        q = batch.queries(counts, HEADS, dtype)
        q[rows] = queries[chosen]
        results = attend(batch, q, sequences, ends, counts, **options)
        assert all(x.isfinite().all() for x in results)
        for i, row in zip(chosen, rows, strict=True):
            changes += not all(
                same_bits(x[row], y[0]) for x, y in zip(results, alone[i], strict=True)
            )
    return changes


@pytest.mark.parametrize("case", CASES)
def test_no_batch_chunk_or_page_order_changes_a_bit(device, case):
    assert count_changes(device, case, 0, True) == 0


@pytest.mark.parametrize("case", ["plain", "window, cap and sinks"])
def test_nor_do_many_rounds(each_kernel, monkeypatch, case):
    monkeypatch.setattr(pages, "ROUND_BYTES", 2**21)
    assert count_changes(each_kernel, case, 1, True) == 0


@pytest.mark.gpu
def test_by_default_they_do():
    assert count_changes("cuda", "plain", 0, False) > 0


@pytest.mark.parametrize("case", [name for name in CASES if name != "mla"])
@pytest.mark.parametrize("round_bytes", [1, 2**28])
def test_the_result_is_right(device, monkeypatch, case, round_bytes):
    monkeypatch.setattr(pages, "ROUND_BYTES", round_bytes)
    layout, options_on = CASES[case]
    batch = Batch(device, [8200 if device == "cuda" else 700, 0, 4130, 50, 2], **layout)
    dtype = torch.float16 if batch.k_cache.dtype == torch.float16 else torch.bfloat16
    counts = [20, 1, 70, 0, 4] if device == "cuda" else [3, 1, 2, 0, 4]
    batch.check(counts, HEADS, dtype, batch_invariant=True, **options_on(device))


def test_a_fallback_is_refused():
    batch = Batch("cpu", [20])
    with pytest.raises(vk.UnsupportedInput, match="wait is False"):
        vk.paged_attention(
            batch.queries([1], 2), *batch.arguments, batch_invariant=True, wait=False
        )
