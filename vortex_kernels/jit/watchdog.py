"""Ends a build's processes when it runs too long, or is interrupted.

torch waits for ninja with no time limit, and on an interrupt kills ninja but not the compiler. The
processes are known by their working folder, which is private to the build.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from vortex_kernels.errors import UnsupportedInput

SETTING = "VORTEX_COMPILE_TIMEOUT"
_DEFAULT_SECONDS = 600


def time_limit() -> float:
    text = os.environ.get(SETTING) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UnsupportedInput(f"{SETTING} is {text!r}; accepted: a number of seconds above 0")
    return min(seconds, threading.TIMEOUT_MAX)


@contextlib.contextmanager
def watching(folder: Path, seconds: float) -> Iterator[threading.Event]:
    """Yields an event that is set if the time ran out."""
    ended, expired = threading.Event(), threading.Event()

    def watch() -> None:
        pause = seconds
        while not ended.wait(pause):
            expired.set()
            _kill_processes_in(folder)
            pause = 0.05  # The next one may not have started yet.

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
