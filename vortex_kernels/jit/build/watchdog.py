"""Runs ninja, and ends it with its compilers when it runs too long or is interrupted."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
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


def run(
    command: Sequence[str], folder: Path, variables: Mapping[str, str], compiles: int
) -> tuple[int, str]:
    """Returns the exit status and the output. Raises `TimeoutError` past the time limit."""
    seconds, stop = time_limit() * compiles, _stop.get()
    deadline = time.monotonic() + seconds
    with subprocess.Popen(
        command,
        cwd=folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as ninja:
        try:
            while not (stop and stop.is_set()):
                try:
                    output = ninja.communicate(timeout=_POLL_SECONDS)[0]
                    return ninja.returncode, output.decode(errors="replace")
                except subprocess.TimeoutExpired as running:
                    if b"\nFAILED: " in (running.output or b""):  # The others may take minutes.
                        _end(ninja, folder)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"stopped after {seconds:g} s. Raise {SETTING} for more.")
            raise TimeoutError("it is no longer needed.")
        finally:
            if ninja.returncode != 0:
                _end(ninja, folder)


def _end(ninja: subprocess.Popen[bytes], folder: Path) -> None:
    """Stops ninja, and kills its compilers, which work in `folder` in process groups of their own.

    ninja alone is not enough. It passes on only its first signal and then waits, and nvcc misses
    an interrupt that comes as one of its steps ends.
    """
    ninja.terminate()
    real = os.path.realpath(folder)
    for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            group = os.getpgid(process)
            if group != os.getpgrp() and os.readlink(f"/proc/{process}/cwd") == real:
                os.killpg(group, signal.SIGKILL)
