"""`sdpa`, and the route that it shares with `ModelNew` and the integrations."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F

from vortex_kernels import torch_private, tracing
from vortex_kernels.integrations.sdpa import fallback, observers, routes, scopes, traced
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.api.backend import WIDEST_ON_CHIP, Request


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

    The call goes to torch where we have no kernel for it, or where by rule torch is faster.
    Inside `override_sdpa` it takes that block's settings, and is counted in its report.
    """
    call = SdpaCall(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if observers.backends_are_narrowed() and not observers.under_context_parallel():
        scopes.count("torch", "sdpa_kernel has narrowed the choice of back ends")
        return scopes.call_torch(call)
    scope = scopes.innermost()
    return route(call, scope.precision, scope.wait) if scope else route(call, "exact")


def route(
    call: SdpaCall,
    precision: str,
    wait: bool = True,
    host_bound: bool = False,
    may_bake: bool = True,
    by_name: bool = False,
) -> torch.Tensor:
    """Returns a call's result, from our kernel or from torch.

    `wait`, `host_bound` and `may_bake` are as in `Request`, and `by_name` as in `rule.stays_ours`.
    """
    traced_now = tracing.is_traced()
    if (traced_now or observers.are_watching(call)) and (
        reason := observers.reason_for_torch(call)
    ):
        scopes.count("torch", reason)
        # transformers leaves GQA to us, where its own "sdpa" would have repeated K and V.
        return fallback.in_torch(call) if host_bound else scopes.call_torch(call)
    # A call that has already been through that wrapper holds DTensors.
    if observers.under_context_parallel() and checks.is_plain(call.query):
        return scopes.call_wrapper(F.scaled_dot_product_attention, *call[:6], **call.keywords)
    if torch_private.is_any_autocast_on():
        call = call.after_autocast()
    if precision == "int8" and _is_wide(call):
        precision = "exact"
    if traced_now:
        return traced.run(call, precision, wait, may_bake, by_name)
    return routes.run(call, _request(precision, wait, host_bound, may_bake), by_name)


@functools.cache
def _request(precision: str, wait: bool, host_bound: bool, may_bake: bool) -> Request:
    return Request(precision=precision, wait=wait, host_bound=host_bound, may_bake=may_bake)


def _is_wide(call: SdpaCall) -> bool:
    return any(
        isinstance(x, torch.Tensor) and x.dim() > 0 and x.size(-1) > WIDEST_ON_CHIP
        for x in (call.query, call.value)
    )
