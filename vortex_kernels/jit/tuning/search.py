"""Builds, checks and times candidates."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels import timing
from vortex_kernels.checking import Referee, Workspace
from vortex_kernels.checking.workspace import Copy
from vortex_kernels.errors import CompileError, UnsupportedInput, WrongResult
from vortex_kernels.jit import batch, report
from vortex_kernels.jit.constants import Constant, label
from vortex_kernels.jit.tuning.results import Trial

_ROUNDS = 5
_SLOT_MS = 3.0
_REASONS_SHOWN = 8


class Candidate(NamedTuple):
    """Once `builds` are in the cache, `load` returns the function to call on the inputs."""

    constants: Mapping[str, Constant]
    builds: Sequence[batch.Request]
    load: Callable[[], Callable[..., Any]]


def search(
    candidates: Sequence[Candidate], workspace: Workspace, referee: Referee | None
) -> tuple[Trial, ...]:
    """The trials, fastest first. At least one has a time. Use it inside `workspace.entered()`."""
    requests = {r.identity: r for candidate in candidates for r in candidate.builds}
    built = dict(zip(requests, batch.try_all(requests.values()), strict=True))
    trials, functions, written = [], {}, set[Copy]()
    errors: list[Exception] = []
    for index, candidate in enumerate(candidates):
        outcomes = [built[request.identity] for request in candidate.builds]
        trial = Trial(candidate.constants, spilled_bytes=_spilled(outcomes))
        try:
            for outcome in outcomes:
                if isinstance(outcome, CompileError):
                    raise outcome
            function = candidate.load()
            written.update(try_out(candidate, function, workspace, referee))
            functions[index] = function
        except BrokenContext:
            raise
        except Exception as error:
            errors.append(error)
            trial = dataclasses.replace(trial, dropped=_reason(error))
        trials.append(trial)
    if not functions:
        raise _none_left(trials, errors) from errors[0]

    workspace.restore()
    reset = functools.partial(workspace.restore, written)
    works = [functools.partial(each, *workspace.arguments) for each in functions.values()]
    times = timing.race(works, _ROUNDS, reset, workspace.gpu is not None, _SLOT_MS)
    for index, rounds in zip(functions, times, strict=True):
        trials[index] = dataclasses.replace(trials[index], time=timing.Time.of(rounds))
    # The winner must still be right, after all the calls that were timed.
    for index in sorted(functions, key=lambda index: _median(trials[index])):
        try:
            try_out(candidates[index], functions[index], workspace, referee)
        except WrongResult as error:
            errors.append(error)
            trials[index] = dataclasses.replace(trials[index], time=None, dropped=_reason(error))
        else:
            return tuple(sorted(trials, key=_median))
    raise _none_left(trials, errors) from errors[0]


def _median(trial: Trial) -> float:
    return trial.time.median if trial.time else math.inf


class BrokenContext(RuntimeError):
    """After a bad address or a device-side assert, CUDA refuses all further work."""


def try_out(
    candidate: Candidate,
    function: Callable[..., Any],
    workspace: Workspace,
    referee: Referee | None,
) -> Sequence[Copy]:
    """Returns the inputs that it writes, or raises why it must be dropped."""
    try:
        if referee is None:
            return workspace.run_watched(function)[1]
        verdict = referee.judge(function)
    except Exception as error:
        if workspace.gpu is not None:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise BrokenContext(
                    f"the candidate {label(candidate.constants)} crashed on the GPU, and CUDA "
                    "cannot go on in this process. Fix it or leave it out, and restart Python."
                ) from error
        raise
    if verdict.finding.problems:
        raise WrongResult("; ".join(verdict.finding.problems))
    return verdict.written


def _spilled(outcomes: Sequence[Path | CompileError]) -> int:
    libraries = (outcome for outcome in outcomes if isinstance(outcome, Path))
    return sum(kernel.spilled_bytes for each in libraries for kernel in report.resources(each))


def _reason(error: Exception) -> str:
    first, *rest = str(error).splitlines() or [""]
    if isinstance(error, CompileError):
        diagnostics = (line for line in rest if re.search(r"\berror\b", line))
        return f"does not compile: {next(diagnostics, first).strip()}"
    if isinstance(error, WrongResult):
        return f"disagrees: {first}"
    return f"does not run: {type(error).__name__}: {first}"


def _none_left(trials: Sequence[Trial], errors: Sequence[Exception]) -> Exception:
    reasons = [f"  {label(trial.constants)} {trial.dropped}" for trial in trials[:_REASONS_SHOWN]]
    message = "\n".join([f"all {len(trials)} candidates were dropped:", *reasons])
    if all(isinstance(error, CompileError) for error in errors):
        return CompileError(message, getattr(errors[0], "log", None))
    return UnsupportedInput(message)
