"""Picks out of the compiler's output what a user needs to read."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

FULL_DISK = "the disk that holds the temporary folder is full. Free some space, or set TMPDIR."
GET_CUTLASS = (
    "For CUTLASS and CuTe, run `pip install nvidia-cutlass` (the `cutlass` extra). Then give a "
    'template libraries=["cutlass"], and a cell -lcutlass.'
)

_DIAGNOSTIC_LINES = 16
# Less than the preprocessed text of any source takes.
_NEARLY_FULL_BYTES = 2**20
_NOISE = re.compile(
    r"^\s*$|ptxas info|bytes stack frame|detected in the compilation of"
    r"|^(In file included|\s+) from .*:\d+[,:]$"
)
_WARNING = re.compile(r"^(?:(.+?)(?:\(\d+\)|:\d+:\d+): |ptxas )warning\b.*", re.MULTILINE)


def summary(log: str, everything: str, folder: Path) -> str:
    """Returns why a build in `folder` failed. `everything` also has ninja's own words."""
    # A tool that could not write its output may not have been able to say so either.
    if shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES or re.search(
        "No space left on device|Disk quota exceeded", everything
    ):
        return FULL_DISK
    killed = r"^Killed|signal 9\b|Killed signal|code=137\]|[Oo]ut of memory|std::bad_alloc"
    if re.search(killed, everything, re.MULTILINE):
        return (
            "the compiler was killed, most likely for lack of memory. "
            "Free some memory, or run fewer builds at once."
        )
    if "Unsupported gpu architecture" in log:
        return (
            "this nvcc does not know that architecture. sm_100 and sm_120 need CUDA 12.8 or "
            "later; install it, and point CUDA_HOME at it."
        )
    problem = re.compile(r"\berror\b|\bfatal\b|undefined reference|ld: cannot|multiple definition")
    lines = [line for line in log.splitlines() if not _NOISE.search(line)]
    for at, line in enumerate(lines):
        if problem.search(line):
            remedy = [GET_CUTLASS] if re.search(r"\bcut(e|lass)/.*No such file", line) else []
            return "\n" + "\n".join(lines[at : at + _DIAGNOSTIC_LINES] + remedy)
    return "\n" + "\n".join(everything.strip().splitlines()[-_DIAGNOSTIC_LINES:])


def warnings(log: str) -> list[str]:
    """One line for each. The passes for the host and for the GPU may both give the same."""
    found = (match[0] for match in _WARNING.finditer(log) if match[1] != "bindings")
    return list(dict.fromkeys(found))
