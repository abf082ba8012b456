"""SDPA under torch.compile. An operator puts the choice of kernel off until the graph runs."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.integrations.sdpa import routes, scopes
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops import tracing
from vortex_kernels.ops.attention import layout, operators, versus_torch
from vortex_kernels.ops.attention.plan import MAX_DIM


def run(call: Call, request: routes.Request) -> torch.Tensor:
    if call.has_causal_bias or call.obstacle(request.precision):
        return scopes.call_torch(call)
    inputs = call.inputs()
    if not tracing.needs_gradient(inputs):
        options = call.is_causal, call.scale, request.precision, request.static
        return call.shaped(_sdpa(*inputs[:4], *options))
    # The backward pass is fixed now, when nothing can be measured.
    if max(inputs.q.shape[3], inputs.v.shape[3]) > MAX_DIM or not _is_timed(inputs.q.device):
        return scopes.call_torch(call)
    return call.shaped(operators.attend(inputs, request.given(call), None)[0])


@tracing.constant_when_compiled
def _is_timed(device: torch.device) -> bool:
    return versus_torch.is_timed(device)


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    precision: str,
    static: bool,
) -> torch.Tensor:
    call = Call(q, k, v, mask, 0.0, is_causal, scale, q.shape[1] != k.shape[1])
    out = routes.run(call, routes.Request(precision, static, in_operator=True))
    promised = _fake(q, k, v)
    return out if out.stride() == promised.stride() else promised.copy_(out)


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return layout.empty_output(q, v.shape[3])


_sdpa = tracing.operator(
    "sdpa",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str precision, "
    "bool static) -> Tensor",
    _forward,
    _fake,
)
