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

from vortex_kernels import torch_private
from vortex_kernels.integrations.sdpa.call import SdpaCall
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


class Block(NamedTuple):
    """An `override_sdpa` block, from where it was entered in one thread."""

    settings: Settings
    reports: tuple[Report, ...]  # its own last, after those of the blocks around it
    backward_pass: int  # The one that was running then, or -1.
    first_node: int  # Autograd numbers a thread's nodes, and those before this one are older.


class _Thread(threading.local):
    def __init__(self) -> None:
        # Not class attributes: dynamo in torch 2.11 would read those in place of the thread's own.
        self.block: Block | None = None
        self.settings: Settings | None = None  # The block's, where dynamo guards nothing else.


lock = threading.RLock()  # For all that threads share, here and in torch.
_counting = threading.Lock()
_own = _Thread()
_open: list[Block] = []  # The blocks of all threads.
_shared: list[Block] = []  # Those of them with all_threads.
_listening: list[Report] = []  # These count all threads' calls, and steer none.


@contextlib.contextmanager
def entered(settings: Settings, all_threads: bool) -> Iterator[Report]:
    """Opens a block in this thread, and yields its report."""
    report, registers = Report(), [_open, _shared] if all_threads else [_open]
    with resumed(settings, (*(_own.block.reports if _own.block else ()), report)) as block:
        for register in registers:
            register.append(block)
        try:
            yield report
        finally:
            for register in registers:
                register.remove(block)


@contextlib.contextmanager
def listening() -> Iterator[Report]:
    """Yields a report of the calls that reach us with no override."""
    _listening.append(report := Report())
    try:
        yield report
    finally:
        _listening.remove(report)


@contextlib.contextmanager
def resumed(settings: Settings, reports: tuple[Report, ...]) -> Iterator[Block]:
    """Puts this thread inside a block, which may be another thread's, or have closed."""
    outer, place = _own.block, (torch_private.backward_pass(), torch_private.next_node_number())
    _own.block, _own.settings = Block(settings, reports, *place), settings
    try:
        yield _own.block
    finally:
        _own.block, _own.settings = outer, outer and outer.settings


def innermost() -> Settings | None:
    """Returns the settings of this thread's innermost block, or of the latest that covers it."""
    if is_dynamo_compiling():
        return _own.settings or (_shared[-1].settings if _shared else None)
    blocks = _covering()
    return blocks[-1].settings if blocks else None


def count(kernel: str, reason: str) -> None:
    """Adds a call to the reports of the blocks that it is in."""
    if not is_dynamo_compiling() and (_open or _own.block or _listening):
        for report in reports():
            with _counting:
                report.calls[kernel, reason] += 1


def reports() -> set[Report]:
    """Returns the reports that count this thread's calls."""
    return {report for block in _covering() for report in block.reports}.union(_listening)


def call_torch(call: SdpaCall) -> torch.Tensor:
    """Returns the result of torch's own function, on the arguments as they are."""
    if is_dynamo_compiling():
        return call.without_causal_bias().in_torch()
    if not torch.overrides.has_torch_function(call[:4]) or not hasattr(
        F.scaled_dot_product_attention, "replaced"
    ):
        return call.in_torch()
    # A tensor subclass or a mode knows SDPA by comparing it with what `F` holds.
    with lock:
        held, F.scaled_dot_product_attention = F.scaled_dot_product_attention, torch_private.sdpa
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


def _covering() -> list[Block]:
    """Returns the blocks that hold for this thread's next call, the innermost last."""
    own = _own.block
    if own is None and not _open:
        return []
    if (running := torch_private.backward_pass()) == -1 or (own and own.backward_pass == running):
        return [*_shared, own] if own else _shared[:]
    # This may be a layer that runs again, on autograd's own thread. If its first run came before
    # a block was opened, that block must not move it to other kernels.
    node = torch_private.running_node()
    blocks = [*_shared, own or _open[-1]]
    return [
        block
        for block in blocks
        if node is None or torch_private.node_number(node) >= block.first_node
    ]
