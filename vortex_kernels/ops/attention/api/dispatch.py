"""Sends a call to its plan, or to its torch operator where something traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.tensors import Result
from vortex_kernels.ops.attention.operators import adapter
from vortex_kernels.ops.attention.planning import append
from vortex_kernels.ops.attention.planning.forward import plan_for


def run(call: Call) -> Any:
    """Returns a call's output, or with `return_lse` its output and its LSE."""
    request = call.request
    if type(request.window) is list:  # A key cannot hold one.
        call = call.with_options(window=tuple(request.window))
    result = adapter.record(call) if tracing.is_traced() else plan_for(call).run(call.tensors)
    return result if request.return_lse else result[0]


def prepare(call: Call) -> Callable[[], Result]:
    """Returns what runs a call. An eager one is checked now, before the caller changes anything."""
    if tracing.is_traced():
        return functools.partial(adapter.record, call)
    return functools.partial(plan_for(call).run, call.tensors)


def write(call: Call, k: Tensor, v: Tensor | None, zero_pads: bool = True) -> None:
    """Writes new tokens to a cache, as `append.write` describes."""
    (adapter.record_write if tracing.is_traced() else append.write)(call, k, v, zero_pads)
