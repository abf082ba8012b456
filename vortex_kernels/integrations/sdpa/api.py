"""`sdpa`, and the route that it shares with `ModelNew` and the integrations."""

from __future__ import annotations

import torch

from vortex_kernels.integrations.sdpa import routes, scopes, traced
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops import tracing
from vortex_kernels.ops.attention.tiling import WIDEST_ON_CHIP


def sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with the same arguments and meaning.

    The call goes to torch where we have no kernel for it, or where torch is known to be faster.
    Inside `override_sdpa` it takes that block's precision, and is counted in its report.
    """
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return attend(call, scopes.precision() or "exact")


def attend(
    call: Call, precision: str, static: bool = False, host_bound: bool = False
) -> torch.Tensor:
    """`host_bound` is for an eager decoding loop, where launches cost more than the GPU's time."""
    if torch._C._is_any_autocast_enabled():
        call = call.after_autocast()
    if precision == "int8" and _is_wide(call):
        precision = "exact"
    if not (tracing.is_traced() or torch._C._are_functorch_transforms_active()):
        return routes.run(call, routes.Request(precision, static, False, host_bound))
    if not torch.compiler.is_compiling() and (
        tracing.has_tangents()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    ):
        scopes.count("torch", "under a function transform or torch.jit.trace")
        return scopes.call_torch(call)
    return traced.run(call, routes.Request(precision, static))


def _is_wide(call: Call) -> bool:
    return any(
        isinstance(x, torch.Tensor) and x.dim() > 0 and x.size(-1) > WIDEST_ON_CHIP
        for x in (call.query, call.value)
    )
