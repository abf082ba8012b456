"""What an evaluation has found: as a table, and as JSON."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any, Literal

from vortex_kernels.tables import Displayed, Table

FORMAT, VERSION = "vortex_kernels.evaluation", 1
THRESHOLDS = 0.0, 0.5, 1.0, 2.0
_WIDEST_REMARK = 110

Status = Literal["correct", "wrong", "compile_error", "crashed", "timed_out"]


@dataclasses.dataclass(frozen=True)
class Result:
    """The verdict on one answer. Its numbers are None where it was not timed."""

    problem: str
    answer: str
    status: Status
    problems: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    speedup: float | None = None
    model_ms: float | None = None
    answer_ms: float | None = None
    kernels: tuple[str, ...] = ()
    allclose: bool | None = None  # Whether one run passes KernelBench's own `torch.allclose`.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Result:
        own: Any = {k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()}
        return cls(**own)


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation(Displayed):
    """The `results` of the answers that were judged, and those that an interrupt left `pending`."""

    results: tuple[Result, ...]
    pending: tuple[str, ...]
    device: str

    def fast_p(self, p: float) -> float:
        """Returns KernelBench's score: the share that is correct, with a speedup above `p`."""
        fast = [x for x in self.results if x.status == "correct" and (x.speedup or 0) > p]
        return len(fast) / max(1, len(self.results))

    def to_json(self) -> dict[str, Any]:
        scores = {f"{p:g}": self.fast_p(p) for p in THRESHOLDS}
        return {"format": FORMAT, "version": VERSION, "fast_p": scores, **dataclasses.asdict(self)}

    def _parts(self) -> list[str | Table]:
        names = _short_names(result.answer for result in self.results)
        rows = [
            (name, x.status, f"{x.speedup:.2f}x" if x.status == "correct" else "", _remark(x))
            for name, x in zip(names, self.results, strict=True)
        ]
        scores = ", ".join(f"fast_{p:g} {self.fast_p(p):.0%}" for p in THRESHOLDS)
        return [
            Table(("answer", "status", "speedup", "first problem or caution"), "<<><", rows),
            f"{len(self.results)} judged on {self.device}: {scores}",
            *[f"Interrupted, with {len(self.pending)} more to judge."] * bool(self.pending),
        ]


def _short_names(paths: Iterable[str]) -> list[str]:
    paths = list(paths)
    common = os.path.commonpath(list(map(os.path.dirname, paths))) if paths else ""
    return [os.path.relpath(path, common) for path in paths]


def _remark(result: Result) -> str:
    """Returns one printable line, as the text comes from the answer."""
    lines = (*result.problems, *result.cautions, "")[0].splitlines() or [""]
    is_build = result.status == "compile_error"
    line = next((x for x in lines if is_build and "error" in x.lower()), lines[0])
    line = "".join(x if x.isprintable() else " " for x in line)
    return line if len(line) <= _WIDEST_REMARK else f"{line[: _WIDEST_REMARK - 3]}..."
