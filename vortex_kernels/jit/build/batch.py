"""Builds several kernels at once, on as many cores as there is memory for."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from vortex_kernels.errors import CompileError
from vortex_kernels.jit.build import watchdog
from vortex_kernels.jit.cache import lookup
from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.template import Template

_BYTES_PER_BUILD = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_BAR_WIDTH = 24
_REDRAW_SECONDS = 0.2


class Request(NamedTuple):
    template: Template
    arch: str
    constants: Mapping[str, Constant]


def build_all(requests: Iterable[Request]) -> list[Path]:
    """The libraries, in order. The first failure is raised, and ends the other builds."""
    return [outcome for outcome in _build(list(requests), False) if isinstance(outcome, Path)]


def try_all(requests: Iterable[Request]) -> list[Path | CompileError]:
    """The same, but where the compiler refuses a source, its error takes the library's place."""
    return _build(list(requests), True)


def _build(requests: list[Request], keep_going: bool) -> list[Path | CompileError]:
    for request in requests:
        prelude(request.constants)  # Refuses a bad name before it can be taken for a keyword.

    def build(request: Request) -> Path | CompileError:
        try:
            with lookup.quietly(), watchdog.until(stop):
                return request.template.build(request.arch, **request.constants)
        except CompileError as error:
            if keep_going and error.log:
                return error
            raise

    stop = threading.Event()
    pool, progress = ThreadPoolExecutor(workers()), _Progress(len(requests))
    try:
        futures = [pool.submit(build, request) for request in requests]
        pending = set(futures)
        while pending:
            done, pending = wait(pending, _REDRAW_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            progress.show(len(futures) - len(pending))
        return [future.result() for future in futures]
    finally:
        stop.set()
        progress.close()
        pool.shutdown(cancel_futures=True)


def workers() -> int:
    """Within the machine's limits, a container's, and torch's MAX_JOBS."""
    limits: list[float] = [len(os.sched_getaffinity(0))]
    if jobs := re.fullmatch(r"[0-9]+", os.environ.get("MAX_JOBS", "")):
        limits.append(int(jobs[0]))
    if quota := re.match(r"(\d+) (\d+)", _read(_CGROUP / "cpu.max")):
        limits.append(math.ceil(int(quota[1]) / int(quota[2])))
    if free := re.search(r"MemAvailable: +(\d+)", _read(Path("/proc/meminfo"))):
        limits.append(int(free[1]) * 1024 / _BYTES_PER_BUILD)
    if allowed := re.match(r"\d+", _read(_CGROUP / "memory.max")):
        used = re.search(r"^anon (\d+)", _read(_CGROUP / "memory.stat"), re.MULTILINE)
        limits.append((int(allowed[0]) - int(used[1] if used else 0)) / _BYTES_PER_BUILD)
    return max(1, int(min(limits)))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


class _Progress:
    """A bar on stderr. A log gets only its last state, and cache hits alone draw none."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._started = time.perf_counter()
        self._live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        self._line = ""

    def show(self, done: int) -> None:
        if done == self._total and not self._line:
            return
        bar = "#" * (_BAR_WIDTH * done // max(1, self._total))
        seconds = time.perf_counter() - self._started
        self._line = (
            f"vortex_kernels: building [{bar:<{_BAR_WIDTH}}] {done}/{self._total}, {seconds:.1f} s"
        )
        if self._live:
            print(f"\r{self._line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._line:
            print("" if self._live else self._line, file=sys.stderr, flush=True)
