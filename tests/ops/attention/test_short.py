"""Hopper's kernels for short sequences, and when a call takes them."""

import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import derivatives
from tests.ops.attention.oracle import assert_matches, check, error, exact, random_qkv
from tests.support import same_bits
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.kernels.hopper import Short, ShortBackward
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import baking

pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.usefixtures("poisoned_outputs")]
BOTH = {Short.source, ShortBackward.source}


@pytest.fixture(autouse=True)
def sources(monkeypatch, pretend):
    """Of all that is launched. With so few SMs, each thread block goes round its buffers."""
    pretend(multiprocessors=2)
    taken, real = set(), shipped.bind
    monkeypatch.setattr(
        shipped, "bind", lambda *x: (taken.update(step.source for step in x[0]), real(*x))[1]
    )
    return taken


def qkv_of(queries, keys=None, dim=64, value_dim=None, kv_heads=6, batch=11, **others):
    qkv = random_qkv("cuda", batch, 6, kv_heads, queries, keys, dim, value_dim, **others)
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]


def check_both(qkv, learned=(), **options):
    check(*qkv, static=True, **options)
    return derivatives.check(*qkv, learned=learned, static=True, **options)


@pytest.mark.parametrize(
    "sizes",
    [(1, 17), (17, 17, 32), (50, 50, 128), (65, 65, 40, 72), (197, 197), (130, 511, 32)],
    ids=str,
)
def test_both_passes(sources, sizes):
    qkv = qkv_of(*sizes)
    check_both(qkv, causal=sizes[0] == 65)
    assert sources == BOTH


@pytest.mark.parametrize(
    "sizes", [(1, 1), (257, 257), (300, 300), (511, 511, 32), (1000, 77)], ids=str
)
def test_other_lengths_forward(sources, sizes):
    check(*qkv_of(*sizes, kv_heads=2, dtype=torch.float16), static=True)
    assert sources == {Short.source}


@pytest.mark.parametrize("length", [49, 144])
def test_a_learned_bias_for_the_whole_batch(sources, length):
    bias = torch.randn(1, 6, length, length, device="cuda").bfloat16()
    bias[:, 1, 3], bias[:, 2, :, 5:9] = -math.inf, -math.inf
    check_both(qkv_of(length, dim=32), ["mask"], mask=bias)
    assert sources == BOTH


def test_all_options_together(sources):
    qkv = qkv_of(70, 100, kv_heads=3)
    mask, sinks = torch.randn(11, 1, 70, 100, device="cuda"), torch.randn(6, device="cuda")
    options = {"causal": True, "window": (50, None), "softcap": 5.0, "scale": -0.1}
    check(*qkv, static=True, mask=mask, sinks=sinks, **options)
    derivatives.check(
        *qkv,
        learned=["mask", "sinks"],
        through_lse=True,
        static=True,
        mask=mask,
        sinks=sinks,
        **options,
    )
    assert sources == BOTH


def test_a_row_that_a_large_bias_covers():
    bias = torch.zeros(1, 6, 49, 49, device="cuda").bfloat16()
    bias[:, :, ::7] = torch.finfo(torch.bfloat16).min
    q, k, v = qkv_of(49, dim=32)
    out = vk.attention(q, k, v.requires_grad_(), mask=bias.requires_grad_(), static=True)
    out.backward(torch.ones_like(out))
    assert abs(v.grad.float().mean() - 1) < 0.01  # Each row's weights add up to 1.


def test_dropout_under_padding(sources):
    """With V as the identity, the output shows the weights that were kept."""
    qkv, padding = qkv_of(50, 64), torch.rand(11, 1, 1, 64, device="cuda") > 0.2

    def ours(q, k, v):
        torch.manual_seed(0)
        return vk.attention(q, k, v, mask=padding, dropout_p=0.25, static=True)

    identity = torch.eye(64).to(qkv[2]).expand_as(qkv[2])
    kept, seeds = ours(*qkv[:2], identity) != 0, [torch.randn_like(qkv[0])]
    assert abs(kept[padding.expand_as(kept)].float().mean() - 0.75) < 0.01

    def truth(q, k, v):
        return (exact(q, k, identity, mask=padding)[0] * kept / 0.75) @ v.double()

    assert error(ours(*qkv), truth(*qkv)) < 0.004
    expected = derivatives.in_float64(truth, qkv, seeds)
    derivatives.assert_close(derivatives.gradients(ours, qkv, seeds), expected, qkv)
    assert sources == BOTH


@pytest.mark.parametrize("sizes", [(17, 17, 32), (197, 197)], ids=str)
def test_nan_stays_in_its_sequence_and_the_rest_repeats_bit_for_bit(sizes):
    qkv = qkv_of(*sizes)
    seed = torch.randn_like(qkv[0])

    def results():
        out = vk.attention(*qkv, static=True)
        return out, *derivatives.gradients(lambda *x: vk.attention(*x, static=True), qkv, [seed])

    expected = results()
    for x in (*qkv, seed):
        x[1::2] = math.nan
    for found, clean in zip(results(), expected, strict=True):
        assert same_bits(found[::2], clean[::2]) and found[1::2].isnan().all()


@pytest.fixture
def drop_in(monkeypatch):
    """No lengths are baked in yet."""
    monkeypatch.setattr(PLANS, "baked", set())
    monkeypatch.setattr(baking, "MOST_LENGTHS", 1)


@pytest.mark.usefixtures("drop_in")
@pytest.mark.parametrize("attend", [vk.sdpa, vk.ModelNew()], ids=["sdpa", "ModelNew"])
def test_drop_ins_bake_in_the_first_lengths_of_a_large_batch(launched, attend):
    for batch, length in [(2, 197), (64, 197), (64, 198), (64, 199), (65, 197), (64, 197)]:
        qkv = qkv_of(length, batch=batch)
        assert_matches(attend(*qkv), None, *qkv)
    assert [source == Short.source for source, _ in launched] == [False, True, False, True]


@pytest.mark.usefixtures("drop_in")
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_learns_a_small_bias_only_where_it_bakes(sources, compiled):
    torch.compiler.reset()
    attend = torch.compile(vk.sdpa, fullgraph=True, backend="aot_eager") if compiled else vk.sdpa
    for length, kernel in [(49, "exact"), (50, "torch")]:
        bias = torch.randn(1, 6, length, length, device="cuda").bfloat16()
        tensors = [*qkv_of(length, dim=32, batch=256), bias]
        seeds = [torch.randn_like(tensors[0])]
        with vk.override_sdpa() as report:
            found = derivatives.gradients(attend, tensors, seeds)
        assert report.kernels == {kernel: 1}
        if kernel == "exact":
            expected = derivatives.in_float64(lambda *x: exact(*x[:3], mask=x[3]), tensors, seeds)
            derivatives.assert_close(found, expected, tensors)
    assert sources == BOTH
