"""Finds or makes the plan for an attention call, and runs it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention import decoding, gpus, layout, reference
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths, Sizes, check
from vortex_kernels.ops.attention.options import Options, parse
from vortex_kernels.ops.attention.plan import KernelPlan, check_supported
from vortex_kernels.ops.buffers import memory_order
from vortex_kernels.ops.plans import NO_SIGNATURE, signature, typed

Result = tuple[torch.Tensor, Any]  # The LSE may be None where it was not asked for.
_Plan = Callable[[Inputs], Result]

_plans: dict[Hashable, Any] = {}


def run(inputs: Inputs, given: tuple[Any, ...], max_lengths: MaxLengths) -> Result:
    """`given` holds the options as the caller gave them, in the order that `parse` takes."""
    key: Hashable
    try:
        options = typed(given), max_lengths and typed(max_lengths)
        key = (options, *[None if t is None else signature(t) for t in inputs])
        plan = _plans.get(key)
    except NO_SIGNATURE:
        key = plan = None
    if plan is None:
        plan = remember(key, make_plan(inputs, given, max_lengths))
    return plan(inputs)


def make_plan(inputs: Inputs, given: tuple[Any, ...], max_lengths: MaxLengths) -> _Plan:
    family = None if max_lengths else decoding.family(inputs)
    with contextlib.suppress(TypeError):  # For an option that cannot be hashed.
        if family and (relative := _plans.get((typed(given), family))):
            return relative.with_keys(inputs)
    sizes = check(inputs, max_lengths)
    plan = _plan(inputs, sizes, parse(sizes.head_dim, *given))
    if family and isinstance(plan, KernelPlan) and plan.takes_other_keys:
        remember((typed(given), family), plan)
    return plan


def recall(key: Hashable) -> Any:
    return _plans.get(key)


def remember(key: Hashable, plan: Any) -> Any:
    """Whatever holds a plan is filed here too, so that tuning makes it be forgotten."""
    return plans.remember(_plans, key, plan)


def forget_plans() -> None:
    _plans.clear()


def _plan(inputs: Inputs, sizes: Sizes, options: Options) -> _Plan:
    q = inputs.q
    if options.static and inputs.query_starts is not None:
        raise UnsupportedInput("static is True, but packed lengths are only known on the device")
    if not q.is_cuda:
        return functools.partial(reference.attend, sizes=sizes, options=options)
    check_supported(inputs, sizes, options.precision, gpus.describe(q.device))
    if sizes.value_dim == 0 and q.numel():
        raise UnsupportedInput("v has head dim 0; accepted: from 1 up")
    if q.numel() == 0 or sizes.batch == 0:
        return functools.partial(_without_queries, value_dim=sizes.value_dim)
    if inputs.mask is not None and inputs.mask.numel() == 0:
        inputs = inputs._replace(mask=None)  # There is no score to hide.
    copies = layout.readable(inputs, options.precision)
    plan = KernelPlan(copies, layout.widened(sizes, copies), options)
    if all(copy is tensor for copy, tensor in zip(copies, inputs, strict=True)):
        return plan
    return functools.partial(_through_copies, plan=plan, precision=options.precision)


def _without_queries(inputs: Inputs, value_dim: int) -> Result:
    q = inputs.q
    lse = torch.full(q.shape[:-1], -torch.inf, dtype=torch.float32, device=q.device)
    return layout.empty_output(q, value_dim).zero_(), lse


def _through_copies(inputs: Inputs, plan: _Plan, precision: str) -> Result:
    q, value_dim = inputs.q, inputs.v.shape[-1]
    out, lse = plan(layout.readable(inputs, precision))
    if (out.shape[-1], out.dtype, memory_order(out)) != (value_dim, q.dtype, memory_order(q)):
        out = layout.empty_output(q, value_dim).copy_(out[..., :value_dim])
    return out, lse
