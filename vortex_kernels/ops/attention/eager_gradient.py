"""Autograd where nothing traces. Through the operators, a step would cost the host much more."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.ops.attention import backward, dispatch
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths


def attend(inputs: Inputs, given: tuple[Any, ...], max_lengths: MaxLengths) -> dispatch.Result:
    """Takes what `dispatch.run` does."""
    causal, scale, window, softcap, precision, return_lse, *rest = given
    # A bad value goes on as it is, to be refused.
    with_lse = True if return_lse is False else return_lse
    given = causal, scale, window, softcap, backward.precision_for(precision), with_lse, *rest
    return _Attention.apply(given, max_lengths, *inputs)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], longest: MaxLengths, *tensors: Any) -> Any:
        out, lse = dispatch.run(Inputs(*tensors), given, longest)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        ctx.call = given, longest
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        if (
            torch.is_grad_enabled()
        ):  # With create_graph, the result must refuse to be differentiated.
            return None, None, *_Gradients.apply(ctx, *gradients, *ctx.saved_tensors)
        return None, None, *_gradients(ctx, *gradients, *ctx.saved_tensors)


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
    results, wanted = backward.Results.of(out, lse, grad_out, grad_lse), ctx.needs_input_grad[2:]
    given, longest = ctx.call
    return tuple(backward.gradients(Inputs(*tensors), given, longest, results, wanted))
