"""Dropout: its rate and independence, its gradients, and how it follows torch's generator."""

import contextlib
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import vortex_kernels as vk
from tests.ops.attention import packing
from tests.ops.attention.derivatives import assert_close, gradients, in_float64, seed_for
from tests.ops.attention.oracle import error, exact_weights, for_each_head, offsets, random_qkv
from tests.support import DEVICES, same_bits
from vortex_kernels.ops.attention.reference import dropout


def seeded(function, *arguments, **options):
    torch.manual_seed(7)
    return function(*arguments, **options)


def really_kept(attend, q, k, v):
    """Which weights were not zero, read through columns of the identity in place of V."""
    keys, width = v.shape[2:]
    identity = torch.eye(keys, keys + -keys % width, device=v.device, dtype=v.dtype)
    parts = (x.expand_as(v).contiguous() for x in identity.split(width, 1))
    return torch.cat([seeded(attend, 0 * q, k, x) for x in parts], -1)[..., :keys] != 0


def correlation(a, b):
    """In standard deviations of that between independent masks."""
    pair = torch.stack([a.flatten(), b.flatten()]).float()
    return abs(torch.corrcoef(pair)[0, 1].item()) * math.sqrt(a.numel())


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_rate_and_independence(device, rate):
    q, k, v = random_qkv(device, 2, 4, 2, 256, 256)
    kept = really_kept(lambda *x: vk.attention(*x, dropout_p=rate), q, k, v)
    for axes in [(0, 1, 2, 3), (3,), (2,)]:
        share = kept.float().mean(axes)
        deviation = math.sqrt(rate * (1 - rate) * share.numel() / kept.numel())
        assert (share - (1 - rate)).abs().max() < 5.5 * deviation
    for axis, shift in [(0, 1), (1, 1), (1, 2), *((a, n) for a in (2, 3) for n in (1, 8, 16, 64))]:
        length = kept.shape[axis] - shift
        assert correlation(kept.narrow(axis, 0, length), kept.narrow(axis, shift, length)) < 4.5

    def second_call(*qkv):
        vk.attention(*qkv, dropout_p=rate)
        return vk.attention(*qkv, dropout_p=rate)

    assert correlation(kept, really_kept(second_call, q, k, v)) < 4.5


CALLS = {
    "plain": ({}, {}),
    "few queries": ({"queries": 5, "keys": 900}, {}),
    "wide": ({"dim": 192, "value_dim": 128}, {"causal": True}),
    "wider": ({"dim": 320}, {"causal": True}),
    "deterministic": ({}, {"deterministic": True, "window": (70, 9), "softcap": 2.0}),
    "fp32": ({"dtype": torch.float32}, {"causal": True}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.halved
def test_the_output_and_gradients_are_those_of_the_mask_that_was_used(device, call):
    sizes, options = CALLS[call]
    qkv = random_qkv(device, **{"kv_heads": 2, "queries": 150, "keys": 200} | sizes)

    def ours(*x):
        return seeded(vk.attention, *x, dropout_p=0.3, **options)

    def truth(q, k, v):
        given = {name: value for name, value in options.items() if name != "deterministic"}
        return (exact_weights(q, k, **given)[0] * kept / 0.7) @ for_each_head(v, q)

    kept, seeds = really_kept(ours, *qkv), [seed_for(*qkv[::2])]
    assert error(ours(*qkv), truth(*qkv)) < (2e-5 if call == "fp32" else 0.005)
    assert_close(gradients(ours, qkv, seeds), in_float64(truth, qkv, seeds), qkv)


@pytest.mark.usefixtures("each_kernel")
def test_packed_sequences_with_a_learned_mask_draw_as_the_reference_does(monkeypatch):
    monkeypatch.setattr(
        dropout, "new_seed", lambda device: torch.tensor([2**61 + 5], device=device)
    )
    tensors = [*packing.packed_qkv("cuda", 300, 300), torch.randn(4, 140, 140, device="cuda")]

    def attend(q, k, v, mask):
        starts = offsets([70, 90, 140], q.device)
        return vk.attention_varlen(q, k, v, starts, starts, 140, 140, mask=mask, dropout_p=0.2)

    seeds = [seed_for(tensors[0], tensors[2])]
    expected = in_float64(attend, [x.cpu() for x in tensors], seeds)
    assert_close(gradients(attend, tensors, seeds), [x.cuda() for x in expected], tensors)


def test_a_rate_of_one_drops_all(device):
    qkv = random_qkv(device, kv_heads=2)
    assert not vk.attention(*qkv, dropout_p=1).any()
    found = gradients(lambda *x: vk.attention(*x, dropout_p=1), qkv, [seed_for(*qkv[::2])])
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, "0.1", None])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(vk.UnsupportedInput, match=r"^dropout_p is .*from 0 to 1"):
        vk.attention(*random_qkv("cpu"), dropout_p=rate)


def test_8_bits_refuse_it_and_auto_is_exact():
    qkv = random_qkv("cpu")
    with pytest.raises(vk.UnsupportedInput, match="accepted in 8 bits: 0"):
        vk.attention(*qkv, dropout_p=0.1, precision="int8")
    exact, auto = (
        seeded(vk.attention, *qkv, dropout_p=0.1, precision=x) for x in ("exact", "auto")
    )
    assert same_bits(exact, auto)


def attend(*qkv):
    return vk.attention(*qkv, dropout_p=0.3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", ["checkpoint", "reentrant checkpoint", "compile"])
def test_the_backward_pass_has_the_forward_passs_mask(device, how):
    def wrapped(*x):
        return checkpoint(attend, *x, use_reentrant=how != "checkpoint")

    if how == "compile":
        backend = "inductor" if device == "cuda" else "aot_eager"
        wrapped = torch.compile(attend, fullgraph=True, backend=backend)
    q, k, v = (x.requires_grad_() for x in random_qkv(device, kv_heads=2))
    out = seeded(wrapped, q, k, v)
    out.backward(out)
    # The output is linear in V, so these agree only if both passes had one mask.
    assert (v.grad.float() * v).sum().item() == pytest.approx(
        out.float().square().sum().item(), rel=0.01
    )
    assert not same_bits(wrapped(q, k, v), out)
    assert same_bits(seeded(wrapped, q, k, v), out)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_as_an_eager_call_does():
    qkv, graph = random_qkv("cuda", kv_heads=2), torch.cuda.CUDAGraph()
    expected = [seeded(attend, *qkv), attend(*qkv)]
    with torch.cuda.graph(graph):
        out = attend(*qkv)
    torch.manual_seed(7)
    for each in expected:
        graph.replay()
        assert same_bits(out, each)
    assert not same_bits(*expected)


@pytest.mark.parametrize("budget", [0.0, 0.6, "in a region"])
def test_a_memory_budget_does_not_draw_the_seed_again(budget):
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if budget == "in a region" and region is None:
        pytest.skip("this torch has only the global budget")

    def block(x, weight):
        with region(0.2) if budget == "in a region" else contextlib.nullcontext():
            q = x.sin()
            return vk.attention(q, q.cos(), x @ weight, dropout_p=0.3).tanh().square().sum()

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager_decomp_partition")
    x, weight = torch.randn(2, 2, 128, 16).double(), torch.randn(16, 16).double().requires_grad_()

    def loss(weight):
        torch.manual_seed(1)
        return compiled(x, weight)

    with torch._functorch.config.patch(
        activation_memory_budget=1 if budget == "in a region" else budget
    ):
        assert torch.autograd.gradcheck(loss, [weight], fast_mode=True, check_undefined_grad=False)
