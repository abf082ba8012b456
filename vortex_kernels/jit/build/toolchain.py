"""Finds nvcc, the host compiler and ninja, and says what to do when one is missing."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from vortex_kernels.errors import CompileError

_SYSTEM_NVCC = Path("/usr/local/cuda/bin/nvcc")
_GET_NVCC = (
    "Run `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]=={version}.*'` (the `nvcc` extra), or "
    "point CUDA_HOME at a CUDA {major} toolkit."
)
CPU_ONLY_TORCH = (
    "this is a CPU-only build of torch, so kernels can be built but not loaded. "
    "Install a CUDA build of torch."
)


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit that has answered `nvcc --version`."""

    nvcc: Path
    version: str

    @property
    def home(self) -> Path:
        return self.nvcc.parents[1]

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    def cudart(self) -> Path:
        """The runtime library. NVIDIA's wheels hold it under its versioned name only."""
        for folder in ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu"):
            for path in self.home.glob(f"{folder}/libcudart.so.{self.major}"):
                return path
        raise CompileError(f"{self.home} has no libcudart.so.{self.major}. {_remedy()}")


def torch_cuda_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def cuda_major() -> int:
    """The major version that binaries are built for: torch's, or else the toolkit's."""
    return torch_cuda_major() or find_toolkit().major


def candidates() -> list[Path]:
    """Every nvcc in order of preference, found without running one."""
    if home := os.environ.get("CUDA_HOME"):
        paths = [Path(home, "bin", "nvcc")]
    else:
        wheel = f"nvidia/cu{torch_cuda_major() or 13}/bin/nvcc"
        on_path = shutil.which("nvcc")
        paths = [Path(entry, wheel) for entry in sys.path if entry]
        paths += [Path(on_path), _SYSTEM_NVCC] if on_path else [_SYSTEM_NVCC]
    return list(dict.fromkeys(_behind_wrapper(path) for path in paths if os.path.isfile(path)))


def fingerprint(nvcc: Path) -> str | None:
    """Tells one nvcc build from another without running it, wherever it has been copied."""
    try:
        with nvcc.open("rb") as file:
            head = file.read(1 << 16)
        size = nvcc.stat().st_size
    except OSError:
        return None
    return f"{size}-{hashlib.sha256(head).hexdigest()[:16]}" if head[:4] == b"\x7fELF" else None


def find_toolkit() -> Toolkit:
    """The first toolkit whose major version is that of torch's CUDA."""
    wanted = torch_cuda_major()
    problems = []
    for nvcc in candidates():
        toolkit = _ask(nvcc, fingerprint(nvcc))
        if toolkit is None:
            problems.append(f"{nvcc} does not run")
        elif wanted in (None, toolkit.major):
            return toolkit
        else:
            problems.append(f"{nvcc} is CUDA {toolkit.version}, but torch needs CUDA {wanted}")
    if problems:
        raise CompileError(f"{'; '.join(problems)}. {_remedy()}")
    if home := os.environ.get("CUDA_HOME"):
        raise CompileError(
            f"CUDA_HOME is {home}, which has no bin/nvcc. Point it at a CUDA toolkit, or unset it."
        )
    raise CompileError(f"nvcc was not found. {_remedy()}")


def find_host_compiler() -> Path:
    """The C++ compiler that torch will call."""
    name = os.environ.get("CXX") or "c++"
    found = shutil.which(name.split()[0])
    if found is None or not (os.environ.get("CC") or shutil.which("gcc")):
        raise CompileError(
            f"no host C++ compiler was found (looked for {name} and gcc). "
            "Install g++, for example with `apt install g++`."
        )
    return Path(found)


def find_ninja() -> Path:
    """Ninja, which is not on PATH in a notebook kernel or a venv that was never activated."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = (BIN_DIR and shutil.which("ninja", path=BIN_DIR)) or shutil.which("ninja")
    if not found:
        raise CompileError("ninja was not found. Run `pip install ninja`.")
    return Path(found)


def _remedy() -> str:
    version = torch.version.cuda or "13"
    major = int(version.split(".")[0])
    if major < 13:
        return f"Install the CUDA {major} toolkit and point CUDA_HOME at it."
    return _GET_NVCC.format(version=version, major=major)


def _behind_wrapper(path: Path) -> Path:
    """The nvcc that a link or a short shell script stands for."""
    path = path.resolve()
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError:
        return path
    target = re.search(rb"""\bexec\s+["']?(/[^\s"']+/nvcc)\b""", head)
    if head.startswith(b"#!") and target and os.path.isfile(target[1]):
        return Path(os.fsdecode(target[1])).resolve()
    return path


@functools.cache
def _ask(nvcc: Path, known_as: str | None) -> Toolkit | None:
    """`known_as` only keys the memo, so that an upgrade in place is asked again."""
    version = re.search(r"\bV(\d+\.\d+\.\d+)", _output_of(nvcc, "--version"))
    if version is None:
        return None
    if known_as is None:  # A script that could not be read through: let nvcc say where it lives.
        steps = _output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        if here := re.search(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE):
            nvcc = Path(here[1], "nvcc")
    return Toolkit(nvcc, version[1])


def _output_of(program: Path, *arguments: str) -> str:
    try:
        done = subprocess.run([program, *arguments], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout + done.stderr)
