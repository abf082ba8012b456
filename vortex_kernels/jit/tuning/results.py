"""What a tuning run found, as objects, as a table and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vortex_kernels.jit.constants import Constant, from_text, label
from vortex_kernels.jit.module import Module
from vortex_kernels.tables import Displayed, Table
from vortex_kernels.timing import Time


@dataclass(frozen=True)
class Trial:
    """One candidate. It has a `time`, or else the reason why it was `dropped`."""

    constants: Mapping[str, Constant]
    time: Time | None = None
    dropped: str | None = None
    spilled_bytes: int = 0


@dataclass(frozen=True, repr=False)
class Tuning(Displayed):
    """`constants` and `module` are the winner's. `trials` run from the fastest to the dropped."""

    name: str
    problem: str
    gpu: str
    constants: Mapping[str, Constant]
    trials: tuple[Trial, ...]
    checked: bool
    remembered: bool = False
    module: Module | None = None

    @property
    def time(self) -> Time | None:
        return next(t.time for t in self.trials if label(t.constants) == label(self.constants))

    def _parts(self) -> list[str | Table]:
        names = list({name: None for trial in self.trials for name in trial.constants})
        varying = [n for n in names if len({str(t.constants.get(n)) for t in self.trials}) > 1]
        rows = [
            (*(trial.constants.get(n, "") for n in varying), trial.time or "", self._note(trial))
            for trial in self.trials
        ]
        how = "Remembered" if self.remembered else "Measured"
        check = "" if self.checked else " No result was checked."
        return [
            f"{self.name} on {self.problem}",
            Table((*varying, "time", "note"), ">" * len(varying) + "<<", rows),
            f"{how} for {self.gpu}: {label(self.constants)}.{check}",
        ]

    def _note(self, trial: Trial) -> str:
        won = "winner" if label(trial.constants) == label(self.constants) else None
        spills = f"spills {trial.spilled_bytes} bytes" if trial.spilled_bytes else None
        return "; ".join(filter(None, [won, trial.dropped, spills]))


def to_record(tuning: Tuning) -> dict[str, Any]:
    trials = [
        dataclasses.asdict(dataclasses.replace(trial, constants={}))
        | {"constants": _as_text(trial.constants)}
        for trial in tuning.trials
    ]
    return {
        "name": tuning.name,
        "problem": tuning.problem,
        "constants": _as_text(tuning.constants),
        "checked": tuning.checked,
        "trials": trials,
    }


def from_record(record: Any, gpu: str) -> Tuning | None:
    """None for one that is damaged."""
    try:
        trials = tuple(
            Trial(
                _from_text(trial["constants"]),
                trial["time"] and Time(**{n: float(ms) for n, ms in trial["time"].items()}),
                trial["dropped"] and str(trial["dropped"]),
                int(trial["spilled_bytes"]),
            )
            for trial in record["trials"]
        )
        winner = _from_text(record["constants"])
        tuning = Tuning(
            record["name"], record["problem"], gpu, winner, trials, record["checked"], True
        )
        return tuning if tuning.time else None
    except (KeyError, TypeError, ValueError, AttributeError, StopIteration):
        return None


def _as_text(constants: Mapping[str, Constant]) -> dict[str, str]:
    """JSON has no dtype, no NaN and, for many readers, no 64-bit integer."""
    return {name: str(value) for name, value in constants.items()}


def _from_text(texts: Mapping[str, str]) -> dict[str, Constant]:
    return {name: from_text(name, text) for name, text in texts.items()}
