"""Sends a call to its plan, or to its torch operator where something traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.operators import adapter
from vortex_kernels.ops.attention.planning import append
from vortex_kernels.ops.attention.planning.forward import plan_for
from vortex_kernels.ops.attention.planning.plans import PLANS


def run(tensors: Tensors, request: Request, keys: Keys = BATCHED) -> Any:
    """Returns the output of the call with these fields, and with `return_lse` its LSE too."""
    if type(request.window) is list:  # A key cannot hold one.
        request = request._replace(window=tuple(request.window))
    call = tensors, request, keys  # A warm call saves the time that it takes to make a `Call`.
    if tracing.is_traced():
        result = adapter.record(Call(*call))
    else:
        result = (PLANS.look_up(PLANS.forward, call)[1] or plan_for(Call(*call))).run(tensors)
    return result if request.return_lse else result[0]


def prepare(call: Call) -> Callable[[], Result]:
    """Returns what runs a call. An eager one is checked now, before the caller changes anything."""
    if tracing.is_traced():
        return functools.partial(adapter.record, call)
    return functools.partial(plan_for(call).run, call.tensors)


def write(call: Call, k: Tensor, v: Tensor | None, zero_pads: bool = True) -> None:
    """Writes new tokens to a cache, as `append.write` describes."""
    (adapter.record_write if tracing.is_traced() else append.write)(call, k, v, zero_pads)
