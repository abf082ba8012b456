"""Times a function against the reference. Each pair of calls has new values, and is checked."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
from typing import NamedTuple

import torch

from vortex_kernels import timing
from vortex_kernels.checking.outcome import Outcome
from vortex_kernels.checking.referee import Function, Referee, Verdict

ROUND_SECONDS = 0.04
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 3.0  # Slow calls stop early.


class Race(NamedTuple):
    """The milliseconds of one call in each round, and the verdict with what timing has found."""

    ours: list[float]
    theirs: list[float]
    verdict: Verdict


def race(referee: Referee, function: Function, verdict: Verdict) -> Race:
    """Times a function that has been judged. The two take turns at going first."""
    on_gpu = referee.workspace.gpu is not None
    flush = timing.l2_flush() if on_gpu else None
    referee.workspace.restore()
    turns, started = itertools.cycle([(0, 1), (1, 0)]), time.perf_counter()
    rounds: list[list[float]] = []
    while len(rounds) < timing.ROUNDS:
        times: tuple[list[float], ...] = [], []
        round_ends = time.perf_counter() + ROUND_SECONDS
        while not times[0] or time.perf_counter() < round_ends:
            change = {} if verdict.doubt else referee.unseen()
            outcomes: dict[int, Outcome] = {}
            for side in next(turns):
                if not outcomes or referee.written or verdict.written:
                    referee.workspace.restore({*referee.written, *verdict.written}, change)
                each = function, referee.reference
                ms, outcomes[side] = _timed(referee, each[side], flush, verdict.is_unsettled)
                times[side].append(ms)
            if not verdict.finding.problems:
                found = referee.compare(outcomes.pop(0), outcomes.pop(1), change)
                if found.problems:
                    verdict = referee.explain(verdict, function, found, change)
                    referee.workspace.restore()
                    if not verdict.finding.problems:  # Then only the given values can be trusted.
                        return race(referee, function, verdict)
        rounds.append(list(map(statistics.median, times)))
        if len(rounds) >= _FEWEST_ROUNDS and time.perf_counter() > started + _ENOUGH_SECONDS:
            break
    return Race([ours for ours, _ in rounds], [theirs for _, theirs in rounds], verdict)


def _timed(
    referee: Referee, function: Function, flush: timing.Work | None, is_unsettled: bool
) -> tuple[float, Outcome]:
    """Returns a call's milliseconds and its outcome. The clock waits for an unsettled one."""
    workspace = referee.workspace
    referee.put_back()
    workspace.seed()
    if flush:
        flush()
    if is_unsettled or not flush:
        workspace.synchronize()
        started = time.perf_counter()
        with workspace.settling() if is_unsettled else contextlib.nullcontext():
            result = function(*workspace.arguments)
        workspace.synchronize()
        return (time.perf_counter() - started) * 1e3, referee.snapshot(result)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    result = function(*workspace.arguments)
    end.record()
    outcome = referee.snapshot(result)
    end.synchronize()
    return start.elapsed_time(end), outcome
