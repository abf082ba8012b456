"""What an engine needs: its own output, slopes, masks among new tokens, and no stall."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.conftest import ANY_BATCH
from tests.ops.attention.oracle import offsets, random_qkv
from tests.ops.attention.paged.caches import FP8, Batch
from tests.support import same_bits
from vortex_kernels.integrations import flash_attn
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.planning.selection.choice import Choice

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

LENGTHS, COUNTS = [1500, 300, 0, 2500, 40, 5], [1, 300, 0, 70, 4, 9]


def test_the_output_goes_to_a_slice_of_the_callers_tensor(device):
    batch = Batch(device, LENGTHS)
    q, starts = batch.queries([400], 8), offsets(COUNTS, device)
    whole = q.new_full((410, 12, 128), math.nan)
    for table in (batch.table, batch.table.long()):
        given = batch.k_cache, batch.v_cache, table, batch.key_lengths
        out, version = whole.fill_(math.nan)[:400, 2:10], whole._version
        assert vk.paged_attention(q, *given, cu_seqlens_q=starts, out=out) is out
        assert same_bits(out, vk.paged_attention(q, *given, cu_seqlens_q=starts))
        assert whole.isnan().sum() == whole.numel() - out.numel() and whole._version > version


def test_mla_decode_takes_out(device):
    batch = Batch(device, [700, 64], 64, 1, (576, 512))
    given = batch.queries([2], 16), batch.k_cache[:, :, 0], *batch.arguments[2:]
    out = given[0].new_full((2, 16, 512), math.nan)
    vk.mla_decode(*given, scale=0.1, out=out)
    assert same_bits(out, vk.mla_decode(*given, scale=0.1))


@pytest.mark.parametrize("shape", [(8,), (6, 8)])
def test_alibi_slopes(device, shape):
    Batch(device, LENGTHS).check(COUNTS, alibi_slopes=torch.rand(shape, device=device) / 50)


def test_a_tree_of_drafts_behind_a_shared_prefix(device):
    batch = Batch(device, [4096 + i for i in range(20)])
    batch.share(range(20), 4000)
    tree = torch.eye(7, dtype=torch.bool)
    for node in range(1, 7):
        tree[node] |= tree[(node - 1) // 2]
    batch.check(7, mask=tree.to(device))
    batch.check(7, mask=tree.T.contiguous().to(device).T)


@pytest.mark.parametrize("options", [{"causal": False}, {"window": (100, 0)}])
def test_a_mask_for_each_sequence(device, options):
    mask = torch.rand(6, 310, 310, device=device) > 0.4
    Batch(device, LENGTHS).check([1, 300, 2, 70, 4, 9], mask=mask, **options)


@pytest.fixture
def built(monkeypatch, fresh_plans):
    """The kernels that calls have asked for. They are counted as if the cache were empty."""
    asked, build = set(), shipped.build

    def record(steps, device):
        asked.update(request.identity for request in shipped.requests(steps, "any"))
        build(steps, device)

    monkeypatch.setattr(Choice, "steps_for_any_batch", ANY_BATCH)
    monkeypatch.setattr(shipped, "build", record)
    return asked


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_after_one_call_no_batch_compiles(each_kernel, built, launched, stored):
    Batch("cuda", [1], stored=stored).check()
    warm = set(built)
    for counts in (3, 25, 300, COUNTS):
        Batch("cuda", LENGTHS, stored=stored).check(counts)
    assert built == warm and len({constants["TILE_ROWS"] for _, constants in launched}) > 1


@pytest.mark.gpu
def test_nor_does_a_prefill_through_flash_attn(built):
    for lengths in ([4096] * 2, [1], [5, 60], [130, 7, 900], [3000]):
        qkv = random_qkv("cuda", 1, 8, 2, sum(lengths), dim=128)
        starts, longest = offsets(lengths, "cuda"), max(lengths)
        given = *(x[0].transpose(0, 1) for x in qkv), starts, starts, longest, longest
        with torch.inference_mode():
            out = flash_attn.flash_attn_varlen_func(*given, causal=True)
        assert len(built) == 1
        first = [x[:, :, : lengths[0]].float() for x in qkv]
        expected = torch.nn.functional.scaled_dot_product_attention(
            *first, is_causal=True, enable_gqa=True
        )
        torch.testing.assert_close(
            out[: lengths[0]].float(), expected[0].transpose(0, 1), atol=0.02, rtol=0.02
        )


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.bfloat16, FP8])
def test_without_waiting_pytorch_serves_until_the_kernels_are_built(monkeypatch, launched, stored):
    ready = []
    monkeypatch.setattr(shipped, "are_built", lambda *_: bool(ready))
    batch = Batch("cuda", LENGTHS[:2], stored=stored)
    q, k = batch.queries([2], 8), batch.queries([2], 2)
    for rows in (batch.keys, batch.values):
        for own, new in zip(rows, k, strict=True):
            own[-1] = new.to(stored)
    for _ in range(2):
        vk.append_to_cache(*batch.arguments, k, k, wait=False)
        out, lse = vk.paged_attention(q, *batch.arguments, return_lse=True, wait=False)
        batch.assert_matches(out, lse, q, [1, 1])
        assert bool(launched) == bool(ready)
        ready.append(True)


@pytest.mark.gpu
def test_a_graph_waits_and_never_holds_the_fallback(monkeypatch, fresh_plans):
    monkeypatch.setattr(shipped, "are_built", lambda *_: False)
    batch = Batch("cuda", LENGTHS)
    q = batch.queries([6], 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = vk.paged_attention(q, *batch.arguments, return_lse=True, wait=False)
    graph.replay()
    batch.assert_matches(out, lse, q, [1] * 6)
