"""`flash_attn_with_kvcache`, against a loop over the sequences."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import assert_matches
from tests.ops.attention.paged.caches import Batch
from tests.ops.test_rotary import assert_turned, tables
from tests.support import run_python, same_bits
from vortex_kernels.integrations.flash_attn import flash_attn_with_kvcache
from vortex_kernels.ops import rotary

USED, SLOTS = [150, 20, 77], 160
PLACES = {
    "own rows": {},
    "other rows": {"cache_batch_idx": [4, 0, 2]},
    "padded": {"cache_leftpad": [33, 20, 0]},
    "padded other rows": {"cache_batch_idx": [4, 0, 2], "cache_leftpad": [33, 20, 0]},
}


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def call_on(device, new, cache_batch_idx=None, cache_leftpad=None):
    """The arguments, and each sequence's row and first slot. All other slots hold NaN."""
    spans = list(zip(cache_batch_idx or range(3), cache_leftpad or [0] * 3, strict=True))
    caches = random(device, 2, 5, SLOTS, 2, 64).fill_(math.nan)
    for (row, first), end in zip(spans, USED, strict=True):
        caches[:, row, first:end].normal_()
    given = {"q": random(device, 3, new or 1, 8, 64), "k_cache": caches[0], "v_cache": caches[1]}
    if new:
        given["k"], given["v"] = random(device, 2, 3, new, 2, 64)
    lists = {"cache_seqlens": USED, "cache_batch_idx": cache_batch_idx}
    for name, values in (lists | {"cache_leftpad": cache_leftpad}).items():
        given[name] = values and torch.tensor(values, dtype=torch.int32, device=device)
    return given, spans


def check(given, spans, new, q=None, k=None, **options):
    """`q` and `k` are those that should be used, where the call turns its own."""
    q, k = given["q"] if q is None else q, given.get("k") if k is None else k
    expected = torch.stack([given["k_cache"], given["v_cache"]])
    slopes = given.get("alibi_slopes", [None] * len(spans))
    out, lse = flash_attn_with_kvcache(**given, return_softmax_lse=True)
    for i, ((row, first), end) in enumerate(zip(spans, USED, strict=True)):
        if new:
            expected[:, row, end : end + new] = torch.stack([k[i], given["v"][i]])
        parts = out[i], q[i], *expected[:, row, first : end + new]
        own, *qkv = (x.transpose(0, 1)[None] for x in parts)
        assert_matches(own, lse[i][None], *qkv, alibi=slopes[i], **options)
    assert same_bits(torch.stack([given["k_cache"], given["v_cache"]]), expected)
    assert given["cache_seqlens"].tolist() == USED
    assert out.is_contiguous()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("new", [0, 1, 5])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.halved
def test_it_appends_and_attends(device, place, new, causal):
    given, spans = call_on(device, new, **PLACES[place])
    check(given | {"causal": causal}, spans, new, causal=causal)


def test_with_one_split_a_sequence_has_the_same_bits_in_any_batch(device):
    q, (k, v) = random(device, 3, 2, 8, 64), random(device, 2, 3, 3000, 2, 64)
    used, options = torch.tensor([3000, 9, 700], device=device), {"causal": True, "num_splits": 1}
    together = flash_attn_with_kvcache(q, k, v, cache_seqlens=used, **options)
    alone = flash_attn_with_kvcache(q[:1, 1:], k[:1], v[:1], cache_seqlens=used[:1], **options)
    assert same_bits(together[:1, 1:], alone)


def test_the_options_of_the_scores(device):
    given, spans = call_on(device, 5)
    given |= {"softmax_scale": 0.3, "window_size": (30, 1), "softcap": 3.0}
    check(given, spans, 5, scale=0.3, window=(30, 1), softcap=3.0)


@pytest.mark.parametrize(("place", "new"), [("other rows", 1), ("padded", 5)])
def test_alibi_slopes_belong_to_the_sequence_and_not_to_its_row(device, place, new):
    given, spans = call_on(device, new, **PLACES[place])
    check(given | {"alibi_slopes": torch.rand(3, 8, device=device) / 4}, spans, new)


@pytest.mark.parametrize(
    ("theirs", "ours", "advances"),
    [
        ({}, {}, False),
        ({"causal": True, "rotary_interleaved": False}, {"causal": True}, True),
        ({"window_size": (-1, 2)}, {"window": (None, 2)}, True),
    ],
)
def test_positions_count_from_the_start_of_the_row(device, theirs, ours, advances):
    given, spans = call_on(device, 5, **PLACES["padded other rows"])
    cos, sin = tables(device, SLOTS, 16)
    inputs = rotary.Inputs(given["q"], given["k"], cos, sin, given["cache_seqlens"])
    switches = theirs.get("rotary_interleaved", True), advances
    turned = rotary.rotate(inputs, *switches)
    assert_turned(turned, inputs, *switches)
    check(given | theirs | {"rotary_cos": cos, "rotary_sin": sin}, spans, 5, *turned, **ours)


def test_pages(device):
    batch = Batch(device, [258, 3, 600], page=256)
    k, v = (torch.stack([x[-3:] for x in rows]) for rows in (batch.keys, batch.values))
    expected = batch.k_cache.clone(), batch.v_cache.clone()
    for i, length in enumerate(batch.lengths):  # The last three of each are not there yet.
        for cache in batch.arguments[:2]:
            cache[batch.places(i, length - 3, length)] = math.nan
    q = random(device, 3, 3, 8, 128)
    places = {"cache_seqlens": batch.key_lengths - 3, "block_table": batch.table}
    out, lse = flash_attn_with_kvcache(
        q, *batch.arguments[:2], k, v, **places, causal=True, return_softmax_lse=True
    )
    batch.assert_matches(out.flatten(0, 1), lse.mT.flatten(0, 1), q.flatten(0, 1), [3] * 3)
    torch.testing.assert_close(batch.arguments[:2], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("length", [None, 50])
def test_one_length_for_all(device, length):
    q, (k, v) = random(device, 3, 2, 8, 64), random(device, 2, 3, SLOTS, 2, 64)
    out, *qkv = (
        x.transpose(1, 2) for x in (flash_attn_with_kvcache(q, k, v, cache_seqlens=length), q, k, v)
    )
    assert_matches(out, None, qkv[0], *(x[:, :, :length] for x in qkv[1:]))


def test_a_gradient_is_an_error_only_when_it_is_asked_for(device):
    given, _ = call_on(device, 2)
    expected = flash_attn_with_kvcache(**given)
    given["k"].requires_grad_()
    out = flash_attn_with_kvcache(**given)
    assert out.equal(expected) and not given["k_cache"].requires_grad
    with pytest.raises(vk.UnsupportedInput, match="reached flash_attn_with_kvcache"):
        out.sum().backward()


COS = torch.ones(SLOTS, 8)
REFUSALS = [
    ({"num_splits": 4}, "^num_splits is 4"),
    ({"alibi_slopes": torch.ones(2, 8)}, r"^alibi_slopes is .* \[3, 8\]"),
    ({"softmax_scale": "large"}, "^softmax_scale is 'large'"),
    ({"q": torch.ones(3, 2, 7, 64).bfloat16()}, "^q has 7 heads"),
    ({"q": torch.ones(3, 2, 8, 64).half()}, "float16"),
    ({"v": None}, "^v is"),
    ({"k": torch.ones(3, 1, 2, 64).bfloat16()}, r"^k has shape \[3, 1, 2, 64\]"),
    ({"cache_seqlens": None}, "^cache_seqlens is None"),
    ({"cache_seqlens": SLOTS + 1}, "^cache_seqlens is 161"),
    ({"cache_seqlens": torch.tensor([1, 2, SLOTS - 1])}, "^cache_seqlens must be"),
    ({"cache_seqlens": torch.ones(3)}, "^cache_seqlens is torch.float32"),
    ({"cache_batch_idx": torch.tensor([0, 1, 5])}, "cache_batch_idx"),
    ({"cache_batch_idx": torch.tensor([0, 1])}, "^cache_batch_idx is"),
    ({"cache_leftpad": torch.zeros(3).int(), "block_table": torch.zeros(3, 1)}, "^block_table is"),
    ({"rotary_cos": COS}, "^rotary_sin is"),
    ({"rotary_cos": COS[:100], "rotary_sin": COS[:100]}, "a row for each position"),
    ({"rotary_cos": COS, "rotary_sin": COS, "k": None, "v": None}, "^k is None"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS, ids=[x[1] for x in REFUSALS])
def test_a_refused_call_leaves_the_cache_alone(changes, message):
    given, _ = call_on("cpu", 2)
    before = given["k_cache"].clone(), given["v_cache"].clone()
    with pytest.raises(vk.UnsupportedInput, match=message):
        flash_attn_with_kvcache(**given | changes)
    assert all(map(same_bits, (given["k_cache"], given["v_cache"]), before))


def test_padding_needs_a_cache_that_can_be_viewed_as_slots():
    given, _ = call_on("cpu", 1, **PLACES["padded"])
    with pytest.raises(vk.UnsupportedInput, match=r"^k_cache has .* with cache_leftpad"):
        flash_attn_with_kvcache(**given | {x: given[x][:, :155] for x in ("k_cache", "v_cache")})


def test_a_pool_of_pages_and_a_padded_batch_as_transformers_has_them(device):
    """V is K's view, one page on. A row that pads has no page, and -1 keys before its new one."""
    pool = random(device, 9, 16, 2, 64)
    q, (k, v) = random(device, 3, 1, 8, 64), random(device, 2, 3, 1, 2, 64)
    table = torch.tensor([[4, 0], [-1, -1], [6, -1]], dtype=torch.int32, device=device)
    used, expected = table.new_tensor([20, -1, 3]), pool.clone()
    out = flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, None, None, used, block_table=table)
    expected[0, 4], expected[1, 4], expected[6, 3], expected[7, 3] = (
        k[0, 0],
        v[0, 0],
        k[2, 0],
        v[2, 0],
    )
    assert same_bits(pool, expected) and not out[1].any()
    for i, pages, length in ((0, [4, 0], 21), (2, [6], 4)):
        seen = (x[pages].flatten(0, 1)[:length] for x in (expected, expected[1:]))
        own, *qkv = (x.transpose(0, 1)[None] for x in (out[i], q[i], *seen))
        assert_matches(own, None, *qkv)


def test_a_negative_length_with_new_keys_is_named(device):
    script = f"""
from tests.integrations.flash_attn.test_kvcache import call_on, flash_attn_with_kvcache
given, _ = call_on({device!r}, 1)
given["cache_seqlens"][1] = -1
flash_attn_with_kvcache(**given).sum().item()
"""
    done = run_python("-c", script, check=False)
    assert done.returncode and "cache_seqlens must not be negative" in done.stdout + done.stderr
