"""FlashMLA's shapes and conventions."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import oracle
from tests.ops.attention.oracle import error
from tests.ops.attention.sparse.oracle import FP8, exact, fp8_pages, listed
from vortex_kernels.integrations import flash_mla


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def assert_results(out, lse, q, choices, scale, sinks=None):
    """A sink is not in the LSE, and a row with no key has an LSE of plus infinity."""
    assert error(out, exact(q, choices, scale, sinks=sinks)[0]) < 2**-7
    expected = exact(q, choices, scale)[1].float().nan_to_num(neginf=math.inf)
    assert expected.isinf().any()
    torch.testing.assert_close(lse, expected, atol=2e-4, rtol=1e-5)


def test_sparse_prefill(device):
    q, kv, sinks = random(device, 5, 4, 576), random(device, 30, 1, 576), random(device, 4).float()
    indices = torch.randint(-3, 40, (5, 1, 16), device=device).int()
    lengths = indices.new_tensor([16, 0, 9, 12, 99])
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.1, 512, sinks, lengths)
    rows = listed(indices[:, 0], lengths, 30)
    assert_results(out, lse, q, [(kv, rows)], 0.1, sinks)
    logits = q.double() @ kv[:, 0].double().T * 0.1
    for token, own in enumerate(rows):
        expected = logits[token, :, own].amax(1) if own else logits[token, :, 0] - math.inf
        torch.testing.assert_close(largest[token], expected.float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("size", "width"), [(656, 576), (584, 512)])
def test_sparse_decoding(device, size, width):
    q, sinks = random(device, 3, 2, 4, width), random(device, 4).float()
    (cache, numbers), (extra, extra_numbers) = (
        fp8_pages(size, 2, n, device, torch.bfloat16) for n in (8, 2)
    )
    indices, extra_indices = torch.randint(-1, 18, (2, 3, 2, 12), device=device).int()
    lengths = indices.new_tensor([12, 0, 5])
    out, lse = flash_mla.flash_mla_with_kvcache(
        *(q, cache.view(FP8)[:, :, None], None, None, 512, *flash_mla.get_mla_metadata()),
        *(None, False, True, indices, sinks, extra[:, :, None], extra_indices, lengths, lengths),
    )
    assert (out.shape, lse.shape) == ((3, 2, 4, 512), (3, 4, 2))
    counts = lengths.repeat_interleave(2)
    choices = [(numbers, listed(indices.flatten(0, 1), counts, 16))]
    choices += [(extra_numbers, listed(extra_indices.flatten(0, 1), counts, 4))]
    flat = out.flatten(0, 1), lse.mT.flatten(0, 1), q.flatten(0, 1)
    assert_results(*flat, choices, width**-0.5, sinks)


@pytest.mark.parametrize("causal", [False, True])
def test_dense_decoding(device, causal):
    q, cache = random(device, 2, 2, 16, 576), random(device, 3, 64, 1, 576)
    table = torch.tensor([[2, 0], [1, 1]], device=device).int()
    meta, splits = flash_mla.get_mla_metadata(lengths := table.new_tensor([70, 0]), 32, 1)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, table, lengths, 512, meta, splits, causal=causal
    )
    rows = [*range(128, 192), *range(6)]
    choices = [(cache, [rows[: 70 - causal], rows, [], []])]
    assert_results(out.flatten(0, 1), lse.mT.flatten(0, 1), q.flatten(0, 1), choices, 576**-0.5)


def test_dense_prefill_in_each_packing(device):
    qkv, starts = random(device, 50, 2, 192 + 192 + 128), oracle.offsets([50], device)
    q, k, v = qkv.split([192, 192, 128], -1)
    places = starts, starts, 50, 50
    for out, lse in (
        flash_mla.flash_attn_varlen_func(q, k, v, *places, causal=True),
        flash_mla.flash_attn_varlen_kvpacked_func(q, qkv[..., 192:], *places, 192, causal=True),
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 50, 192, 0.0, None, True),
    ):
        oracle.assert_matches(*(x.transpose(0, 1)[None] for x in (out, lse, q, k, v)), causal=True)


def test_a_gradient_is_refused_only_when_asked_for():
    q, kv = random("cpu", 2, 4, 576).requires_grad_(), random("cpu", 9, 1, 576)
    out, *_ = flash_mla.flash_mla_sparse_fwd(q, kv, torch.zeros(2, 1, 3).int(), 0.1)
    with pytest.raises(vk.UnsupportedInput, match="flash_mla_sparse_fwd, which has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": True}, "causal is True"),
        ({"is_fp8_kvcache": True}, "but k_cache is torch.bfloat16"),
        ({"num_splits": torch.ones(1)}, "num_splits is given"),
        ({"attn_sink": torch.ones(5)}, "attn_sink is torch.float32 of shape"),
        ({"attn_sink": torch.ones(4), "indices": None}, "accepted only with indices"),
        ({"topk_length": torch.ones(3).int()}, "the topk_length of indices has shape"),
        ({"extra_topk_length": torch.ones(2).int()}, "extra_k_cache is a NoneType"),
        ({"indices": torch.zeros(1, 2, 3).int()}, r"accepted: \[2, 1, k\]"),
    ],
)
def test_refusals_use_the_callers_names(change, message):
    given = random("cpu", 2, 1, 4, 576), random("cpu", 2, 8, 1, 576), None, None, 512, None
    options = {"indices": torch.zeros(2, 1, 3).int()} | change
    with pytest.raises(vk.UnsupportedInput, match=message):
        flash_mla.flash_mla_with_kvcache(*given, **options)
