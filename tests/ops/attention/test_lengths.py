"""One plan serves a class of lengths, and gives what a new plan would."""

import random

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import layouts
from tests.ops.attention.oracle import assert_matches, check_packed, error, exact, random_qkv
from tests.ops.attention.packing import packed_qkv
from tests.support import same_bits
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.planning import forward
from vortex_kernels.ops.attention.planning.plans import PLANS

pytestmark = pytest.mark.usefixtures("tuning_folder")


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """Each call that was a miss. On the CPU too, calls then have keys."""
    launcher.load(target.current_arch())
    PLANS.forget()
    calls, real = [], forward._plan
    monkeypatch.setattr(forward, "_plan", lambda call: (calls.append(call), real(call))[1])
    return calls


def step(device, queries, keys, masked=False, **kind):
    q, k, v = random_qkv(device, 2, 8, 2, queries, keys, **kind)
    return Tensors(
        q, k, v, torch.rand(2, 1, queries, keys, device=device) > 0.3 if masked else None
    )


@pytest.mark.parametrize(("queries", "other_queries"), [(1, 1), (130, 150)])
def test_a_key_spans_lengths_and_nothing_else(queries, other_queries):
    def key(tensors):
        return PLANS.look_up({}, Call(tensors, Request(), BATCHED))[0]

    first, (q, k, v, mask, *_) = (
        step("cpu", queries, 281, True),
        step("cpu", other_queries, 303, True),
    )
    assert key(first) is not None and key(Tensors(q, k, v, mask)) == key(first)
    for other in (
        step("cpu", queries, 601, True),
        step("cpu", queries + 100, 303, True),
        Tensors(q, k[:, :, 1:], v[:, :, 1:], mask[..., :302]),  # Its keys can be read in pairs.
        Tensors(q, k, v),
        Tensors(q, k, v[:, :, 2:], mask),
        Tensors(q, k, v, mask[..., 2:]),
        Tensors(q, k, v, mask[:1].expand_as(mask)),
        Tensors(q, k, v, mask.float()),
        Tensors(q, k.half(), v, mask),
        Tensors(q.clone().requires_grad_(), k, v, mask),
        Tensors(q, k._neg_view(), v, mask),
        Tensors(q.transpose(0, 1).contiguous().transpose(0, 1), k, v, mask),
        Tensors(q, layouts.shifted(k), v, mask),
        Tensors(q, k, layouts.transposed(v), mask),
        Tensors(q, k, torch.randn(2, 2, 303, 65).bfloat16()[..., :64], mask),
        Tensors(q, k, None, mask),
    ):
        assert key(other) != key(first)


@pytest.mark.parametrize("masked", [False, True])
def test_growing_keys(device, poisoned_outputs, planned, masked):
    steps = [step(device, 1, keys, masked) for keys in (*range(120, 135), *range(751, 790, 4))]
    outs = [vk.attention(*each[:3], mask=each.mask) for each in steps]
    # Under, at and over 128 keys, and under and over 768. Masks of odd and even length differ.
    assert len(planned) == (7 if masked else 5)
    for each, out in zip(steps, outs, strict=True):
        assert_matches(out, None, *each[:3], mask=each.mask)
        PLANS.forget()
        assert same_bits(vk.attention(*each[:3], mask=each.mask), out)


KINDS = {
    "plain": ({}, {"causal": True}),
    "masked": ({"masked": True}, {}),
    "copied": ({"dim": 60}, {"causal": True}),
    "int8": ({"masked": True}, {"precision": "int8"}),
    "fp32": ({"dtype": torch.float32}, {}),
    "wide": ({"dim": 320}, {}),  # Its outputs are parked from 513 keys on.
}


@pytest.mark.parametrize("queries", [range(9, 16), range(129, 192)], ids=["few", "many"])
@pytest.mark.parametrize("kind", KINDS)
def test_new_lengths_are_hits_and_right(device, poisoned_outputs, planned, kind, queries):
    rng, (shape, options) = random.Random(0), KINDS[kind]
    for _ in range(8):
        q, k, v, mask, *_ = step(device, rng.choice(queries), rng.randrange(514, 576, 2), **shape)
        out, lse = vk.attention(q, k, v, mask=mask, return_lse=True, **options)
        if kind == "int8":
            assert error(out, exact(q, k, v, mask=mask)[0]) < 0.05
        else:
            assert_matches(out, lse, q, k, v, mask=mask, **options)
    assert len(planned) == 1 + (kind == "copied")  # Its heads are aligned at some lengths only.


def test_packed_sequences_of_new_lengths_and_number(device, poisoned_outputs, planned):
    for lengths in ([70, 3, 90, 1], [99, 0, 5, 30, 7], [1, 1, 120, 9, 9, 60]):
        check_packed(*packed_qkv(device, sum(lengths), sum(lengths)), lengths, lengths, causal=True)
    assert len(planned) == 1


def test_a_gradient_follows_the_true_lengths(device, planned):
    for length in (130, 150):
        qkv = [x.requires_grad_() for x in random_qkv(device, queries=length)]
        found = torch.autograd.grad(vk.attention(*qkv, causal=True).square().sum(), qkv)
        expected = torch.autograd.grad(exact(*qkv, causal=True)[0].square().sum(), qkv)
        assert all(error(a, b.double()) < 0.01 for a, b in zip(found, expected, strict=True))
    assert {call.tensors.q.shape[2] for call in planned} == {130}


@pytest.mark.gpu
def test_growing_keys_through_sdpa(planned):
    for keys in range(300, 340, 2):
        q, k, v, mask = step("cuda", 1, keys, masked=True)[:4]
        assert_matches(vk.sdpa(q, k, v, mask, enable_gqa=True), None, q, k, v, mask=mask)
    assert len(planned) == 1
    with pytest.raises(RuntimeError):
        vk.sdpa(q, k, v, mask[..., 2:], enable_gqa=True)
