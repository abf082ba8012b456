"""Decides whether an SDPA call takes our kernel or torch's, once for each key."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa import fallback, rule, scopes
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import BATCHED, PLANS, Call, Request, Tensors

_BY_RULE, _BY_TUNING = "the rule prefers it", "tune measured it as faster"
# The planner's names for what serves in place of a kernel, and why each does.
_STAND_INS = {"reference": "not on a CUDA GPU", "torch": "its kernel is being built"}


class _Route(NamedTuple):
    run: Callable[[SdpaCall, Tensors], torch.Tensor]
    kernel: str
    reason: str
    lasting: bool = True


def run(call: SdpaCall, request: Request, by_name: bool, ours: bool = False) -> torch.Tensor:
    """Runs a call on its route, and counts it.

    `request` holds what the caller adds to SDPA's arguments. `by_name` is as in `rule.stays_ours`,
    and with `ours` that has already said yes.
    """
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    as_given = Tensors(query, key, value, mask), request, BATCHED
    numbers = dropout_p, is_causal, scale, enable_gqa, by_name, ours
    keyed = mask is None or not call.has_causal_bias  # A key would not tell its kind.
    route = PLANS.look_up(PLANS.routes, as_given, (), numbers)[1] if keyed else None
    if route is None:
        route = _choose(call, call.with_options(request), by_name, ours)
        if keyed and route.lasting:
            filed_under, _ = PLANS.look_up(PLANS.routes, as_given, (), numbers)
            plans.remember(PLANS.routes, filed_under, route)
    out = route.run(call, as_given[0])
    scopes.count(route.kernel, route.reason)
    return out


def count(kernel: str) -> None:
    """Counts a call that the planner has given to `kernel`."""
    scopes.count(kernel, _STAND_INS.get(kernel, _BY_RULE))


def _choose(call: SdpaCall, request: Request, by_name: bool, ours: bool) -> _Route:
    precision = request.precision
    if reason := rule.obstacle(call, precision, request.wait):
        return _in_torch(reason)
    own = Call(call.on_four_axes(), request, BATCHED)
    try:
        sizes, options = own.check()
    except UnsupportedInput as error:
        return _in_torch(str(error))
    if ours or rule.stays_ours(call, by_name):
        return _ours(call, own, _BY_RULE)
    if rule.learns_a_small_mask(call) and not (
        request.may_bake and backend.baking.claim(call.query, sizes, precision)
    ):
        return _in_torch(rule.SMALL_MASK)
    # A verdict is on the forward pass alone.
    torch_won = None if call.is_training else backend.verdicts.recall(own, sizes, options)
    if torch_won is not None:
        return _in_torch(_BY_TUNING) if torch_won else _ours(call, own, _BY_TUNING)
    reason = rule.where_torch_is_faster(call, precision)
    return _in_torch(reason) if reason else _ours(call, own, _BY_RULE)


def _in_torch(reason: str) -> _Route:
    return _Route(lambda call, _: fallback.in_torch(call), "torch", reason)


def _ours(call: SdpaCall, own: Call, reason: str) -> _Route:
    (run, kernel, _), request = backend.plan_for(own), own.request
    reason, lasting = _STAND_INS.get(kernel, reason), kernel != "torch"
    # A checkpoint needs both runs of a layer to save the same tensors, and the build may end
    # between them. So there the planner's stand-in serves, which saves what our kernel will.
    if not lasting and not (call.is_training and torch_private.has_saved_tensors_hooks()):
        decoding = call.query.shape[-2] <= backend.FEW_QUERIES and not call.is_training
        in_torch = fallback.decode if decoding else fallback.in_torch
        return _Route(lambda call, _: in_torch(call), kernel, reason, lasting)
    if all(ours is theirs for ours, theirs in zip(own.tensors, call[:4], strict=False)):
        return _Route(lambda _, as_given: run(as_given)[0], kernel, reason, lasting)

    def reshaped(call: SdpaCall, _: Tensors) -> torch.Tensor:
        """Looks the plan up anew, as exact strides decide whether reshaping copies."""
        tensors = call.on_four_axes()
        return call.shaped(backend.plan_for(Call(tensors, request, BATCHED)).run(tensors)[0])

    return _Route(reshaped, kernel, reason, lasting)


backend.listeners.append(count)
