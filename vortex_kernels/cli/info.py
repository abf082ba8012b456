"""Print the GPU, driver, toolkit and cache, and how to get whatever is missing."""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import subprocess
from collections.abc import Callable

import torch

from vortex_kernels._version import __version__
from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.build import toolchain
from vortex_kernels.jit.cache import entries
from vortex_kernels.ops.attention.call import gpus

_SETTINGS = (
    "VORTEX_CACHE_DIR",
    "VORTEX_ARCH",
    "VORTEX_NO_COMPILE",
    "VORTEX_COMPILE_TIMEOUT",
    "CUDA_HOME",
)


def run(options: argparse.Namespace) -> int:
    """Exits with 1 if something stands in the way of compiling. Having no GPU does not."""
    lines: dict[str, Callable[[], object]] = {
        "package": lambda: f"vortex_kernels {__version__}, Python {platform.python_version()}",
        "torch": _torch,
        "GPU": _gpus,
        "driver": lambda: driver_version() or "none found. Install NVIDIA's driver to run kernels.",
        "target": target.current_arch,
        "toolkit": _toolkit,
        "compiler": lambda: shlex.join(toolchain.host_commands()["CXX"]),
        "ninja": toolchain.find_ninja,
        "cache": _cache,
        "settings": _settings,
    }
    status = 0
    for label, describe in lines.items():
        try:
            text = describe()
        except (CompileError, UnsupportedInput) as error:
            text, status = f"PROBLEM: {error}", 1
        print(f"{label:<10}{text}")
    return status


def driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.partition("\n")[0].strip() or None


def _torch() -> str:
    if torch.version.cuda is None:
        return f"{torch.__version__}: {toolchain.CPU_ONLY_TORCH}"
    return f"{torch.__version__}, for CUDA {torch.version.cuda}"


def _gpus() -> str:
    if not target.has_gpu():
        return (
            "none that torch can use. Kernels can be compiled, and CPU tensors run the reference."
        )
    described = []
    for index in range(torch.cuda.device_count()):
        gpu, arch = torch.cuda.get_device_properties(index), target.device_arch(index)
        supported = gpus.Gpu(arch, gpu.multi_processor_count).is_supported
        limit = "" if supported else f"; attention needs {gpus.OLDEST}"
        described.append(
            f"cuda:{index} {gpu.name}, {arch}, {gpu.multi_processor_count} SMs, "
            f"{gpu.total_memory / 2**30:.0f} GiB{limit}"
        )
    return f"\n{'':<10}".join(described)


def _toolkit() -> str:
    toolkit = toolchain.find_toolkit()
    toolkit.cudart()
    return f"nvcc {toolkit.version} at {toolkit.nvcc}"


def _cache() -> str:
    root = entries.cache_root()
    entries.refuse_if_world_writable(root)
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    if not nearest.is_dir():
        raise CompileError(f"{nearest} is not a folder. Set VORTEX_CACHE_DIR to one.")
    sizes = [library.stat().st_size for library in entries.libraries(root)]
    access = "" if os.access(nearest, os.W_OK) else ", read-only: set VORTEX_CACHE_DIR to add to it"
    return f"{root} ({len(sizes)} binaries, {sum(sizes) / 2**20:.1f} MiB{access})"


def _settings() -> str:
    return ", ".join(f"{n}={os.environ[n]}" for n in _SETTINGS if n in os.environ) or "none set"
