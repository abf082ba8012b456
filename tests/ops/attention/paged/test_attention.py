"""paged_attention and mla_decode against float64."""

import math
import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import offsets
from tests.ops.attention.paged.caches import FP8, Batch
from tests.support import needs_gpu_memory, run_python, same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

RAGGED = [1, 0, 700, 16, 3000, 129, 63]
MIXED = {"lengths": [1500, 300, 0, 2500, 40, 5], "counts": [1, 300, 0, 70, 4, 9]}


@pytest.mark.halved
@pytest.mark.parametrize("page", [16, 1, 7, 256, None])
def test_decoding_at_any_page_size(device, page):
    Batch(device, RAGGED, page).check()


def test_decoding_speculation_and_prefill_in_one_call(every_path):
    Batch(every_path, MIXED["lengths"]).check(MIXED["counts"])


def test_window_softcap_and_sinks(device):
    batch = Batch(device, MIXED["lengths"], 24, dims=(72, 40), stored=torch.float16)
    # An engine frees the pages that the window has left behind.
    for cache in (batch.k_cache, batch.v_cache):
        cache[batch.places(3, 0, 2500 - 70 - 600)] = math.nan
    batch.table[3, : (2500 - 70 - 600) // 24] = -1
    options = {"window": (600, 0), "softcap": 2.0, "sinks": torch.randn(6, device=device)}
    batch.check(MIXED["counts"], 6, torch.float16, **options)


@pytest.mark.parametrize("counts", [1, MIXED["counts"]], ids=["decoding", "mixed"])
def test_an_fp8_cache_gives_exact_attention_on_what_it_stores(device, counts):
    batch = Batch(device, MIXED["lengths"], stored=FP8)
    each_head, one = torch.tensor([-0.7, 1.3], device=device), torch.tensor(3.0, device=device)
    batch.check(counts)
    batch.check(counts, k_scale=0.4, v_scale=each_head)
    batch.check(counts, k_scale=each_head, v_scale=one)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("heads", "dims", "page"),
    [(2, (64, 64), 16), (14, (80, 48), 7), (32, (256, 256), 64), (8, (192, 128), None)],
)
def test_fp8_decoding_of_up_to_16_rows_and_of_more(device, heads, dims, page):
    batch = Batch(device, RAGGED, page, dims=dims, stored=FP8)
    # So large that the running maximum moves, and differs between warps.
    batch.check([1, 0, 2, 4, 1, 5, 3], heads, scale=1.0)


def test_fp8_decoding_with_every_option_that_looks_at_a_keys_place(device):
    batch, counts = Batch(device, RAGGED, stored=FP8), [1, 0, 4, 4, 3, 4, 2]
    batch.check(
        counts,
        window=(300, 0),
        softcap=2.0,
        sinks=torch.randn(8, device=device),
        alibi_slopes=torch.rand(8, device=device) / 20,
        mask=torch.rand(len(counts), 4, 4, device=device) < 0.6,
    )


@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_fp8_decoding_takes_queries_beyond_the_range_of_fp16(device, size):
    batch, counts = Batch(device, RAGGED, stored=FP8), [1] * len(RAGGED)
    q = batch.queries(counts, 8) * size
    q[:, 1] = 0
    q[:, 2] /= 2**30
    out, lse = vk.paged_attention(q, *batch.arguments, scale=0.1 / size, return_lse=True)
    batch.assert_matches(out, lse, q, counts, scale=0.1 / size)


@pytest.mark.gpu
def test_each_thread_block_takes_many_tiles_of_fp8(force_tiles):
    force_tiles(1, multiprocessors=3)
    Batch("cuda", MIXED["lengths"] * 2, stored=FP8).check([*MIXED["counts"], 2, 1, 1, 1, 1, 1])


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 80)])
def test_every_fp8_value_is_widened_exactly(device, dtype, dim):
    batch = Batch(device, [1] * 4, dims=(dim, dim), stored=FP8)
    codes = torch.arange(4 * 2 * dim, device=device).to(torch.uint8).view(4, 1, 2, dim).view(FP8)
    batch.values = list(codes)
    batch.store()
    out = vk.paged_attention(batch.queries([4], 8, dtype), *batch.arguments)
    torch.testing.assert_close(out[:, ::4], codes[:, 0].to(dtype), atol=0, rtol=0, equal_nan=True)


def test_caches_are_read_as_they_lie(device):
    batch = Batch(device, RAGGED)
    both = torch.stack([batch.k_cache, batch.v_cache], 1)
    batch.k_cache, batch.v_cache = both.unbind(1)
    batch.check()
    batch.k_cache, batch.v_cache = both.permute(1, 3, 0, 2, 4).contiguous().permute(0, 2, 3, 1, 4)
    batch.page_table, batch.key_lengths = batch.table.mT.contiguous().mT, batch.key_lengths.long()
    batch.check()


def test_rows_past_the_last_offset_are_empty(device):
    batch = Batch(device, [900, 20])
    q, starts = batch.queries([5], 8), offsets([1, 2], device)
    out, lse = vk.paged_attention(q, *batch.arguments, cu_seqlens_q=starts, return_lse=True)
    batch.assert_matches(out, lse, q, [1, 2])
    assert (out[3:] == 0).all() and (lse[3:] == -math.inf).all()


def test_no_tokens_and_no_sequences(device):
    batch = Batch(device, [5])
    q = batch.queries([2], 8)
    assert vk.paged_attention(q[:0], *batch.arguments).shape == (0, 8, 128)
    nothing = batch.k_cache, batch.v_cache, batch.table[:0], batch.key_lengths[:0]
    assert (vk.paged_attention(q, *nothing, cu_seqlens_q=offsets([], device)) == 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_batches(each_kernel, seed):
    draw = random.Random(seed)
    lengths = [int(2 ** draw.uniform(0, 13)) for _ in range(draw.choice([1, 33, 64, 150]))]
    counts = [draw.choice([0, 1, 1, 1, 2, 5, min(n, 100)]) for n in lengths[1:]]
    Batch(each_kernel, lengths).check([1, *counts])


@pytest.mark.parametrize(
    ("dims", "page", "stored"),
    [((512, 512), 16, torch.bfloat16), ((320, 264), 7, torch.bfloat16), ((512, 272), 64, FP8)],
)
def test_wide_heads(device, dims, page, stored):
    batch = Batch(device, MIXED["lengths"], page, dims=dims, stored=stored)
    batch.check(2, heads=4)
    batch.check(MIXED["counts"], heads=4)


@pytest.mark.gpu
def test_each_thread_block_takes_many_tiles_of_wide_heads(force_tiles):
    force_tiles(0, multiprocessors=3)
    Batch("cuda", MIXED["lengths"], dims=(512, 512)).check(MIXED["counts"], heads=4)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("heads", "queries", "page", "dims"),
    [
        (16, 1, 64, (576, 512)),
        (128, 2, 64, (576, 512)),
        (1, 4, 1, (576, 512)),
        (40, 3, 16, (288, 256)),
    ],
)
def test_mla_decode(device, heads, queries, page, dims):
    batch = Batch(device, [1, 0, 700, 64, 3000, 129], page, 1, dims)
    batch.values = [k[..., : dims[1]] for k in batch.keys]
    counts = [queries] * len(batch.lengths)
    q, rest = batch.queries(counts, heads), (batch.k_cache[:, :, 0], *batch.arguments[2:])
    # So large that the running maximum moves.
    out, lse = vk.mla_decode(q, *rest, scale=0.2, value_dim=dims[1], return_lse=True)
    batch.assert_matches(out, lse, q, counts, scale=0.2)
    assert same_bits(vk.mla_decode(q, *rest, scale=0.2, value_dim=dims[1]), out)


@pytest.mark.gpu
def test_each_thread_block_of_mla_decode_takes_many_tiles(force_tiles):
    force_tiles(0, multiprocessors=3)
    test_mla_decode("cuda", 128, 2, 64, (576, 512))


@pytest.mark.gpu
def test_a_cache_past_32_bit_offsets():
    needs_gpu_memory(10)
    batch = Batch("cuda", [300, 1000])
    pages, used = 2**32 // batch.k_cache[0].numel() + 100, len(batch.k_cache)
    large = batch.k_cache.new_empty(pages, *batch.k_cache.shape[1:])
    batch.k_cache, batch.v_cache = large[: pages - used], large[used:]
    batch.table[batch.table < used] += pages - 2 * used
    rows = batch.keys[0].flatten(1)
    vk.append_to_cache(large.flatten(2), None, batch.table[:1], batch.key_lengths[:1], rows, None)
    assert same_bits(large[batch.places(0, 0, 300)], batch.keys[0])
    batch.store()
    batch.check()


def test_one_graph_serves_changing_lengths_and_tables(each_kernel):
    first = Batch("cuda", [5000] * 4)
    q = first.queries([1] * 4, 8)
    vk.paged_attention(q, *first.arguments, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = vk.paged_attention(q, *first.arguments, return_lse=True)
    for lengths in ([1, 2, 3, 4], [4999, 0, 17, 0], [900, 5000, 3000, 256]):
        batch = Batch("cuda", lengths)
        for held, new in zip(first.arguments, batch.arguments, strict=True):
            held[tuple(map(slice, new.shape))] = new
        graph.replay()
        batch.assert_matches(out, lse, q, [1] * 4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "fault", "message"),
    [
        ("attend", "table[1, 2] = len(batch.k_cache)", "page_table must"),
        ("attend", "key_lengths[0] = 16 * batch.table.shape[1] + 1", "key_lengths must"),
        ("append", "table[1, 6] = -1", "page_table must"),
        ("write", "key_lengths[1] = 16 * len(batch.k_cache)", "slots must"),
        ("masked", "key_lengths[0] = 50", "mask must"),
        ("attend", "scales['v_scale'][1] = 0", "v_scale must"),
        ("append", "scales['k_scale'][0] = 0", "k_scale and v_scale must"),
    ],
)
def test_bad_indices_stop_the_device_and_name_the_argument(call, fault, message):
    script = f"""
import torch, vortex_kernels as vk
from tests.ops.attention.paged.caches import Batch
batch = Batch("cuda", [50, 100])
q = batch.queries([2], 8)
batch.scales = {{name: torch.ones(2, device="cuda") for name in ("k_scale", "v_scale")}}
attend = lambda: vk.paged_attention(q, *batch.arguments, **batch.scales)
append = lambda: vk.append_to_cache(*batch.arguments, q[:, :2], q[:, :2], **batch.scales)
write = lambda: vk.write_to_cache(*batch.arguments[:2], batch.key_lengths, q[:, :2], q[:, :2])
one = torch.ones(1, 1, dtype=torch.bool, device="cuda")
masked = lambda: vk.paged_attention(q.repeat(2, 1, 1), *batch.arguments, mask=one)
batch.{fault}
{call}()
torch.cuda.synchronize()
"""
    done = run_python("-c", script, check=False)
    assert "device-side assert" in done.stderr and message in done.stdout + done.stderr
