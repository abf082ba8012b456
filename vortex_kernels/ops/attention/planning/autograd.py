"""Autograd where nothing traces. Through the operators, a step would cost the host much more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.planning.gradients import gradients

_Forward = tuple[Callable[[Tensors], Result], Request, Keys]


def differentiable(forward: _Forward, tensors: Tensors) -> Result:
    """Runs a forward pass, and returns results that autograd can differentiate."""
    return _Attention.apply(forward, *tensors.flat())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Forward, *tensors: Any) -> Any:
        run, ctx.request, ctx.keys = forward
        if ctx.request.deterministic is None and torch.are_deterministic_algorithms_enabled():
            ctx.request = ctx.request._replace(deterministic=True)
        out, lse = run(Tensors.of_flat(tensors))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *tensors)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        # With create_graph, the result must refuse to be differentiated.
        differentiate = _Gradients.apply if torch.is_grad_enabled() else _gradients
        return None, *differentiate(ctx, *upstream, *ctx.saved_tensors)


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
    call = Call(Tensors.of_flat(tensors), ctx.request, ctx.keys)
    upstream = Upstream.of(out, lse, grad_out, grad_lse)
    return tuple(gradients(call, upstream, ctx.needs_input_grad[1:]))
