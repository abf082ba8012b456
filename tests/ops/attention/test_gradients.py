"""Gradients against float64, and beside SDPA's."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import vortex_kernels as vk
from tests.ops.attention import draws, layouts, packing, two_part_keys
from tests.ops.attention.derivatives import (
    BOUNDS,
    assert_close,
    check,
    gradients,
    in_float64,
    seed_for,
)
from tests.ops.attention.oracle import error, exact, offsets, random_qkv
from tests.support import needs_gpu_memory, same_bits
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.operators import adapter
from vortex_kernels.ops.attention.planning import gradients as planning
from vortex_kernels.ops.attention.reference import backward as by_formula


@pytest.fixture
def device(device, poisoned_outputs):
    return device


@pytest.fixture(autouse=True)
def no_stand_in(monkeypatch):
    """The formula must not pass a test for a kernel."""
    real = by_formula.gradients

    def checked(keys, options, sinks, tensors, *rest):
        q, k = tensors[:2]
        assert not q.is_cuda or q.dtype == torch.float32 or 0 in (q.numel(), k.numel())
        return real(keys, options, sinks, tensors, *rest)

    monkeypatch.setattr(by_formula, "gradients", checked)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(("dim", "kv_heads"), [(64, 8), (128, 2), (512, 8)])
@pytest.mark.parametrize("kind", ["full", "causal", "padded"])
@pytest.mark.halved
def test_error_is_at_most_twice_sdpas(dtype, dim, kv_heads, kind):
    qkv = random_qkv("cuda", 2, 8, kv_heads, queries=700, dim=dim, dtype=dtype)
    mask = torch.rand(2, 1, 1, 700, device="cuda") > 0.3 if kind == "padded" else None
    seeds, options = [seed_for(*qkv[::2])], {"causal": kind == "causal", "mask": mask}

    def sdpa(*x):
        return F.scaled_dot_product_attention(
            *x, mask, 0, kind == "causal", enable_gqa=kv_heads < 8
        )

    ours = gradients(lambda *x: vk.attention(*x, **options), qkv, seeds)
    expected = in_float64(lambda *x: exact(*x, **options), qkv, seeds)
    for own, theirs, truth in zip(ours, gradients(sdpa, qkv, seeds), expected, strict=True):
        assert error(own, truth) <= 2 * error(theirs, truth)


OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "top left": {"causal": "top_left"},
    "window": {"causal": True, "window": (40, None)},
    "window on the left": {"window": (40, None)},
    "window far to the right": {"window": (9, 150)},
    "window from the top left": {"causal": "top_left", "window": (40, 0)},
    "softcap": {"softcap": 2.0},
    "negative scale": {"scale": -0.1},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.halved
def test_options(device, name):
    for queries, keys in [(200, 200), (130, 333), (333, 130), (1, 300)]:
        if queries > 1 or OPTIONS[name].get("causal") != "top_left":  # There dq is zero.
            check(*random_qkv(device, 2, 4, 2, queries, keys), **OPTIONS[name])


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.halved
def test_masks_with_an_empty_row(device, kind, causal):
    mask = torch.rand(2, 1, 130, 333, device=device) > 0.3
    mask[:, :, 5] = False
    if kind != torch.bool:
        mask = torch.randn(mask.shape, device=device).masked_fill(~mask, -math.inf).to(kind)
    check(*random_qkv(device, 2, 4, 2, 130, 333), mask=mask, causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), [(36, 20), (192, 128), (256, 256)])
@pytest.mark.halved
def test_widths_with_sinks(device, dim, value_dim):
    check(
        *random_qkv(device, dim=dim, value_dim=value_dim), sinks=4 + torch.randn(4, device=device)
    )


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_any_layout(device, layout):
    if layout == "expanded tokens":  # With equal keys, dq is zero.
        check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in random_qkv(device)))
    else:
        check(*layouts.LAYOUTS[layout](*random_qkv(device)), causal=True)


@pytest.mark.parametrize("shape", [(4, 1, 200), (2, 1, 130, 200), (130, 1)], ids=str)
@pytest.mark.halved
def test_a_mask_sinks_and_the_lse_have_gradients(device, monkeypatch, shape):
    monkeypatch.setattr(by_formula, "_SCORES_AT_ONCE", 2**16)
    qkv = random_qkv(device, 2, 4, 2, 130, 200)
    learned = {
        "mask": torch.randn(shape, device=device),
        "sinks": 4 + torch.randn(4, device=device),
    }
    check(*qkv, learned=list(learned), through_lse=True, causal=True, **learned)


@pytest.mark.parametrize(
    "lengths", ["mixed", "queries and keys differ", "many", "decode", "no keys"]
)
def test_packed_sequences(device, lengths):
    queries, keys = packing.LENGTHS[lengths]
    qkv = packing.packed_qkv(device, sum(queries) + 3, sum(keys) + 9)
    check(*qkv, lengths=(queries, keys), causal=True)


def test_nan_in_one_packed_sequence_reaches_no_other(device):
    qkv, starts = packing.packed_qkv(device, 300, 300), offsets([70, 90, 140], device)
    seed = seed_for(*qkv[::2])
    for x in (*qkv, seed):
        x[70:160] = math.nan
    for found in gradients(
        lambda *x: vk.attention_varlen(*x, starts, starts, 140, 140, causal=True), qkv, [seed]
    ):
        assert found[:70].isfinite().all() and found[160:].isfinite().all()


def test_keys_in_two_parts(device):
    tensors = two_part_keys.deepseek(device)
    seeds = [seed_for(tensors[0], tensors[3])]

    def truth(*x):
        return exact(*two_part_keys.batched(*two_part_keys.whole(*x)), causal=True)[0][0].transpose(
            0, 1
        )

    expected = in_float64(truth, tensors, seeds)
    assert_close(gradients(vk.mla_attention, tensors, seeds), expected, tensors)


@pytest.mark.parametrize("case", range(16))
@pytest.mark.halved
def test_random_combinations(device, pretend, case):
    rng = random.Random(3000 + case)
    if device == "cuda":  # With few SMs, each takes many tiles, and a tile all its query heads.
        pretend(multiprocessors=rng.choice([2, 132]), **{"arch": "sm_89"} if case % 4 == 1 else {})
    batch, kv_heads = rng.randint(1, 3), rng.randint(1, 3)
    heads, dtype = kv_heads * rng.choice([1, 2, 5]), rng.choice([torch.bfloat16, torch.float16])
    queries, keys = (20 + draws.random_length(rng) for _ in "qk")
    qkv = random_qkv(
        device, batch, heads, kv_heads, queries, keys, *draws.random_widths(rng), dtype
    )
    options = draws.random_options(rng, heads, device)
    options["mask"] = draws.random_mask(rng, (batch, heads, queries, keys), dtype, device)
    options["deterministic"] = rng.random() < 0.3
    learned = [name for name in ("mask", "sinks") if options[name] is not None]
    if "mask" in learned and (options["mask"].dtype == torch.bool or options["deterministic"]):
        learned.remove("mask")
    qkv = [draws.scattered(tensor, rng) for tensor in qkv]
    check(*qkv, learned=learned, through_lse=True, at_own_output=device == "cuda", **options)


@pytest.mark.parametrize("bias", [torch.finfo(torch.bfloat16).min, -1e9])
def test_a_row_whose_scores_are_lost_beside_its_bias(device, bias):
    """The forward pass gave its keys equal weights, so those are what is differentiated."""
    q, k, v = random_qkv(device, 2, 4, 2, 130, 333)
    mask = torch.zeros(2, 1, 130, 333, device=device, dtype=q.dtype)
    mask[:, :, 5:40] = bias
    seeds, lost = [seed_for(q, v)], (mask[..., :1] != 0).double()
    found = gradients(lambda *x: vk.attention(*x, mask=mask, causal=True), [q, k, v], seeds)

    def truth(q, k, v):
        scores = (q @ k.repeat_interleave(2, 1).mT).detach() / 8
        return exact(q, k, v, mask=-scores * lost, causal=True)

    assert_close(found, in_float64(truth, [q, k, v], seeds), [q, k, v])


@pytest.mark.parametrize("fill", [-1e6, -3e7, -1e9])
@pytest.mark.parametrize(
    ("dim", "options"),
    [(128, {"causal": True}), (40, {"window": (70, 9), "softcap": 30.0}), (64, {"static": True})],
    ids=["causal", "window", "short"],
)
def test_the_weights_of_a_padded_row_add_up_to_1(device, fill, dim, options):
    """Its LSE has lost some bits of the sum to the fill, or all. dV adds up the rows' weights."""
    q, k, v = random_qkv(device, 2, 4, 2, 150, 203, dim)
    mask = torch.zeros(2, 1, 150, 203, device=device, dtype=q.dtype)
    mask[0, :, 75:], mask[1, :, 3::5] = fill, fill
    seed = torch.eye(150, dim, device=device).roll(90, 0).expand(2, 4, -1, -1)
    dv = gradients(lambda *x: vk.attention(*x, mask=mask, **options), [3 * q, k, v], [seed])[2]
    totals = dv.double().sum(2)  # Each column has one query, from each of two heads.
    torch.testing.assert_close(totals, torch.full_like(totals, 2), atol=0.012, rtol=0)


@pytest.mark.large
def test_long_tiles_in_several_legs(device, pretend):
    if device == "cuda":
        pretend(multiprocessors=2)
    check(*random_qkv(device, 1, 6, 2, 2300), causal=True)


@pytest.mark.hopper
@pytest.mark.parametrize("multiprocessors", [3, 132, 700])
@pytest.mark.parametrize(
    ("dims", "kv_heads", "causal"),
    [((128, 128), 12, False), ((64, 64), 12, True), ((72, 72), 4, True), ((192, 128), 12, True)],
    ids=str,
)
def test_the_pass_clears_and_rounds_its_own_sums(
    pretend, poisoned_outputs, multiprocessors, dims, kv_heads, causal
):
    """With 700, most thread blocks wait for an SM, and those that run must not wait for them."""
    needs_gpu_memory(4)
    pretend(multiprocessors=multiprocessors)
    qkv = random_qkv("cuda", 14, 12, kv_heads, 1100, 1100, *dims)
    seed = seed_for(*qkv[::2])
    found = gradients(lambda *x: vk.attention(*x, causal=causal), qkv, [seed])
    for i in range(14):
        *own, own_seed = (x[i : i + 1] for x in (*qkv, seed))
        expected = in_float64(lambda *x: exact(*x, causal=causal), own, [own_seed])
        assert_close([x[i : i + 1] for x in found], expected, own)


WIDE = {
    "plain": ((512, 512), {}),
    "window and cap": ((512, 512), {"causal": True, "window": (150, None), "softcap": 2.0}),
    "odd widths": ((328, 70), {"causal": "top_left"}),
    "wide values": ((64, 1032), {"causal": True}),
}


@pytest.mark.large
@pytest.mark.parametrize("name", WIDE)
def test_wide_heads(every_path, poisoned_outputs, name):
    dims, options = WIDE[name]
    for queries, keys in [(130, 900), (900, 190), (700, 700)]:
        check(*random_qkv(every_path, 2, 4, 2, queries, keys, *dims), **options)


@pytest.mark.large
def test_wide_heads_with_a_learned_mask_and_sinks(device, pretend):
    if device == "cuda":  # A tile then takes all its query heads, in several legs.
        pretend(multiprocessors=2)
    mask = torch.randn(2300, 2200, device=device).masked_fill(
        torch.arange(2200, device=device) // 128 % 3 == 1, -math.inf
    )
    learned = {"mask": mask, "sinks": 4 + torch.randn(3, device=device)}
    qkv = random_qkv(device, 1, 3, 1, 2300, 2200, 320)
    check(*qkv, learned=list(learned), through_lse=True, at_own_output=device == "cuda", **learned)


def test_wide_packed_sequences_keep_their_nan_to_themselves(device):
    lengths, starts = [70, 0, 190, 90, 300], offsets([70, 0, 190, 90, 300], device)
    qkv = [x[0].transpose(0, 1) for x in random_qkv(device, 1, 4, 2, 655, 655, 512)]
    clean = check(*qkv, lengths=(lengths, lengths), causal=True)
    seed = seed_for(*qkv[::2])
    for x in (*qkv, seed):
        x[260:350] = math.nan
    found = gradients(
        lambda *x: vk.attention_varlen(*x, starts, starts, 300, 300, causal=True), qkv, [seed]
    )
    assert all(x[:260].isfinite().all() and x[350:].isfinite().all() for x in found)
    assert not any(x[650:].any() for x in clean)


def test_rows_that_see_no_key_get_zeros(device):
    dq, *_ = check(*random_qkv(device, 2, 4, 2, 256, 64), causal=True)
    assert not dq[:, :, :192].any()


@pytest.mark.parametrize("length", [64, 192])
def test_scores_far_below_zero(device, length):
    q, k, v = random_qkv(device, 2, 4, 2, length)
    q[..., 0], k[..., 0] = 32, -32
    seeds = [seed_for(q, v)]
    found, expected = gradients(vk.attention, [q, k, v], seeds), in_float64(exact, [q, k, v], seeds)
    assert all(x.isfinite().all() for x in found)
    # The first columns are a rounding error times 32.
    assert_close(*([x[..., 1:] for x in each] for each in (found, expected, (q, k, v))))


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("how", ["keyword", "torch's flag"])
def test_deterministic_gradients_after_a_step_without(how):
    qkv = random_qkv("cuda", 2, 4, 2, 3000)
    seeds, options = [seed_for(*qkv[::2])], {"deterministic": True} if how == "keyword" else {}
    usual = gradients(vk.attention, qkv, seeds)
    try:
        torch.use_deterministic_algorithms(how != "keyword")
        first, *others = (
            gradients(lambda *x: vk.attention(*x, **options), qkv, seeds) for _ in range(5)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(all(map(same_bits, first, other)) for other in others)
    assert not same_bits(first[0], usual[0])
    assert_close(first, in_float64(exact, qkv, seeds), qkv)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_a_batch_or_heads_of_70000(batch, heads):
    needs_gpu_memory(4)
    check(*random_qkv("cuda", batch, heads, queries=3, keys=5))


@pytest.mark.gpu
def test_many_queries_on_few_keys():
    needs_gpu_memory(20)
    shapes = (1600, 4, 10_496, 16), (1600, 4, 128, 16), (1600, 4, 128, 16)
    qkv = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    seed = torch.randn_like(qkv[0])
    found = gradients(lambda *x: vk.attention(*x, causal="top_left"), qkv, [seed])
    *last, seed = (x[-2:] for x in (*qkv, seed))
    expected = in_float64(lambda *x: exact(*x, causal="top_left"), last, [seed])
    assert_close([x[-2:] for x in found], expected, last)


@pytest.mark.gpu
def test_beside_torchs_own_in_one_process():
    qkv = random_qkv("cuda", queries=512)
    seeds = [torch.randn(2, 512, 256, device="cuda").bfloat16()]

    def joined(attend):
        return lambda *x: attend(*x).transpose(1, 2).reshape(2, 512, 256)

    expected = in_float64(joined(lambda *x: exact(*x)[0]), qkv, seeds)
    for attend in (vk.attention, F.scaled_dot_product_attention, vk.attention):
        assert_close(gradients(joined(attend), qkv, seeds), expected, qkv)


@pytest.mark.gpu
def test_a_graph_of_packed_sequences_follows_their_lengths(monkeypatch):
    qkv, starts = packing.packed_qkv("cuda", 600, 600), offsets([200] * 3, "cuda")
    seeds, graph = [seed_for(*qkv[::2])], torch.cuda.CUDAGraph()

    def step():
        attend = vk.attention_varlen
        return gradients(lambda *x: attend(*x, starts, starts, 600, 600, causal=True), qkv, seeds)

    step()
    monkeypatch.setattr(planning, "_plan", None)
    with torch.cuda.graph(graph):
        found = step()
    starts.copy_(offsets([1, 450, 100], "cuda"))
    graph.replay()
    assert_close(found, [x.double() for x in step()], qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16_384, 163_840])
def test_extra_memory_is_within_fp32_gradients(tokens):
    qkv = [x.requires_grad_() for x in random_qkv("cuda", 1, 8, 2, tokens, dim=128)]
    out = vk.attention(*qkv, causal=True)
    seed = torch.randn_like(out)
    extra = layouts.extra_bytes(lambda: torch.autograd.grad(out, qkv, seed, retain_graph=True)[0])
    assert extra - 2 * qkv[1].nbytes <= 2 * sum(x.nbytes for x in qkv)


def test_the_formula_is_linear_under_a_window(monkeypatch):
    widths, product = [], by_formula._product
    monkeypatch.setattr(by_formula, "_ROWS_IN_A_WINDOW", 64)
    monkeypatch.setattr(
        by_formula, "_product", lambda a, b: (widths.append(max(b.shape[2:])), product(a, b))[1]
    )
    check(*random_qkv("cpu", 1, 2, queries=900, dtype=torch.float32), window=(30, 5), softcap=3.0)
    assert max(widths) == 64 + 35


@pytest.mark.gpu
def test_fp32_gradients_do_not_become_tf32():
    try:
        torch.set_float32_matmul_precision("high")
        check(*random_qkv("cuda", dtype=torch.float32))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_auto_is_exact_for_a_gradient_and_int8_raises(device):
    q, k, v = random_qkv(device)
    v.requires_grad_()
    assert vk.attention(q, k, v, precision="auto").requires_grad
    with torch.no_grad():
        vk.attention(q, k, v, precision="int8")
    with pytest.raises(vk.UnsupportedInput, match="'int8', which has no gradient"):
        vk.attention(q, k, v, precision="int8")


def test_other_gradients_are_never_silently_zero(device):
    q, k, v = random_qkv(device)
    with forward_ad.dual_level(), pytest.raises(vk.UnsupportedInput, match="v has a tangent"):
        vk.attention(q, k, forward_ad.make_dual(v, k))
    q.requires_grad_()
    for attend in (
        vk.attention,
        lambda *x: adapter.record(Call(Tensors(*x), Request(), BATCHED))[0],
    ):
        (first,) = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match=r"second derivative|no autograd formula"):
            (first + q).sum().backward()
