"""The open `override_sdpa` blocks, and the calls that each has seen."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops.attention.versus_torch import torch_sdpa
from vortex_kernels.tables import Displayed, Table


class Report(Displayed):
    """`calls` counts each `(kernel, reason)`. Kernels are "exact", "int8", "torch", "reference"."""

    def __init__(self) -> None:
        self.calls: collections.Counter[tuple[str, str]] = collections.Counter()

    @property
    def kernels(self) -> dict[str, int]:
        """The number of calls that took each kernel."""
        totals: collections.Counter[str] = collections.Counter()
        for (kernel, _), calls in self.calls.items():
            totals[kernel] += calls
        return dict(totals)

    def _parts(self) -> list[str | Table]:
        rows = [(calls, *route) for route, calls in self.calls.most_common()]
        return [Table(("calls", "kernel", "reason"), "><<", rows) if rows else "No calls."]


class _Scope(threading.local):
    def __init__(self) -> None:
        # Not class attributes: dynamo in torch 2.11 would read those in place of the thread's own.
        self.precision: str | None = None
        self.reports: tuple[Report, ...] = ()


lock = threading.RLock()  # For all that threads share, here and in torch.
_own = _Scope()
_open: list[tuple[str, tuple[Report, ...]]] = []  # of all threads


@contextlib.contextmanager
def entered(precision: str) -> Iterator[Report]:
    outer = _own.precision, _own.reports
    _own.precision, _own.reports = scope = precision, (*_own.reports, Report())
    _open.append(scope)
    try:
        yield scope[1][-1]
    finally:
        _open.remove(scope)
        _own.precision, _own.reports = outer


def precision() -> str | None:
    """Of the innermost block, if there is one."""
    if _own.precision is not None or torch.compiler.is_compiling():
        return _own.precision
    return _inherited()[0]


def count(kernel: str, reason: str) -> None:
    if not torch.compiler.is_dynamo_compiling():
        for report in reports():
            report.calls[kernel, reason] += 1


def reports() -> tuple[Report, ...]:
    """Those that count this thread's calls, outermost first."""
    return (_own.reports or _inherited()[1]) if _open else ()


def call_torch(call: Call, reason: str | None = None) -> torch.Tensor:
    """With a reason, the call is counted."""
    if reason:
        count("torch", reason)
    if (
        torch.compiler.is_dynamo_compiling()
        or not torch.overrides.has_torch_function(call[:4])
        or not hasattr(F.scaled_dot_product_attention, "replaced")
    ):
        return call.in_torch()
    # A tensor subclass or a mode knows SDPA by comparing it with what `F` holds.
    with lock:
        held, F.scaled_dot_product_attention = F.scaled_dot_product_attention, torch_sdpa
        try:
            return call.in_torch()
        finally:
            F.scaled_dot_product_attention = held


def call_wrapper(wrapper: Callable[..., Any], *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Calls what someone else has put in `F`, and counts that unless it has called us."""
    if torch.compiler.is_dynamo_compiling():
        return wrapper(*arguments, **keywords)
    before = [report.calls.total() for report in reports()]
    out = wrapper(*arguments, **keywords)
    if before == [report.calls.total() for report in reports()]:
        count("torch", "another wrapper of SDPA, such as context_parallel's, is in place")
    return out


def _inherited() -> tuple[str | None, tuple[Report, ...]]:
    """A checkpointed layer runs again on autograd's own thread, and must take the same kernels."""
    latest = _open[-1:]
    return latest[0] if latest and torch._C._current_graph_task_id() != -1 else (None, ())
