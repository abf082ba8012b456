"""SDPA under torch.compile.

A call in training takes its route while it is traced, as its backward pass is fixed then. For any
other, an operator puts that off until the graph runs, so that dynamic lengths need no guard.
"""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.integrations.sdpa import fallback, routes, rule, scopes
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import BATCHED, Call, Request


def run(call: SdpaCall, precision: str, wait: bool, may_bake: bool, by_name: bool) -> torch.Tensor:
    """Records the call in the graph. The arguments are those of `api.route`."""
    if reason := rule.obstacle(call, precision, wait):
        return _in_torch(call, reason)
    ours = rule.stays_ours(call, by_name)
    static = call.is_training and may_bake and _bakes(call, precision)
    if call.is_training:
        if not ours and rule.learns_a_small_mask(call) and not static:
            return _in_torch(call, rule.SMALL_MASK)
        if not ours and (reason := rule.where_torch_is_faster(call, precision)):
            return _in_torch(call, reason)
    tensors = call.on_four_axes()
    if call.is_training or call.has_causal_bias:
        request = Request(precision=precision, static=static, wait=wait, counted=True)
        return call.shaped(backend.record(Call(tensors, call.with_options(request), BATCHED))[0])
    options = call.is_causal, call.scale, precision, False, wait, ours
    return call.shaped(_sdpa(*tensors[:4], *options))


def _bakes(call: SdpaCall, precision: str) -> bool:
    """Returns whether to bake the lengths in. Dynamic ones never are."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    sizes = call.sizes
    return all([has_static_value(x) for x in sizes[1:]]) and (  # noqa: C419
        backend.baking.claim(call.query, sizes, precision)
    )


def _in_torch(call: SdpaCall, reason: str) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        scopes.count("torch", reason)
    elif scopes.innermost() and type(call.query) is torch.Tensor and not tracing.is_exporting():
        _count(call.query.detach(), reason)
    return fallback.in_torch(call)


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
    ours: bool = False,
) -> torch.Tensor:
    call = SdpaCall(q, k, v, mask, 0.0, is_causal, scale, q.shape[1] != k.shape[1])
    request = Request(
        precision=precision, static=static, wait=wait, may_bake=True, in_operator=True
    )
    out = routes.run(call, request, False, ours)
    promised = _fake(q, k, v)
    return out if out.stride() == promised.stride() else promised.copy_(out)


def _fake(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> torch.Tensor:
    return backend.empty_output(q, v.shape[3])


_sdpa = tracing.operator(
    "sdpa",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, bool is_causal, float? scale, str precision, "
    "bool static, bool wait=True, bool ours=False) -> Tensor",
    _forward,
    _fake,
)
backend.save_as_torchs(_sdpa)
# It stands before torch's SDPA in a graph, and counts that call when the graph runs.
_count = tracing.operator(
    "count_torch_call",
    "(Tensor q, str reason) -> ()",
    lambda q, reason: scopes.count("torch", reason),
    lambda q, reason: None,
)
torch.fx.node.has_side_effect(torch.ops.vortex_kernels.count_torch_call.default)
