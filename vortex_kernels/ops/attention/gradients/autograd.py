"""Autograd where nothing traces. Through the operators, a step would cost the host much more."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from vortex_kernels.ops.attention.gradients import backward
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.tensors import Longest, Result, Tensors


def forward_options(options: Options) -> Options:
    """Those of a forward pass that a backward pass can follow."""
    return replace(options, precision=backward.precision_for(options.precision), return_lse=True)


def attend(
    run: Callable[[Tensors], Result], options: Options, longest: Longest | None, tensors: Tensors
) -> Result:
    return _Attention.apply((run, options, longest), *tensors.flat())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> Any:
        run, ctx.options, ctx.longest = call
        if ctx.options.deterministic is None and torch.are_deterministic_algorithms_enabled():
            ctx.options = replace(ctx.options, deterministic=True)
        out, lse = run(Tensors.of_flat(tensors))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        # With create_graph, the result must refuse to be differentiated.
        differentiate = _Gradients.apply if torch.is_grad_enabled() else _gradients
        return None, *differentiate(ctx, *gradients, *ctx.saved_tensors)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return _gradients(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("vortex_kernels' attention has no second derivative")


def _gradients(
    ctx: Any, grad_out: Any, grad_lse: Any, out: torch.Tensor, lse: torch.Tensor, *tensors: Any
) -> tuple[torch.Tensor | None, ...]:
    results, wanted = Results.of(out, lse, grad_out, grad_lse), ctx.needs_input_grad[1:]
    return tuple(
        backward.gradients(Tensors.of_flat(tensors), ctx.longest, ctx.options, results, wanted)
    )
