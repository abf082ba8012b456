"""No way of checkpointing changes a gradient: the layer runs again on the same kernels."""

import contextlib
import functools
import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import vortex_kernels as vk
from tests.ops.attention.oracle import error
from vortex_kernels.ops import shipped


class OwnCheckpoint(torch.autograd.Function):
    """As training frameworks write it."""

    @staticmethod
    def forward(ctx, layer, *inputs):
        ctx.layer, ctx.devices = layer, [0] * inputs[0].is_cuda
        ctx.states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, ctx.devices)
        ctx.save_for_backward(*inputs)
        return layer(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.random.fork_rng(ctx.devices), torch.enable_grad():
            torch.set_rng_state(ctx.states[0])
            for state in ctx.states[1:]:
                torch.cuda.set_rng_state(state)
            return None, *torch.autograd.grad(ctx.layer(*inputs), inputs, gradient)


WAYS = {
    "none": lambda layer, *inputs: layer(*inputs),
    "reentrant": lambda *given: checkpoint(*given, use_reentrant=True),
    "not reentrant": lambda *given: checkpoint(*given, use_reentrant=False),
    "own": OwnCheckpoint.apply,
}
PLACES = "inside", "after", "in another block", "in a block, where the forward pass had none"


def cases():
    """All the eager ones, and a seeded choice of the compiled ones, which take seconds each."""
    every = list(itertools.product(WAYS, [0.0, 0.3], [True, False], PLACES))
    yield from (("eager", *case) for case in every)
    waiting = [case for case in every if case[1:3] == (0.3, True)]
    for compiled in ("layer", "all"):
        chosen = waiting + random.Random(compiled).sample(every, 4)
        for case in dict.fromkeys(chosen):
            if compiled == "layer" or case[0] != "own":  # dynamo cannot follow that one.
                yield compiled, *case


@pytest.mark.parametrize(("compiled", "way", "dropout_p", "wait", "place"), list(cases()))
def test_a_gradient_belongs_to_the_output_that_was_computed(
    device, ours, monkeypatch, compiled, way, dropout_p, wait, place
):
    """The output is linear in v, so <dv, v> = <seed, output> holds for the true mask alone."""
    has_block = place != PLACES[3]
    if not has_block and compiled == "layer" and device == "cpu":
        pytest.skip("on the CPU, only the tests send such a call to our code")
    built = False  # The builds end between the two passes.
    monkeypatch.setattr(shipped, "are_built", lambda *_: built)

    def layer(q, k, v):
        return 2 * F.scaled_dot_product_attention(q, k, v, None, dropout_p, is_causal=True)

    torch.compiler.reset()
    inner = torch.compile(layer, backend="aot_eager") if compiled == "layer" else layer

    def model(*qkv):
        return WAYS[way](inner, *qkv)

    run = torch.compile(model, backend="aot_eager") if compiled == "all" else model
    qkv = [torch.randn(2, 4, 96, 64, device=device).bfloat16().requires_grad_() for _ in "qkv"]
    with contextlib.ExitStack() as blocks:
        report = blocks.enter_context(vk.override_sdpa(wait=wait)) if has_block else None
        out, built = run(*qkv), True
        if place != "inside":
            blocks.close()
        if place in PLACES[2:]:
            blocks.enter_context(vk.override_sdpa(wait=not wait or not has_block))
        out.backward(out.detach())
    through_v = (qkv[2].grad.double() * qkv[2]).sum((2, 3))
    assert error(through_v, out.double().square().sum((2, 3))) < 0.01
    assert not (has_block and wait) or list(report.kernels) == [ours]


aten = torch.ops.aten
POLICIES = {
    "flash": ([aten.mm.default, aten._scaled_dot_product_flash_attention.default], 1),
    "cudnn": (lambda _, op, *args, **options: "cudnn_attention" in str(op), 1),
    "ours": ([torch.ops.vortex_kernels.attention.default], 1),
    "products": ([aten.mm.default], 2),
}


def selectively(layer, policy, compiled):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def model(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_that_saves_torchs_attention_saves_ours(device, ours, name, compiled):
    def layer(q, k, v):
        return F.scaled_dot_product_attention(2 * q, k, v, is_causal=True).sin()

    policy, runs = POLICIES[name]
    qkv = [torch.randn(2, 4, 96, 64, device=device).bfloat16().requires_grad_() for _ in "qkv"]
    with vk.override_sdpa() as report:
        found = torch.autograd.grad(selectively(layer, policy, compiled)(*qkv).sum(), qkv)
    assert report.kernels == {ours: runs}
    wide = [x.double() for x in qkv]
    expected = torch.autograd.grad(layer(*wide).sum(), wide)
    assert all(error(*pair) < 0.02 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("attend", [vk.attention, vk.sdpa])
def test_a_saved_output_keeps_its_dropout_mask(device, attend, compiled):
    def layer(q, k, v):
        return 2 * attend(q, k, v, dropout_p=0.3)

    qkv = [torch.randn(2, 4, 96, 64, device=device).bfloat16().requires_grad_() for _ in "qkv"]
    out = selectively(layer, POLICIES["flash"][0], compiled)(*qkv)
    out.backward(out.detach())
    through_v = (qkv[2].grad.double() * qkv[2]).sum((2, 3))
    assert error(through_v, out.double().square().sum((2, 3))) < 0.01


def test_a_checkpoint_keeps_no_tensor_alive(device):
    gc.collect()
    gc.disable()
    try:
        x = torch.randn(2, 4, 96, 64, device=device).bfloat16().requires_grad_()
        with vk.override_sdpa():
            out = WAYS["reentrant"](F.scaled_dot_product_attention, x, x, x)
        watched = weakref.ref(x)
        del x, out
        assert watched() is None
    finally:
        gc.enable()
