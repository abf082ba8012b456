"""Ends a build's processes when it runs too long, or is interrupted.

torch waits for ninja with no time limit, and on an interrupt kills ninja but not the compiler. The
processes are known by their working folder, which is private to the build.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from vortex_kernels.errors import UnsupportedInput

SETTING = "VORTEX_COMPILE_TIMEOUT"
_DEFAULT_SECONDS = 600
_POLL_SECONDS = 0.05

_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)


def time_limit() -> float:
    text = os.environ.get(SETTING) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UnsupportedInput(f"{SETTING} is {text!r}; accepted: a number of seconds above 0")
    return seconds


@contextlib.contextmanager
def until(stop: threading.Event) -> Iterator[None]:
    """Lets another thread end this one's builds. Only the main thread hears of an interrupt."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


@contextlib.contextmanager
def watching(folder: Path, seconds: float) -> Iterator[threading.Event]:
    """Yields an event that is set if the time ran out."""
    ended, expired = threading.Event(), threading.Event()
    deadline, stop = time.monotonic() + seconds, _stop.get()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):  # After a kill, the next process may still start.
            if time.monotonic() > deadline:
                expired.set()
            if expired.is_set() or (stop and stop.is_set()):
                _kill_processes_in(folder)

    thread = threading.Thread(target=watch, name="vortex-build-watchdog", daemon=True)
    thread.start()
    try:
        yield expired
    except BaseException:
        _kill_processes_in(folder)
        raise
    finally:
        ended.set()
        thread.join()


def _kill_processes_in(folder: Path) -> None:
    real = os.path.realpath(folder)
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            if os.readlink(f"/proc/{process}/cwd") == real:
                os.kill(int(process), signal.SIGKILL)
