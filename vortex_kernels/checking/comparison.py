"""Checks and times a `ModelNew` against its `Model`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.checking.referee import Referee
from vortex_kernels.checking.workspace import Inputs, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.tables import Displayed, Table


@dataclass(frozen=True, repr=False)
class ModelComparison(Displayed):
    """True if `model_new` is right. The errors are those of its worst tensor."""

    problems: tuple[str, ...]
    max_error: float
    relative_error: float
    model_time: timing.Time
    model_new_time: timing.Time
    speedup: float
    device: str

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def _parts(self) -> list[str | Table]:
        rows = [
            ("largest error", f"{self.max_error:.3g}"),
            ("relative L2 error", f"{self.relative_error:.3g}"),
            ("model", self.model_time),
            ("model_new", self.model_new_time),
            ("speedup", f"{self.speedup:.2f}x" + ("" if self.ok else ", of a wrong result")),
        ]
        verdict = [f"WRONG: {problem}." for problem in self.problems] or [
            "model_new matches model."
        ]
        return [*verdict, Table(("measure", f"on {self.device}"), "<<", rows)]


def compare(
    model: Callable[..., Any],
    model_new: Callable[..., Any],
    inputs: Inputs,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> ModelComparison:
    """Checks `model_new(*inputs)` against `model(*inputs)`, and times the two in turn.

    Both run many times, without gradients, on copies of `inputs`. It is a problem if `model_new`
    differs, leaves part of its output unwritten, or changes an input that `model` does not.

    Args:
        rtol: An element may be off by `atol + rtol * abs(expected)`. Defaults to 1e-4 for float32,
            1e-2 for 16 bits, and 0 for integers.
        atol: Defaults to the same figure times the largest expected value.
    """
    for name, function in (("model", model), ("model_new", model_new)):
        if isinstance(function, type) or not callable(function):
            raise UnsupportedInput(f"{name} is {function!r}; accepted: a module or a function")
    workspace = Workspace(inputs)
    with workspace.entered():
        referee = Referee(model, workspace, rtol, atol, drop_in=True)
        verdict = referee.judge(model_new)
        workspace.restore()
        new, old = timing.race(
            [functools.partial(each, *workspace.arguments) for each in (model_new, model)],
            reset=functools.partial(workspace.restore, {*referee.written, *verdict.written}),
            on_gpu=workspace.gpu is not None,
        )
    return ModelComparison(
        *(verdict.problems, verdict.max_error, verdict.relative_error),
        *(timing.Time.of(old), timing.Time.of(new), timing.Comparison.of(new, old).speedup),
        device="the CPU" if workspace.gpu is None else torch.cuda.get_device_name(workspace.gpu),
    )
