"""What the functions on a cache refuse. A refusal leaves the cache as it was."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.paged.caches import FP8, Batch
from tests.support import same_bits

NAMES = "k_cache", "v_cache", "page_table", "key_lengths"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


# An argument, what makes it bad, and the message.
BOTH = [
    ("k_cache", lambda x: x[0], "k_cache has shape"),
    ("k_cache", lambda x: x.half(), "v_cache is torch.bfloat16, but k_cache"),
    ("k_cache", lambda x: x.mT.contiguous().mT, "rows that are contiguous"),
    ("k_cache", lambda x: x.requires_grad_(), "k_cache requires a gradient"),
    ("v_cache", lambda x: x[1:], "only the last axis may differ"),
    ("page_table", lambda x: x.float(), "page_table is torch.float32"),
    ("page_table", lambda x: x[:1], "page_table has 1 rows"),
    ("page_table", lambda x: x + torch.tensor([[0], [99]]), "page_table must hold"),
    ("key_lengths", lambda x: x.tolist(), "key_lengths is a list"),
    ("key_lengths", lambda x: ints(20, 65), "key_lengths must be from 0 to the 64"),
    ("key_lengths", lambda x: ints(20, -1), "key_lengths must be from 0"),
    ("k_scale", lambda x: 0.0, "k_scale is 0.0"),
    ("k_scale", lambda x: torch.zeros(1), "k_scale must be from 1e-30"),
    ("v_scale", lambda x: torch.tensor([1, torch.nan]), "v_scale must be from 1e-30"),
    ("k_scale", lambda x: [1.0], r"k_scale is \[1.0\]"),
    ("v_scale", lambda x: torch.ones(3), r"v_scale is torch.float32 of shape \[3\]"),
]
ATTENTION = [
    ("q", lambda x: x.float(), "q is torch.float32"),
    ("q", lambda x: x.half(), "accepted: q's torch.float16"),
    ("q", lambda x: x[:3], "3 tokens cannot be shared equally by 2"),
    ("q", lambda x: x.repeat(1, 2, 1)[:, :3], "q has 3 heads"),
    ("q", lambda x: x[..., :64], "q has head dim 64"),
    ("q", lambda x: x.requires_grad_(), "q requires a gradient"),
    ("v_cache", lambda x: None, "v_cache is None"),
    ("cu_seqlens_q", lambda x: ints(0, 4), "cu_seqlens_q has 2 entries"),
    ("cu_seqlens_q", lambda x: ints(0, 3, 2), "cu_seqlens_q must rise"),
    ("max_seqlen_q", lambda x: 1.5, "max_seqlen_q is 1.5"),
    ("sinks", lambda x: torch.ones(3), "sinks is"),
    ("window", lambda x: 5, "window is 5"),
    ("alibi_slopes", lambda x: torch.ones(3, 2), "alibi_slopes is"),
    ("mask", lambda x: torch.ones(2, 2), "mask is torch.float32"),
    ("mask", lambda x: torch.ones(3, 2, 2, dtype=torch.bool), r"or \[2, n, n\]"),
    ("mask", lambda x: torch.ones(1, 1, dtype=torch.bool), "mask must have a row for each"),
    ("out", lambda x: [], "out is a list"),
    ("out", lambda x: torch.empty(4, 2, 128), "out is torch.float32"),
    ("out", lambda x: torch.empty(3, 2, 128).bfloat16(), r"accepted: torch.bfloat16, \[4, 2, 128"),
    ("out", lambda x: torch.empty(4, 2, 256).bfloat16()[..., ::2], "rows that are contiguous"),
    ("out", lambda x: torch.empty(128).bfloat16().expand(4, 2, -1), "distinct elements"),
    ("batch_invariant", lambda x: 1, "batch_invariant is 1"),
    ("wait", lambda x: None, "wait is None"),
]
APPEND = [
    ("k", lambda x: x[:, :1], r"accepted: \[tokens, 2, 128\]"),
    ("v", lambda x: x[:2], r"accepted: \[4, 2, 128\]"),
    ("v", lambda x: None, "v is a NoneType"),
    ("v_cache", lambda x: None, "v_cache is None"),
    ("v_cache", lambda x: x[:, :, :1].expand(-1, -1, 2, -1), "its elements overlap"),
    ("key_lengths", lambda x: ints(20, 1), "must count the new tokens"),
    ("cu_seqlens", lambda x: ints(0, 2, 5), "cu_seqlens must rise"),
]


@pytest.fixture
def batch():
    return Batch("cpu", [20, 40])


@pytest.mark.usefixtures("loaded_launcher")  # So that the good call leaves a plan.
@pytest.mark.parametrize(
    ("function", "name", "spoil", "message"),
    [
        *((vk.paged_attention, *row) for row in BOTH + ATTENTION),
        *((vk.append_to_cache, *row) for row in BOTH + APPEND),
    ],
)
def test_refusals(batch, function, name, spoil, message):
    given = dict(zip(NAMES, batch.arguments, strict=True))
    new = "q" if function is vk.paged_attention else "kv"
    function(**given, **{each: batch.queries([4], 2) for each in new})
    given |= {each: batch.queries([4], 2) for each in new}
    before = batch.k_cache.clone()
    with pytest.raises(vk.UnsupportedInput, match=message):
        function(**given | {name: spoil(given.get(name))})
    assert same_bits(batch.k_cache.detach(), before)


def test_writing_over_an_input_is_refused(batch):
    k, rest = batch.queries([2], 2), batch.arguments[2:]
    with pytest.raises(vk.UnsupportedInput, match="k_cache overlaps v_cache"):
        vk.append_to_cache(batch.k_cache, batch.k_cache, *rest, k, k)
    with pytest.raises(vk.UnsupportedInput, match="v overlaps the cache"):
        vk.append_to_cache(*batch.arguments, k, batch.v_cache[0, :2])


def test_an_output_over_an_input_is_refused(batch):
    q, before = batch.queries([2], 2), batch.v_cache.clone()
    for out in (q, batch.v_cache[0, :2]):
        with pytest.raises(vk.UnsupportedInput, match="out overlaps an input"):
            vk.paged_attention(q, *batch.arguments, out=out)
    assert same_bits(batch.v_cache, before)


def test_a_mask_needs_the_new_tokens_to_be_the_last(batch):
    options = {"mask": torch.ones(1, 1, dtype=torch.bool), "causal": "top_left"}
    with pytest.raises(vk.UnsupportedInput, match="accepted with a mask"):
        vk.paged_attention(batch.queries([2], 2), *batch.arguments, **options)


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        (None, "slots is a NoneType"),
        (torch.zeros(2), "slots is torch.float32"),
        (ints(0, 1, 2), "slots has 3 tokens, but k has 2"),
        (ints(0, 7 * 16), "slots must be below the cache's 112"),
    ],
)
def test_bad_slots(batch, slots, message):
    k, before = batch.queries([2], 2), batch.k_cache.clone()
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.write_to_cache(*batch.arguments[:2], slots, k, k)
    assert same_bits(batch.k_cache, before)


def test_without_a_table_each_sequence_needs_a_page(batch):
    with pytest.raises(vk.UnsupportedInput, match="with no page_table"):
        vk.paged_attention(batch.queries([9], 2), *batch.arguments[:2], None, ints(*[1] * 9))


@pytest.mark.parametrize(
    ("stored", "options", "message"),
    [
        (torch.bfloat16, {"value_dim": 584}, "value_dim is 584"),
        (torch.bfloat16, {"scale": None}, "scale is None"),
        (FP8, {}, "accepted in FP8"),
    ],
)
def test_mla_decodes_refusals(stored, options, message):
    batch = Batch("cpu", [20], 16, 1, (576, 16), stored)
    given = batch.queries([1], 4), batch.k_cache[:, :, 0], *batch.arguments[2:]
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.mla_decode(*given, **{"scale": 0.1} | options)
