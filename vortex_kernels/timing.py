"""Times GPU work against a baseline, on a card whose clock moves with its power draw."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Work = Callable[[], object]

ROUNDS = 9
SLOT_MS = 12.0
# Several times any L2, and long enough to clear that the host stays ahead of the GPU.
_FLUSH_BYTES = 256 * 2**20
_FLUSH_MS = 0.1


@dataclass(frozen=True)
class Comparison:
    """Median times of one call, and the median over rounds of baseline time / our time."""

    ours_ms: float
    baseline_ms: float
    speedup: float


def compare(ours: Work, baseline: Work, rounds: int = ROUNDS) -> Comparison:
    """Runs rounds of A B B A, so that drift hits both alike. L2 is flushed before each call."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    ours_calls, baseline_calls = _calls_per_slot(ours, flush), _calls_per_slot(baseline, flush)
    ours_ms, baseline_ms = [], []
    for _ in range(rounds):
        first = _median_ms(ours, ours_calls, flush)
        baseline_ms.append(sum(_median_ms(baseline, baseline_calls, flush) for _ in "BB") / 2)
        ours_ms.append((first + _median_ms(ours, ours_calls, flush)) / 2)
    speedup = statistics.median(b / a for a, b in zip(ours_ms, baseline_ms, strict=True))
    return Comparison(statistics.median(ours_ms), statistics.median(baseline_ms), speedup)


def device_ms(work: Work, rounds: int = ROUNDS) -> float:
    """The median time of one call, with no baseline."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    calls = _calls_per_slot(work, flush)
    return statistics.median(_median_ms(work, calls, flush) for _ in range(rounds))


def compare_host(ours: Work, baseline: Work, rounds: int = 5 * ROUNDS) -> Comparison:
    """The same for the time that the CPU spends in a call, without waiting for the GPU."""
    pairs = [(_host_ms(ours), _host_ms(baseline)) for _ in range(rounds)]
    ours_ms, baseline_ms = (statistics.median(times) for times in zip(*pairs, strict=True))
    return Comparison(ours_ms, baseline_ms, statistics.median(b / a for a, b in pairs))


def _calls_per_slot(work: Work, flush: torch.Tensor) -> int:
    work()  # Compiles and loads.
    return max(1, round(SLOT_MS / (_median_ms(work, 3, flush) + _FLUSH_MS)))


def _median_ms(work: Work, calls: int, flush: torch.Tensor) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in events:
        flush.zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def _host_ms(work: Work) -> float:
    calls = 200  # Too few to fill the launch queue, which would block the host.
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) * 1e3 / calls
