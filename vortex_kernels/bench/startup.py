"""Times first calls, each in a new process with caches of its own."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.bench import first_call
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import timed
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build import toolchain

PEERS = {"torch": "load_inline with torch's headers", "cupy": "CuPy", "triton": "Triton"}
_CACHES = ("VORTEX_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUPY_CACHE_DIR", "TRITON_CACHE_DIR")


def cold_concat(name: str, ceilings: Ceilings) -> Result:
    ours, plain = (_cold_and_warm(each)[0]["first_ms"] for each in ("concat", "torch"))
    return Result(name, PEERS["torch"], ours, plain, plain / ours)


def warm_load(operation: str, name: str, ceilings: Ceilings) -> Result:
    cold, warm = (run["first_ms"] for run in _cold_and_warm(operation))
    return Result(name, "cold compile", warm, cold, cold / warm)


def against_peer(loader: str, stage: str, peer: str, name: str, ceilings: Ceilings) -> Result:
    """One small kernel, through one of our loaders and through another."""
    if importlib.util.find_spec(peer) is None:
        raise UnsupportedInput(f"{PEERS[peer]} is not installed")
    if stage == "call":
        return timed(
            name, PEERS[peer], timing.Comparison(**_cold_and_warm(peer)[1][f"call_{loader}"])
        )
    ours, theirs = (_cold_and_warm(each)[stage == "warm"]["first_ms"] for each in (loader, peer))
    return Result(name, PEERS[peer], ours, theirs, theirs / ours)


def sixteen_candidates(name: str, ceilings: Ceilings) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        found = _run("autotune", folder)
    whole, one = found["sixteen_ms"], found["one_ms"]
    return Result(name, "one compile", whole, one, one / whole)


@functools.cache
def _cold_and_warm(operation: str) -> tuple[Any, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return _run(operation, folder), _run(operation, folder, "--warm")


def _run(operation: str, folder: str, *flags: str) -> Any:
    settings = {**dict.fromkeys(_CACHES, folder), "VORTEX_NO_COMPILE": "0"}
    settings["CUDA_CACHE_PATH"] = folder  # The driver's, which NVRTC uses too.
    if operation == "torch":
        settings["CUDA_HOME"] = str(toolchain.find_toolkit().home)
        settings["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{toolchain.find_ninja().parent}"
        settings["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    command = [sys.executable, "-m", first_call.__name__, operation, *flags]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the first call of {operation} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
