"""Our kernels behind torch's flash operators. For the CPU, the reference is put behind them."""

import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention import varlen

import vortex_kernels as vk
from tests.ops.attention.derivatives import (
    assert_close,
    exact_packed,
    gradients,
    in_float64,
    seed_for,
)
from tests.ops.attention.oracle import assert_matches, error, exact, offsets, random_qkv
from tests.ops.attention.packing import packed_qkv
from tests.ops.attention.paged.caches import Batch
from tests.support import run_python, same_bits
from vortex_kernels.integrations.torch_flash import Activation

aten = torch.ops.aten
takes_pages = pytest.mark.skipif(
    "block_table" not in inspect.signature(varlen.varlen_attn).parameters,
    reason="needs a varlen_attn that takes a cache, as that of torch 2.14 does",
)


@pytest.fixture
def active(device):
    if device == "cuda":
        attention.activate_flash_attention_impl("vortex")
        yield
        attention.restore_flash_attention_impl()
    else:
        activation = Activation("CPU")
        yield
        activation.remove()


def flash(q, k, v, dropout_p=0.0, is_causal=False, **options):
    """The operator as SDPA's flash back end calls it."""
    qkv, lengths = (x.transpose(1, 2) for x in (q, k, v)), (q.shape[2], k.shape[2])
    out, lse, *_ = aten._flash_attention_forward(
        *qkv, None, None, *lengths, dropout_p, is_causal, False, **options
    )
    return out.transpose(1, 2), lse


def test_the_import_registers_it_and_changes_nothing():
    script = """
import sys, vortex_kernels
from torch.nn import attention
assert "vortex" in attention.list_flash_attention_impls()
assert attention.current_flash_attention_impl() is None
assert not {"torch.nn.attention.varlen", "torch._dynamo"} & set(sys.modules)
"""
    run_python("-c", script)


def test_restoring_leaves_torch_as_it_was():
    def state():
        return torch._C._dispatch_dump("aten::_flash_attention_forward"), varlen._should_use_cudnn

    before = state()
    attention.activate_flash_attention_impl("vortex")
    during = state()
    attention.restore_flash_attention_impl()
    assert all(a != b for a, b in zip(during, before, strict=True))
    assert state() == before


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"is_causal": True, "scale": 0.2}, {"causal": True, "scale": 0.2}),
        ({"window_size_left": 40, "window_size_right": -1}, {"window": (40, None)}),
    ],
)
def test_the_operators(device, active, theirs, ours):
    qkv = random_qkv(device, kv_heads=2, queries=130, keys=200)
    assert_matches(*flash(*qkv, **theirs), *qkv, **ours)
    seeds = [seed_for(*qkv[::2])]
    found = gradients(lambda *x: flash(*x, **theirs), qkv, seeds)
    assert_close(found, in_float64(lambda *x: exact(*x, **ours), qkv, seeds), qkv)


def test_the_backward_pass_drops_what_the_forward_pass_did(device, active):
    qkv = random_qkv(device)
    seeds, results = [seed_for(*qkv[::2])], []
    for function in (flash, vk.attention):
        torch.manual_seed(0)
        results.append(gradients(lambda *x, f=function: f(*x, dropout_p=0.3), qkv, seeds))
    assert_close(results[0], [x.double() for x in results[1]], qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("active_in", ["forward", "backward", "both, through the host"])
def test_dropout_survives_a_switch_between_the_passes(active_in):
    """The output is linear in v, so <dv, v> = <seed, output> holds for the true mask alone."""

    @contextlib.contextmanager
    def switched(during):
        if during == active_in or "both" in active_in:
            attention.activate_flash_attention_impl("vortex")
        yield
        if attention.current_flash_attention_impl():
            attention.restore_flash_attention_impl()

    q, k, v = random_qkv("cuda")
    saving = torch.autograd.graph.save_on_cpu if "host" in active_in else contextlib.nullcontext
    with switched("forward"), saving():
        out, _ = flash(q, k, v.requires_grad_(), dropout_p=0.3)
    with switched("backward"):
        out.backward(out.detach())
    sums = (x.double().sum((2, 3)) for x in (v.grad * v, out * out))
    torch.testing.assert_close(*sums, atol=0, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa(device, active, compiled):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

    attend = torch.compile(attend, fullgraph=True) if compiled else attend
    qkv = random_qkv(device, kv_heads=2)
    seeds = [seed_for(*qkv[::2])]
    with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
        assert same_bits(attend(*qkv), vk.attention(*qkv, causal=True))
        found = gradients(attend, qkv, seeds)
    assert_close(found, in_float64(lambda *x: exact(*x, causal=True), qkv, seeds), qkv)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (30, 5)])
def test_varlen_attn(device, active, window):
    lengths = [70, 0, 200, 1], [90, 5, 200, 40]
    qkv = packed_qkv(device, *map(sum, lengths), kv_heads=4)
    rest = *(offsets(each, device) for each in lengths), *map(max, lengths)
    ours, seeds = [None if side < 0 else side for side in window], [seed_for(*qkv[::2])]

    def attend(*qkv):
        with_lse = varlen.AuxRequest(lse=True)
        return varlen.varlen_attn(*qkv, *rest, return_aux=with_lse, window_size=window)

    expected, expected_lse = vk.attention_varlen(*qkv, *rest, window=ours, return_lse=True)
    assert all(map(same_bits, attend(*qkv), (expected, expected_lse.T)))
    truth = in_float64(lambda *x: exact_packed(*x, *lengths, window=ours), qkv, seeds)
    assert_close(gradients(attend, qkv, seeds), truth, qkv)


@takes_pages
@pytest.mark.parametrize("paged", [False, True])
def test_varlen_attn_on_a_cache(device, active, paged):
    batch, counts = Batch(device, [300, 40, 513], page=256 if paged else None), [9, 1, 64]
    q, k, v = batch.queries(counts, 2), batch.k_cache, batch.v_cache
    key_starts = None
    if not paged:
        k, v, key_starts = k.flatten(0, 1), v.flatten(0, 1), offsets([batch.page] * 3, device)
    given = q, k, v, offsets(counts, device), key_starts, 64, 513
    options = {"seqused_k": batch.key_lengths, "block_table": batch.page_table}
    out, lse = varlen.varlen_attn(*given, return_aux=varlen.AuxRequest(lse=True), **options)
    batch.assert_matches(out, lse.T, q, counts, causal=False)
    into = torch.full_like(q, torch.nan)
    varlen.varlen_attn_out(into, *given, **options)
    assert same_bits(into, out)
    if paged:
        fixed = {"cu_seqlens_q": given[3], "max_seqlen_q": 1, "batch_invariant": True}
        expected = vk.paged_attention(q, *batch.arguments, causal=False, **fixed)
        assert same_bits(varlen.varlen_attn(*given, num_splits=1, **options), expected)


@takes_pages
@pytest.mark.parametrize("dim", [64, 128])
def test_with_one_split_a_sequence_has_the_same_bits_in_any_batch(device, active, dim):
    lengths = [3, 300, 1], [2500, 3000, 77]
    q, k, v = packed_qkv(device, *map(sum, lengths), kv_heads=4, dim=dim)

    def attend(qkv, lengths, num_splits=1):
        rest = *(offsets(each, device) for each in lengths), *map(max, lengths)
        return varlen.varlen_attn(*qkv, *rest, window_size=(-1, 0), num_splits=num_splits)

    each = zip(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1]), strict=True)
    alone = torch.cat([attend(x, ([len(x[0])], [len(x[1])])) for x in each])
    assert same_bits(attend((q, k, v), lengths), alone)
    assert error(alone, exact_packed(q, k, v, *lengths, causal=True)[0]) < 0.01
    with pytest.raises(vk.UnsupportedInput, match=r"^num_splits is 2"):
        attend((q, k, v), lengths, 2)


def test_what_we_do_not_have_is_refused_by_name(device, active):
    qkv = random_qkv(device)
    with pytest.raises(vk.UnsupportedInput, match=r"^alibi_slopes is given.*restore_flash"):
        flash(*qkv, alibi_slopes=torch.ones(4, device=device))
    with pytest.raises(vk.UnsupportedInput, match=r"^query is torch\.float32"):
        flash(*(x.float() for x in qkv))


def test_the_backward_operator_checks_the_results_that_it_is_given(device, active):
    q, k, v = (x.transpose(1, 2) for x in random_qkv(device))
    sizes = None, None, 200, 200, 0.0, False
    out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *sizes, False)
    with pytest.raises(vk.UnsupportedInput, match=r"^logsumexp is not"):
        aten._flash_attention_backward(out, q, k, v, out, lse[..., :100], *sizes, *state)
