"""SDPA under torch.compile. An operator puts the choice of kernel off until the graph runs."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.integrations.sdpa import routes, scopes
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops.attention import layout, operators
from vortex_kernels.ops.attention.selection import versus_torch


def run(call: Call, precision: str, wait: bool) -> torch.Tensor:
    if call.has_causal_bias or call.obstacle(precision, wait) or call.learns_a_small_mask:
        return scopes.call_torch(call)
    tensors = call.on_four_axes()
    q, k, v, mask, *_ = tensors
    if not call.is_training:
        return call.shaped(_sdpa(q, k, v, mask, call.is_causal, call.scale, precision, False, wait))
    # The backward pass is fixed now, when nothing can be measured.
    if not versus_torch.is_timed(q.device):
        return scopes.call_torch(call)
    given = call.options | {"precision": precision, "wait": wait}
    return call.shaped(operators.attend(tensors, None, given)[0])


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    precision: str,
    static: bool,
    wait: bool = True,
) -> torch.Tensor:
    call = Call(q, k, v, mask, 0.0, is_causal, scale, q.shape[1] != k.shape[1])
    request = {"precision": precision, "static": static, "wait": wait, "in_operator": True}
    out = routes.run(call, request | {"may_bake": True})
    promised = _fake(q, k, v)
    return out if out.stride() == promised.stride() else promised.copy_(out)


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return layout.empty_output(q, v.shape[3])


_sdpa = tracing.operator(
    "sdpa",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str precision, "
    "bool static, bool wait=True) -> Tensor",
    _forward,
    _fake,
)
