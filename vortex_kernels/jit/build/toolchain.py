"""Finds nvcc, the host compiler and ninja, and says what to do when one is missing."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import ninja
import torch

from vortex_kernels.errors import CompileError

# vortex/tma.cuh needs 12.5, and torch 2.11 is built for 12.6 and later.
_OLDEST = (12, 6)
_SYSTEM_NVCC = Path("/usr/local/cuda/bin/nvcc")
_GET_NVCC = (
    "Run `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm]=={version}.*'` (the `nvcc` extra), or "
    "point CUDA_HOME at a CUDA {major} toolkit."
)
TARGET_OPTION = r"--?(?:arch|gencode|gpu-architecture|gpu-code|code|generate-code)"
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
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def major(self) -> int:
        return self.release[0]

    def library_folders(self) -> list[Path]:
        places = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu")
        return [folder for place in places for folder in self.home.glob(place)]

    def cudart(self) -> Path:
        """The runtime library. NVIDIA's wheels hold it under its versioned name only."""
        for folder in self.library_folders():
            for path in folder.glob(f"libcudart.so.{self.major}"):
                return path
        raise CompileError(f"{self.home} has no libcudart.so.{self.major}. {_remedy()}")


def torch_cuda_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def cuda_major() -> int:
    """The major version that binaries are built for: torch's, or else the toolkit's."""
    return torch_cuda_major() or find_toolkit().major


def target_flag(arch: str) -> str:
    return f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"


def with_own_features(arch: str) -> str:
    """Returns the target that has all of a GPU's features, such as Blackwell's `tcgen05`."""
    return f"{arch}a" if re.fullmatch(r"sm_\d{3}", arch) else arch


def has_line_info(flags: Iterable[str]) -> bool:
    words = " ".join([*flags, *added_flags()]).split()
    return not {"-lineinfo", "--generate-line-info", "-G", "--device-debug"}.isdisjoint(words)


def added_flags() -> list[str]:
    """What nvcc adds to every command."""
    return [os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")]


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
    """The first toolkit that is new enough, and whose major version is that of torch's CUDA."""
    wanted = torch_cuda_major()
    problems = []
    for nvcc in candidates():
        toolkit = _ask(nvcc, fingerprint(nvcc))
        if toolkit is None:
            problems.append(f"{nvcc} does not run")
        elif wanted not in (None, toolkit.major):
            problems.append(f"{nvcc} is CUDA {toolkit.version}, but torch needs CUDA {wanted}")
        elif toolkit.release < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            problems.append(f"{nvcc} is CUDA {toolkit.version}; the oldest that works is {oldest}")
        else:
            return toolkit
    if problems:
        raise CompileError(f"{'; '.join(problems)}. {_remedy()}")
    if home := os.environ.get("CUDA_HOME"):
        raise CompileError(
            f"CUDA_HOME is {home}, which has no bin/nvcc. Point it at a CUDA toolkit, or unset it."
        )
    raise CompileError(f"nvcc was not found. {_remedy()}")


def host_commands() -> dict[str, list[str]]:
    """The commands in CXX, which links, and in CC, which nvcc calls. Both must exist."""
    commands = {}
    for variable, default in (("CXX", "c++"), ("CC", "gcc")):
        text = os.environ.get(variable) or default
        # It is either a path, spaces and all, or a command such as `ccache g++`.
        words = [text] if shutil.which(text) else shlex.split(text)
        if not (program := words and shutil.which(words[0])):
            raise CompileError(
                f"no host C++ compiler was found (looked for {text}). Install g++, for example "
                f"with `apt install g++`, or set {variable}."
            )
        commands[variable] = [os.path.abspath(program), *words[1:]]
    return commands


def find_ninja() -> Path:
    """Returns pip's ninja, which is not on PATH in a notebook or a venv that is not activated."""
    if not (found := shutil.which("ninja", path=ninja.BIN_DIR)):
        raise CompileError("ninja was not found. Run `pip install --force-reinstall ninja`.")
    return Path(found)


def _remedy() -> str:
    version = torch.version.cuda or "13"
    major = int(version.split(".")[0])
    if major < 13:
        return (
            f"Install the CUDA {version} toolkit, for example with `conda install -c conda-forge "
            f"cuda-nvcc={version}`, and point CUDA_HOME at it."
        )
    return _GET_NVCC.format(version=version, major=major)


def _behind_wrapper(path: Path) -> Path:
    """The nvcc that a link or a short shell script stands for."""
    path = path.resolve()
    with path.open("rb") as file:
        head = file.read(4096)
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
