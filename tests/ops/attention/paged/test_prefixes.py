"""Sequences that share their leading pages."""

import itertools
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.paged.caches import FP8, Batch

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def shared_blocks(allocated, sequences):
    """The blocks that each sequence left to its group in the last call, from the device's plan."""
    buffer = next(x.inside for x in reversed(allocated) if x.inside.dtype == torch.float32)
    divisions = buffer[-24 * sequences :].view(torch.int32).view(-1, 12)
    return divisions[:sequences, 5].tolist()


def grouped(device, size, count=40, **options):
    prefix = 5900 if device == "cuda" else 70  # The reference has no use for it.
    batch = Batch(device, [prefix + 100 + 7 * i for i in range(count)], **options)
    for first in range(0, count, size):
        batch.share(range(first, min(first + size, count)), prefix)
    return batch


@pytest.mark.parametrize("size", [40, 8, 3])
def test_groups_read_their_prefix_together(device, size, poisoned_outputs):
    grouped(device, size).check()
    if device == "cuda":  # Only a sequence that is alone among its 32 has nothing to share.
        assert sum(map(bool, shared_blocks(poisoned_outputs, 40))) >= 38


def test_the_sink_counts_once_and_every_query_sees_the_whole_prefix(device, poisoned_outputs):
    batch = grouped(device, 40, page=24, dims=(72, 40), stored=torch.float16)
    options = {"softcap": 2.0, "sinks": torch.randn(6, device=device) + 8}
    batch.check([1, 3, 2, 5] * 10, 6, torch.float16, max_seqlen_q=5, **options)
    assert device == "cpu" or all(shared_blocks(poisoned_outputs, 40))


def test_a_prefix_in_fp8(device):
    grouped(device, 8, stored=FP8).check(k_scale=0.4, v_scale=2.0)


@pytest.mark.parametrize("options", [{"window": (600, 0)}, {"causal": "top_left"}, "alibi"])
def test_options_under_which_queries_differ_on_the_prefix(device, options):
    slopes = {"alibi_slopes": torch.rand(8, device=device) / 500}
    grouped(device, 8, count=16).check(2, **slopes if options == "alibi" else options)


def test_copies_of_one_sequence_share_no_new_token(each_kernel):
    batch = Batch(each_kernel, [4096] * 24)
    batch.share(range(24), 4096)
    batch.check(4)


def test_mla_decode_with_a_prefix(device):
    batch = grouped(device, 20, page=64, kv_heads=1, dims=(576, 512))
    batch.values = [k[..., :512] for k in batch.keys]
    q, rest = batch.queries([40], 16), (batch.k_cache[:, :, 0], *batch.arguments[2:])
    out, lse = vk.mla_decode(q, *rest, scale=0.1, return_lse=True)
    batch.assert_matches(out, lse, q, [1] * 40, scale=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_random_nested_prefixes_beside_prefill(each_kernel, seed):
    draw = random.Random(seed)
    lengths = [draw.randint(3000, 5000) for _ in range(draw.choice([33, 70, 100]))]
    batch = Batch(each_kernel, lengths, draw.choice([1, 16]))
    for least, most in ((0, 700), (700, 3000)):
        cuts = sorted(draw.sample(range(len(lengths) + 1), draw.randint(3, 9)))
        for first, end in itertools.pairwise(cuts):
            batch.share(range(first, end), draw.randint(least, most))
    batch.check([draw.choice([0, *[1] * 12, 2, 5, 100 * (seed % 2)]) for _ in lengths])


def test_one_graph_follows_groups_as_they_change(each_kernel):
    first = grouped("cuda", 1)
    q = first.queries([40], 8)
    vk.paged_attention(q, *first.arguments, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = vk.paged_attention(q, *first.arguments, return_lse=True)
    for size in (40, 1, 5):
        batch = grouped("cuda", size)
        for held, new in zip(first.arguments, batch.arguments, strict=True):
            held.copy_(new)
        graph.replay()
        batch.assert_matches(out, lse, q, [1] * 40)
