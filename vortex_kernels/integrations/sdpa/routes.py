"""Decides whether an SDPA call takes our kernel or torch's, once for each key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa import fallback, rule, scopes
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention import gpus, limits, operators, planner
from vortex_kernels.ops.attention.options import parse
from vortex_kernels.ops.attention.problem import FEW_QUERIES, describe
from vortex_kernels.ops.attention.selection import baking, verdicts
from vortex_kernels.ops.attention.tensors import Tensors, check

_BY_RULE, _BY_TUNING = "the rule prefers it", "tune measured it as faster"
# The planner's names for what serves in place of a kernel, and why each does.
_STAND_INS = {"reference": "not on a CUDA GPU", "torch": "its kernel is being built"}


class _Route(NamedTuple):
    run: Callable[[Call, Tensors], torch.Tensor]
    kernel: str
    reason: str
    lasting: bool = True


def run(call: Call, request: dict[str, Any], by_name: bool, ours: bool = False) -> torch.Tensor:
    """Runs a call on its route, and counts it.

    `request` holds what the caller adds to SDPA's arguments, as keywords of `options.parse`.
    `by_name` is as in `rule.stays_ours`, and with `ours` that has already said yes.
    """
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    tensors = Tensors(query, key, value, mask)
    given = {"sdpa": (dropout_p, is_causal, scale, enable_gqa, by_name, ours), **request}
    keyed = mask is None or not call.has_causal_bias  # Its signature would not tell its kind.
    route = planner.look_up(tensors, None, given)[1] if keyed else None
    if route is None:
        route = _choose(call, call.options | request, by_name, ours)
        if keyed and route.lasting:
            plans.remember(planner.memo, planner.look_up(tensors, None, given)[0], route)
    out = route.run(call, tensors)
    scopes.count(route.kernel, route.reason)
    return out


def count(kernel: str) -> None:
    """Counts a call that the planner has given to `kernel`."""
    scopes.count(kernel, _STAND_INS.get(kernel, _BY_RULE))


def _choose(call: Call, given: dict[str, Any], by_name: bool, ours: bool) -> _Route:
    precision = given["precision"]
    if reason := rule.obstacle(call, precision, given["wait"]):
        return _in_torch(reason)
    tensors, q = call.on_four_axes(), call.query
    try:
        sizes = check(tensors, None)
        options = parse(sizes.head_dim, **given)
        if q.is_cuda:
            limits.check_supported(tensors, sizes, precision, gpus.describe(q.device))
    except UnsupportedInput as error:
        return _in_torch(str(error))
    if ours or rule.stays_ours(call, by_name):
        return _ours(call, tensors, given, _BY_RULE)
    if rule.learns_a_small_mask(call) and not (
        options.may_bake and baking.admit(q, sizes, precision)
    ):
        return _in_torch(rule.SMALL_MASK)
    if not call.is_training:  # A verdict is on the forward pass alone.
        problem = describe(tensors, sizes, options, gpus.describe(q.device))
        if (torch_won := verdicts.recall(problem, q.device)) is not None:
            return _in_torch(_BY_TUNING) if torch_won else _ours(call, tensors, given, _BY_TUNING)
    reason = rule.where_torch_is_faster(call, precision)
    return _in_torch(reason) if reason else _ours(call, tensors, given, _BY_RULE)


def _in_torch(reason: str) -> _Route:
    return _Route(lambda call, _: fallback.attend(call), "torch", reason)


def _ours(call: Call, tensors: Tensors, given: dict[str, Any], reason: str) -> _Route:
    run, kernel, _ = planner.plan_for(tensors, None, given)
    reason, lasting = _STAND_INS.get(kernel, reason), kernel != "torch"
    # A checkpoint needs both runs of a layer to save the same tensors, and the build may end
    # between them. So there the planner's stand-in serves, which saves what our kernel will.
    if not lasting and not (call.is_training and _has_saved_tensors_hooks()):
        decoding = call.query.shape[-2] <= FEW_QUERIES and not call.is_training
        in_torch = fallback.decode if decoding else fallback.attend
        return _Route(lambda call, _: in_torch(call), kernel, reason, lasting)
    if all(ours is theirs for ours, theirs in zip(tensors, call[:4], strict=False)):
        return _Route(lambda _, as_given: run(as_given)[0], kernel, reason, lasting)

    def reshaped(call: Call, _: Tensors) -> torch.Tensor:
        """Whether reshaping copies depends on exact strides, so the result is looked up anew."""
        tensors = call.on_four_axes()
        return call.shaped(planner.plan_for(tensors, None, given).run(tensors)[0])

    return _Route(reshaped, kernel, reason, lasting)


def _has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


operators.listeners.append(count)
