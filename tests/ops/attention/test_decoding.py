"""A plan that serves a growing number of keys gives what a new plan would."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention import test_layouts
from tests.ops.attention.oracle import assert_matches, random_qkv
from tests.support import same_bits
from vortex_kernels.ops.attention import decoding, dispatch, versus_torch
from vortex_kernels.ops.attention.inputs import Inputs

pytestmark = pytest.mark.usefixtures("tuning_folder")


def step(device, keys, masked=False):
    q, k, v = random_qkv(device, 2, 8, 2, 1, keys)
    return Inputs(q, k, v, torch.rand(2, 1, 1, keys, device=device) > 0.3 if masked else None)


def test_a_family_spans_lengths_and_nothing_else():
    family, (q, k, v, mask) = decoding.family(step("cpu", 300, True)), step("cpu", 333, True)[:4]
    assert family is not None and decoding.family(Inputs(q, k, v, mask)) == family
    for other in (
        step("cpu", 600, True),
        Inputs(q, k, v),
        Inputs(q, k, v[:, :, 1:], mask),
        Inputs(q, k, v, mask[..., 1:]),
        Inputs(q, k, v, mask[:1].expand_as(mask)),
        Inputs(q, k, v, mask.float()),
        Inputs(q, k.half(), v, mask),
        Inputs(q, test_layouts.shifted(k), v, mask),
        Inputs(q, k, test_layouts.transposed(v), mask),
        Inputs(q, k, torch.randn(2, 2, 333, 65).bfloat16()[..., :64], mask),
        Inputs(q, k, None, mask),
    ):
        assert decoding.family(other) != family


@pytest.mark.parametrize("masked", [False, True])
def test_growing_keys(each_kernel, poisoned_outputs, launched, masked):
    steps = [step("cuda", keys, masked) for keys in (*range(120, 135), *range(750, 790, 3))]
    outs = [vk.attention(*each[:3], mask=each.mask) for each in steps]
    assert len(launched) == 4  # Up to 128 keys, to 255, to 767, and the rest.
    for each, out in zip(steps, outs, strict=True):
        assert_matches(out, None, *each[:3], mask=each.mask)
        dispatch.forget_plans()
        assert same_bits(vk.attention(*each[:3], mask=each.mask), out)


@pytest.mark.gpu
def test_growing_keys_through_sdpa(monkeypatch, launched):
    monkeypatch.setattr(versus_torch, "recall", lambda *problem: False)
    for keys in range(300, 320):
        q, k, v, mask = step("cuda", keys, masked=True)[:4]
        assert_matches(vk.sdpa(q, k, v, mask, enable_gqa=True), None, q, k, v, mask=mask)
    assert len(launched) == 1
    with pytest.raises(RuntimeError):
        vk.sdpa(q, k, v, mask[..., 1:], enable_gqa=True)
