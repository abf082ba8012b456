"""Finds the answers that the user means, and the problem of each."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vortex_kernels.errors import UnsupportedInput

StrPath = str | os.PathLike[str]

# KernelBench's own name for an answer.
_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_")


def pairs(problems: StrPath, answers: Sequence[StrPath]) -> list[tuple[Path, Path]]:
    """Returns each answer's file after its problem's. Any of the paths may be a folder."""
    known = _files(problems)
    found = list(dict.fromkeys(file for path in answers for file in _files(path)))
    if not found:
        raise UnsupportedInput("answers is empty; accepted: one file or folder, or several")
    if not Path(problems).expanduser().is_dir():
        named = {Path(path).expanduser().absolute() for path in answers}
        return [(known[0], x) for x in found if x != known[0] or x in named or len(found) == 1]
    return [(_problem_of(answer, known), answer) for answer in found]


def _files(path: StrPath) -> list[Path]:
    """Returns the file, or the Python files under the folder, with numbers in their order."""
    path = Path(path).expanduser().absolute()
    if path.is_file():
        return [path]
    below = [x for x in path.rglob("*.py") if x.is_file()]
    files = [x for x in below if not re.search(r"(^|/)(\.|__)", str(x.relative_to(path)))]
    if not files:
        raise UnsupportedInput(f"{path} is neither a file nor a folder with Python files in it")
    return sorted(files, key=lambda x: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(x)))


def _problem_of(answer: Path, problems: list[Path]) -> Path:
    names = answer.stem, answer.parent.name
    found = [x for x in problems if x == answer] or [x for x in problems if x.stem in names]
    if not found and (sample := _SAMPLE.match(answer.name)):
        other_level = re.compile(rf"level_?(?!{sample[1]}$)\d+")
        found = [x for x in problems if _number(x.stem) == int(sample[2])]
        found = [x for x in found if not other_level.fullmatch(x.parent.name)]
    elif not found:
        number = next((x for x in map(_number, names) if x is not None), None)
        found = [x for x in problems if number is not None and _number(x.stem) == number]
    if len(found) != 1:
        raise UnsupportedInput(
            f"{answer} fits {len(found)} problems; accepted: an answer or its folder named as one "
            "problem is or starting with its number, or level_L_problem_N_*.py"
        )
    return found[0]


def _number(name: str) -> int | None:
    digits = re.match(r"[0-9]+(?![^\W_])", name)
    return int(digits[0]) if digits else None
