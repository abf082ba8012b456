"""The open `override_sdpa` blocks, and the calls that each has seen."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.ops.attention.selection.versus_torch import torch_sdpa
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


class Settings(NamedTuple):
    precision: str
    wait: bool


class _Block(NamedTuple):
    settings: Settings
    reports: tuple[Report, ...]  # its own last, after those of the blocks around it


class _Thread(threading.local):
    def __init__(self) -> None:
        # Not class attributes: dynamo in torch 2.11 would read those in place of the thread's own.
        self.settings: Settings | None = None
        self.reports: tuple[Report, ...] = ()


lock = threading.RLock()  # For all that threads share, here and in torch.
_counting = threading.Lock()
_own = _Thread()
_open: list[_Block] = []  # of all threads
_shared: list[_Block] = []  # those with all_threads


@contextlib.contextmanager
def entered(settings: Settings, all_threads: bool) -> Iterator[Report]:
    outer = _own.settings, _own.reports
    _own.settings, _own.reports = block = _Block(settings, (*_own.reports, Report()))
    registers = [_open, _shared] if all_threads else [_open]
    for register in registers:
        register.append(block)
    try:
        yield block.reports[-1]
    finally:
        for register in registers:
            register.remove(block)
        _own.settings, _own.reports = outer


def innermost() -> Settings | None:
    """Of this thread's innermost block, or else of the latest that covers it."""
    if _own.settings is not None:
        return _own.settings
    covering = _shared if is_dynamo_compiling() or not _open else _covering()
    return covering[-1].settings if covering else None


def count(kernel: str, reason: str) -> None:
    if not is_dynamo_compiling() and _open:
        for report in reports():
            with _counting:
                report.calls[kernel, reason] += 1


def reports() -> set[Report]:
    """Those that count this thread's calls."""
    return {*_own.reports, *(report for block in _covering() for report in block.reports)}


def call_torch(call: Call, reason: str | None = None) -> torch.Tensor:
    """With a reason, the call is counted."""
    if reason:
        count("torch", reason)
    if (
        is_dynamo_compiling()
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
    if is_dynamo_compiling():
        return wrapper(*arguments, **keywords)
    before = {report: report.calls.total() for report in reports()}
    out = wrapper(*arguments, **keywords)
    if before == {report: report.calls.total() for report in reports()}:
        count("torch", "another wrapper of SDPA, such as context_parallel's, is in place")
    return out


def _covering() -> list[_Block]:
    """Blocks that may be other threads', and that hold in this one too."""
    # A checkpointed layer runs again on autograd's own thread, and must take the same kernels.
    if _open and _own.settings is None and torch._C._current_graph_task_id() != -1:
        return _shared + _open[-1:]
    return _shared[:]
