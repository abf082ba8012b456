"""Builds several kernels at once, on as many cores as there is memory for."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from vortex_kernels.errors import CompileError
from vortex_kernels.jit.build import watchdog
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.cache import lookup
from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.template import Template, library_for
from vortex_kernels.log import logger

_BYTES_PER_BUILD = 2**30
_CGROUP = Path("/sys/fs/cgroup")
_BAR_DELAY_SECONDS = 0.5  # Cache hits alone draw none.
_WAKE_SECONDS = 0.1


class Request(NamedTuple):
    """`title` names it in messages, in place of its constants."""

    template: Template
    arch: str
    constants: Mapping[str, Constant]
    title: str | None = None

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.template.name, self.arch, prelude(self.constants)

    def job(self) -> Job:
        return self.template._job(self.arch, self.constants, self.title)

    def build(self) -> Path:
        return library_for(self.job())


def build_all(requests: Iterable[Request], progress: bool = True) -> list[Path]:
    """The libraries, in order. The first failure is raised, and ends the other builds.

    With `progress` there is one bar, and otherwise a line for each compile.
    """
    return [each for each in _build(list(requests), False, progress) if isinstance(each, Path)]


def try_all(requests: Iterable[Request]) -> list[Path | CompileError]:
    """The same, but where the compiler refuses a source, its error takes the library's place."""
    return _build(list(requests), True, True)


def _build(requests: list[Request], keep_going: bool, progress: bool) -> list[Path | CompileError]:
    def build(request: Request) -> Path | CompileError:
        try:
            with lookup.quietly() if progress else contextlib.nullcontext(), watchdog.until(stop):
                return request.build()
        except CompileError as error:
            if keep_going and error.log:
                return error
            raise

    stop, pool = threading.Event(), ThreadPoolExecutor(workers())
    try:
        futures = [pool.submit(build, request) for request in requests]
        finished = _as_completed(futures)
        if progress and logger.isEnabledFor(logging.INFO):
            from tqdm import tqdm  # A warm load need not pay for it.

            label = "vortex_kernels: building"
            finished = iter(
                tqdm(finished, label, len(futures), delay=_BAR_DELAY_SECONDS, unit="kernel")
            )
        for future in finished:
            future.result()
        return [future.result() for future in futures]
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _as_completed(futures: Iterable[Future[Any]]) -> Iterator[Future[Any]]:
    """It wakes often, because a signal that lands on another thread does not end a wait."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, _WAKE_SECONDS, FIRST_COMPLETED)
        yield from done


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
