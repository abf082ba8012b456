"""Reads the ptxas report that is kept beside each binary."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from vortex_kernels import torch_private
from vortex_kernels.jit.cache.entries import REPORT


@dataclass(frozen=True)
class Resources:
    """What one kernel uses. `symbol` is its mangled name."""

    symbol: str
    registers: int
    static_shared_bytes: int
    spilled_bytes: int

    @property
    def name(self) -> str:
        """As written in C++, without its parameters."""
        declaration = torch_private.demangle(self.symbol).replace("(anonymous namespace)::", "")
        return re.sub(r"\([^()]*\)$", "", declaration).removeprefix("void ")


def read_report(library: Path) -> str:
    return library.with_name(REPORT).read_text(encoding="utf-8", errors="replace")


def resources(library: Path) -> list[Resources]:
    return parse(read_report(library))


def parse(report: str) -> list[Resources]:
    """One record for each kernel."""
    return [
        Resources(
            symbol=section.partition("'")[0],
            registers=_number(r"Used (\d+) registers", section),
            static_shared_bytes=_number(r"(\d+) bytes smem", section),
            spilled_bytes=_number(r"(\d+) bytes spill stores", section),
        )
        for section in report.split("Compiling entry function '")[1:]
    ]


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    return int(match[1]) if match else 0
