"""Builds several kernels at once, on as many cores as there is memory for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.template import Template

_KIB_PER_BUILD = 2**20


class Request(NamedTuple):
    template: Template
    arch: str
    constants: Mapping[str, Constant]


def build_all(requests: Iterable[Request]) -> list[Path]:
    """The libraries, in order. The first failure is raised, and cancels what has not started."""
    listed = list(requests)
    for request in listed:
        prelude(request.constants)  # Refuses a bad name before it can be taken for a keyword.
    with ThreadPoolExecutor(_workers()) as pool:
        return list(pool.map(lambda r: r.template.build(r.arch, **r.constants), listed))


def _workers() -> int:
    cores = len(os.sched_getaffinity(0))
    available = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
    return max(1, min(cores, int(available[1]) // _KIB_PER_BUILD)) if available else cores
