"""Finds one of NVIDIA's tools, and runs the child process under it."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.inspection import parcel
from vortex_kernels.jit import target
from vortex_kernels.jit.build import toolchain
from vortex_kernels.jit.cache import lookup

_LAST_OUTPUT = 1000


class Ending(NamedTuple):
    """How the child ended."""

    error: str | None  # The exception, the signal or the time limit that ended the call.
    timed_out: bool
    sources: list[list[str]]  # The compiler's name, the user's name and the text of each.


def find_tool(name: str) -> str | None:
    """Returns the program: from a toolkit, from NVIDIA's wheel for it, or from PATH."""
    homes = [nvcc.parents[1] for nvcc in toolchain.candidates()]
    homes += [
        Path(entry, f"nvidia/cu{toolchain.torch_cuda_major()}") for entry in sys.path if entry
    ]
    folders = [str(home / folder) for home in homes for folder in (name, "bin")]
    return shutil.which(name, path=os.pathsep.join([*folders, os.environ.get("PATH", "")]))


@contextlib.contextmanager
def packed(
    command: str, function: Callable[..., Any], inputs: Sequence[Any], timeout: float
) -> Iterator[Path]:
    """Checks the arguments of `command`, and yields a folder that holds the call for `run`."""
    if isinstance(function, type) or not callable(function):
        raise UnsupportedInput(f"function is {function!r}; accepted: a module or a function")
    if not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise UnsupportedInput(f"timeout is {timeout!r}; accepted: a number of seconds above 0")
    target.require_gpu(command)
    with tempfile.TemporaryDirectory(
        prefix="vortex-inspect-", ignore_cleanup_errors=True
    ) as folder:
        parcel.save((function, inputs, torch.is_grad_enabled()), Path(folder, "parcel.pt"))
        yield Path(folder)


def run(tool: Sequence[str], folder: Path, mode: str, timeout: float, **variables: str) -> Ending:
    """Runs the packed call in one of child.py's modes. Nothing that it starts outlives this."""
    command = [*tool, sys.executable, "-m", "vortex_kernels.inspection.child", str(folder), mode]
    notes, output, timed_out = folder / "notes.json", folder / "output", False
    notes.write_text(json.dumps({"sources": [], "error": None, "ended": False}))
    with output.open("wb") as file:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=lookup.environment(TMPDIR=str(folder), **variables),
            start_new_session=True,
        )
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        timed_out = True
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    left = json.loads(notes.read_text())
    error = left["error"]
    if timed_out:
        error = f"it was still running after {timeout:g} s"
    elif not left["ended"]:
        last = output.read_text("utf-8", "replace")[-_LAST_OUTPUT:]
        error = f"its process ended early, with status {process.returncode}\n{last}".strip()
    return Ending(error, timed_out, left["sources"])
