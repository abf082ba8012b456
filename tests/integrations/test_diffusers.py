"""Blocks of Wan and Flux, with random weights, under override_sdpa."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error

pytest.importorskip("diffusers")

WIDTH, HEADS, TOKENS, WORDS = 256, 2, 300, 40


def rotation(*shape):
    angles = (7 * torch.rand(*shape, WIDTH // HEADS // 2)).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def wan():
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    block = WanTransformerBlock(WIDTH, 512, HEADS, cross_attn_norm=True).bfloat16()
    inputs = [torch.randn(2, n, WIDTH).bfloat16() for n in (TOKENS, WORDS, 6)]
    angles = rotation(1, TOKENS, 1)
    return lambda: block(*inputs, angles), block.attn1, 2


def flux():
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    block = FluxTransformerBlock(WIDTH, HEADS, WIDTH // HEADS).bfloat16()
    inputs = [torch.randn(2, *n, WIDTH).bfloat16() for n in ([TOKENS], [WORDS], [])]
    angles = rotation(WORDS + TOKENS)
    return lambda: block(*inputs, angles)[1], block.attn, 1


@pytest.mark.parametrize("make", [wan, flux])
@pytest.mark.parametrize(("precision", "bound"), [("exact", 0.01), ("int8", 0.06)])
@torch.no_grad()
def test_a_block(device, make, precision, bound):
    with torch.device(device):
        run, attention, calls = make()
    # The residual would hide a wrong attention, so that layer's own output is compared too.
    seen = []
    attention.register_forward_hook(
        lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out)
    )
    expected = run()
    with vk.override_sdpa(precision) as report:
        out = run()
    assert report.kernels == {precision if device == "cuda" else "reference": calls}
    assert error(out, expected.double()) < bound
    assert error(seen[1], seen[0].double()) < bound
