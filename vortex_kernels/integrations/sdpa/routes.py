"""Decides whether an SDPA call takes our kernel or torch's, once for each key."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa import scopes
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.jit import target
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention import gpus, limits, planner
from vortex_kernels.ops.attention.options import parse
from vortex_kernels.ops.attention.problem import describe
from vortex_kernels.ops.attention.selection import baking, versus_torch
from vortex_kernels.ops.attention.tensors import Tensors, check

BEING_BUILT = "its kernel is being built"


class _Route(NamedTuple):
    run: Callable[[Call, Tensors], torch.Tensor]
    kernel: str
    reason: str
    lasting: bool = True


def run(call: Call, request: dict[str, Any]) -> torch.Tensor:
    """`request` holds what the caller adds to SDPA's arguments, as keywords of `options.parse`."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = call
    tensors = Tensors(query, key, value, mask)
    given = {"sdpa": (dropout_p, is_causal, scale, enable_gqa), **request}
    keyed = mask is None or not call.has_causal_bias  # Its signature would not tell its kind.
    route = planner.look_up(tensors, None, given)[1] if keyed else None
    if route is None:
        route = _choose(call, call.options | request)
        if keyed and route.lasting:
            plans.remember(planner.memo, planner.look_up(tensors, None, given)[0], route)
    out = route.run(call, tensors)
    scopes.count(route.kernel, route.reason)
    return out


def _choose(call: Call, given: dict[str, Any]) -> _Route:
    if reason := call.obstacle(given["precision"], given["wait"]):
        return _in_torch(reason)
    tensors = call.on_four_axes()
    device = tensors.q.device
    try:
        sizes = check(tensors, None)
        options = parse(sizes.head_dim, **given)
        if not tensors.q.is_cuda:
            return _ours(call, tensors, given, "not on a CUDA GPU")
        limits.check_supported(tensors, sizes, options.precision, gpus.describe(device))
    except UnsupportedInput as error:
        return _in_torch(str(error))
    if 0 in sizes:
        return _in_torch("an input is empty")
    if call.learns_a_small_mask and not baking.admit(tensors, sizes, options):
        return _in_torch("torch is faster on a mask's gradient with few keys")

    problem = describe(tensors, sizes, options, gpus.describe(device))
    measured = "measured as faster"
    if (torch_wins := versus_torch.recall(problem, device, call.is_training)) is not None:
        return _in_torch(measured) if torch_wins else _ours(call, tensors, given, measured)
    if versus_torch.is_timed(device):
        reason = versus_torch.table_prefers_torch(problem)
        return _in_torch(reason) if reason else _ours(call, tensors, given, "the table prefers it")
    if versus_torch.flash_is_ours():
        return _ours(call, tensors, given, "torch's flash back end is ours too")
    if target.is_capturing(device):
        return _in_torch("not yet measured, and a graph is being captured")._replace(lasting=False)
    try:
        ours = _ours(call, tensors, given, measured)
        attend = functools.partial(_attend, given)
        if ours.lasting and versus_torch.measure(problem, tensors, attend, call.is_training):
            return _in_torch(measured)
    except torch.OutOfMemoryError:
        return _in_torch("too little memory to measure")
    return ours


def _in_torch(reason: str) -> _Route:
    return _Route(lambda call, _: scopes.call_torch(call), "torch", reason)


def _ours(call: Call, tensors: Tensors, given: dict[str, Any], reason: str) -> _Route:
    run, kernel, _ = planner.plan_for(tensors, None, given)
    if kernel == "torch":
        return _in_torch(BEING_BUILT)._replace(lasting=False)
    if all(ours is theirs for ours, theirs in zip(tensors, call[:4], strict=False)):
        return _Route(lambda _, as_given: run(as_given)[0], kernel, reason)

    def reshaped(call: Call, _: Tensors) -> torch.Tensor:
        """Whether reshaping copies depends on exact strides, so the result is looked up anew."""
        return call.shaped(_attend(given, call.on_four_axes()))

    return _Route(reshaped, kernel, reason)


def _attend(given: dict[str, Any], tensors: Tensors) -> torch.Tensor:
    return planner.plan_for(tensors, None, given).run(tensors)[0]
