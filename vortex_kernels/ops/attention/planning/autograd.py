"""Autograd where nothing traces. Through the operators, a step would cost the host much more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.planning.gradients import gradients


class Differentiable:
    """A plan's forward pass, whose results autograd can differentiate.

    Each argument and result of a Function costs the host time, so it gets only those that it needs.
    """

    def __init__(self, run: Callable[[Tensors], Result], call: Call, return_lse: bool) -> None:
        self.run, self.request, self.keys, self.return_lse = run, *call[1:], return_lse
        self._count = max(i + 1 for i, x in enumerate(call.tensors.flat()) if x is not None)

    def __call__(self, tensors: Tensors) -> Result:
        given = tensors.flat() if tensors.variant else tensors[: self._count]
        results = _Attention.apply((self, tensors), *given)
        return results if self.return_lse else (results, None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Differentiable, Tensors], *given: Any) -> Any:
        plan, tensors = call
        request = plan.request
        if request.deterministic is None and torch.are_deterministic_algorithms_enabled():
            request = request._replace(deterministic=True)
        ctx.rest_of_call = request, plan.keys
        out, lse = plan.run(tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *given)
        return (out, lse) if plan.return_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any = None) -> tuple[Any, ...]:
        # With create_graph, the result must refuse to be differentiated.
        differentiate = _Gradients.apply if torch.is_grad_enabled() else _gradients
        return None, *differentiate(ctx, grad_out, grad_lse, *ctx.saved_tensors)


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
    call = Tensors.of_flat(tensors), *ctx.rest_of_call
    upstream = Upstream.of(out, lse, grad_out, grad_lse)
    return tuple(gradients(call, upstream, ctx.needs_input_grad[1:]))
