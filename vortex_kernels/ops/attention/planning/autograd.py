"""Autograd where nothing traces. Through the operators, a step would cost the host much more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.planning.gradients import gradients

_Run = Callable[[Tensors], Result]


def differentiable(run: _Run, call: Call, return_lse: bool) -> _Run:
    """Returns a plan's forward pass, with results that autograd can differentiate.

    Each argument and result of a Function costs the host time, so it gets only those that it needs.
    """
    count = max(i + 1 for i, x in enumerate(call.tensors.flat()) if x is not None)
    forward = run, return_lse, *call[1:]

    def attend(tensors: Tensors) -> Result:
        results = _apply(
            (forward, tensors), *(tensors.flat() if tensors.variant else tensors[:count])
        )
        return results if return_lse else (results, None)

    return attend


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *given: Any) -> Any:
        (run, return_lse, request, keys), tensors = call
        if request.deterministic is None and torch.are_deterministic_algorithms_enabled():
            request = request._replace(deterministic=True)
        ctx.rest_of_call = request, keys
        out, lse = run(tensors)
        ctx.save_for_backward(out, lse, *given)
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any = None) -> tuple[Any, ...]:
        # With create_graph, the result must refuse to be differentiated.
        differentiate = _Gradients.apply if torch.is_grad_enabled() else _gradients
        return differentiate(ctx, grad_out, grad_lse, *ctx.saved_tensors)


_apply = torch_private.bare_apply(_Attention)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return _gradients(*arguments)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        raise RuntimeError("vortex_kernels' attention has no second derivative")


def _gradients(
    ctx: Any, grad_out: Any, grad_lse: Any, out: torch.Tensor, lse: torch.Tensor, *tensors: Any
) -> tuple[torch.Tensor | None, ...]:
    call: Any = Tensors.of_flat(tensors), *ctx.rest_of_call
    upstream = Upstream.of(out, lse, grad_out, grad_lse)
    found = gradients(call, upstream, ctx.needs_input_grad[1:])
    return None, *found, *[None] * (len(tensors) - len(found))
