"""Checks and times a `ModelNew` against its `Model`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.checking import cautions, stopwatch, weights
from vortex_kernels.checking.distance import Tolerances
from vortex_kernels.checking.referee import Function, Referee, Verdict
from vortex_kernels.checking.training import Training
from vortex_kernels.checking.workspace import Inputs, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.tables import Displayed, Table

_DRAWS = 3  # A function that draws the inputs is called so often.
_NAMES_SHOWN = 4


@dataclass(frozen=True, repr=False)
class ModelComparison(Displayed):
    """What `compare` found. It is true if `model_new` is right."""

    problems: tuple[str, ...]
    max_error: float
    relative_error: float
    model_time: timing.Time
    model_new_time: timing.Time
    speedup: float
    device: str
    cautions: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def _parts(self) -> list[str | Table]:
        rows: list[tuple[str, object]] = [
            ("largest error", f"{self.max_error:.3g}"),
            ("relative L2 error", f"{self.relative_error:.3g}"),
        ]
        if not math.isnan(self.speedup):
            speedup = f"{self.speedup:.2f}x" + ("" if self.ok else ", of a wrong result")
            rows += [("model", self.model_time), ("model_new", self.model_new_time)]
            rows += [("speedup", speedup)]
        rows += [("kernels", _listed(self.kernels))] if self.kernels else []
        verdict = [f"WRONG: {x}." for x in self.problems] or ["model_new matches model."]
        verdict += [f"Caution: {x}." for x in self.cautions if x not in self.problems]
        return [*verdict, Table(("measure", f"on {self.device}"), "<<", rows)]


def compare(
    model: Callable[..., Any],
    model_new: Callable[..., Any],
    inputs: Inputs | Callable[[], Inputs],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    backward: bool = False,
    strict: bool = False,
) -> ModelComparison:
    """Checks `model_new(*inputs)` against `model(*inputs)`, and times the two in turn.

    Both run many times, on guarded copies of `inputs` and on new values like them. Every call that
    is timed is checked. What is wrong only on other kinds of inputs or weights is a caution.

    Args:
        inputs: The arguments, or a function that draws them. Then three draws are checked.
        rtol: An element may be off by `atol + rtol * abs(expected)`. Defaults to 1e-4 for float32,
            1e-2 for 16 bits, and 0 for integers.
        atol: Defaults to the same figure times the largest expected value. The error's norm must
            then be within `rtol` too.
        backward: Also check and time the gradients, of the inputs and of the parameters.
        strict: Count each caution as a problem.
    """
    for name, function in (("model", model), ("model_new", model_new)):
        if isinstance(function, type) or not callable(function):
            raise UnsupportedInput(f"{name} is {function!r}; accepted: a module or a function")
    for name, value in (("backward", backward), ("strict", strict)):
        if not isinstance(value, bool):
            raise UnsupportedInput(f"{name} is {value!r}; accepted: True or False")
    tolerances, theirs, ours = Tolerances(rtol, atol), weights.of(model), weights.of(model_new)

    @contextlib.contextmanager
    def contest() -> Iterator[tuple[Referee, Function]]:
        """Yields a referee on one draw of the inputs, and the function for it to judge."""
        workspace = Workspace(inputs() if callable(inputs) else inputs)
        reference, function, state = model, model_new, weights.State(model, model_new)
        try:
            with workspace.entered():
                if backward:
                    training = Training(model, workspace)
                    reference = training.step_of(model, theirs)
                    function = training.step_of(
                        model_new, theirs | weights.counterparts(theirs, ours)
                    )
                yield Referee(reference, workspace, tolerances, True, state), function
        finally:
            with contextlib.suppress(torch.AcceleratorError):  # Let the first error be seen.
                state.restore()

    for _ in range(_DRAWS - 1 if callable(inputs) else 0):
        with contest() as (referee, function):
            if (verdict := referee.judge_once(function)).finding.problems:
                verdict = verdict if verdict.overruns else referee.judge(function, verdict)
                return _concluded(referee, function, verdict, theirs, ours, strict)
        del referee, function, verdict  # Inputs can fill most of the memory.
    with contest() as (referee, function):
        return _concluded(referee, function, referee.judge(function), theirs, ours, strict)


def _concluded(
    referee: Referee,
    function: Function,
    verdict: Verdict,
    theirs: weights.Named,
    ours: weights.Named,
    strict: bool,
) -> ModelComparison:
    """Times a function that has been judged, and says what else there is to say of it."""
    new = old = [math.nan]
    if not verdict.overruns:
        new, old, verdict = stopwatch.race(referee, function, verdict)
    problems, max_error, relative_error = verdict.finding
    doubts: tuple[str, ...] = ()
    if not problems:
        doubts = tuple(cautions.about(referee, function, verdict, theirs, ours))
    else:
        referee.state.restore()
        if different := weights.differences(theirs, ours):
            hint = "seed both alike, or call load_state_dict"
            problems += (f"the weights differ from the model's in {_listed(different)}: {hint}",)
    gpu = referee.workspace.gpu
    return ModelComparison(
        problems=problems + doubts * strict,
        max_error=max_error,
        relative_error=relative_error,
        model_time=timing.Time.of(old),
        model_new_time=timing.Time.of(new),
        speedup=timing.Comparison.of(new, old).speedup,
        device="the CPU" if gpu is None else torch.cuda.get_device_name(gpu),
        cautions=doubts,
        kernels=verdict.on_gpu.kernels if verdict.on_gpu else (),
    )


def _listed(names: tuple[str, ...] | list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
