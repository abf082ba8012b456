"""Times pieces of work against each other, on a card whose clock moves with its power draw."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Work = Callable[[], object]

ROUNDS = 9
SLOT_MS = 12.0
# Several times any L2, and long enough to clear that the host stays ahead of the GPU.
_FLUSH_BYTES = 256 * 2**20
_FLUSH_MS = 0.1


@dataclass(frozen=True)
class Time:
    """The time of one call in milliseconds: the median, the best and the worst of the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: Sequence[float]) -> Time:
        return cls(statistics.median(rounds), min(rounds), max(rounds))

    def __str__(self) -> str:
        return f"{duration(self.median)} ({duration(self.low)} to {duration(self.high)})"


@dataclass(frozen=True)
class Comparison:
    """Median times of one call, and the median over rounds of baseline time / our time."""

    ours_ms: float
    baseline_ms: float
    speedup: float

    @classmethod
    def of(cls, ours: Sequence[float], baseline: Sequence[float]) -> Comparison:
        speedup = statistics.median(b / a for a, b in zip(ours, baseline, strict=True))
        return cls(statistics.median(ours), statistics.median(baseline), speedup)


def duration(ms: float) -> str:
    if ms < 1:
        return f"{ms * 1e3:.1f} us"
    return f"{ms:.2f} ms" if ms < 1000 else f"{ms / 1e3:.2f} s"


def l2_flush() -> Work:
    """Returns what clears the current GPU's L2 cache."""
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda").zero_


def race(
    works: Sequence[Work],
    rounds: int = ROUNDS,
    reset: Work | None = None,
    on_gpu: bool = True,
    slot_ms: float = SLOT_MS,
) -> list[list[float]]:
    """For each work, the milliseconds of one call in each round.

    A round goes through the works and back, as in A B B A, so that drift hits them all alike.
    Before each call, `reset` runs and L2 is flushed, and neither is timed.
    """
    flush = l2_flush() if on_gpu else None

    def prepare() -> None:
        if reset:
            reset()
        if flush:
            flush()

    def median_ms(work: Work, calls: int) -> float:
        return statistics.median((_gpu_ms if on_gpu else _cpu_ms)(work, calls, prepare))

    slots = []
    for work in works:
        median_ms(work, 1)  # Compiles and loads.
        slots.append((work, max(1, round(slot_ms / (median_ms(work, 3) + _FLUSH_MS)))))
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        there = [median_ms(*slot) for slot in slots]
        back = [median_ms(*slot) for slot in reversed(slots)]
        for own, first, second in zip(times, there, reversed(back), strict=True):
            own.append((first + second) / 2)
    return times


def compare(ours: Work, baseline: Work, rounds: int = ROUNDS) -> Comparison:
    return Comparison.of(*race([ours, baseline], rounds))


def device_ms(work: Work, rounds: int = ROUNDS) -> float:
    """The median time of one call, with no baseline."""
    return statistics.median(race([work], -(-rounds // 2))[0])


def compare_host(ours: Work, baseline: Work, rounds: int = 5 * ROUNDS) -> Comparison:
    """The same for the time that the CPU spends in a call, without waiting for the GPU."""
    pairs = [(_host_ms(ours), _host_ms(baseline)) for _ in range(rounds)]
    return Comparison.of(*zip(*pairs, strict=True))


def _gpu_ms(work: Work, calls: int, prepare: Work) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in events:
        prepare()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _cpu_ms(work: Work, calls: int, prepare: Work) -> list[float]:
    times = []
    for _ in range(calls):
        prepare()
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():  # Work on CPU inputs may still use a GPU.
            torch.cuda.synchronize()
        times.append((time.perf_counter() - started) * 1e3)
    return times


def _host_ms(work: Work) -> float:
    calls = 200  # Too few to fill the launch queue, which would block the host.
    work()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) * 1e3 / calls
