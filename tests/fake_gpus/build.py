"""Builds the stand-in for the CUDA runtime that runtime.cpp describes."""

import subprocess
from pathlib import Path

import torch

from vortex_kernels.jit.build import toolchain

LIBRARIES = "c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc"
KEPT = "cudaGetErrorString", "cudaGetErrorName"  # These need no GPU, so the real ones serve.


def build(folder):
    """Returns the library to preload."""
    lib = Path(torch.__file__).with_name("lib")
    wanted = _symbols("-D", "--undefined-only", *(lib / f"lib{name}.so" for name in LIBRARIES))
    wanted = {x for x in wanted if x.startswith(("cuda", "__cuda")) or x[:3] in _DRIVER}
    include = toolchain.find_toolkit().home / "include"
    source, own = Path(__file__).with_name("runtime.cpp"), folder / "runtime.o"
    _run("g++", "-std=c++17", "-fPIC", "-c", f"-I{include}", source, "-o", own)
    rest = sorted(wanted - _symbols("--defined-only", own) - set(KEPT))
    (folder / "rest.cpp").write_text(
        "".join(f'extern "C" int {x}() {{ return 0; }}\n' for x in rest)
    )
    # Under the driver's name, it also answers those who open the driver themselves.
    library, flags = folder / "fake_gpus.so", ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    _run("g++", *flags, own, folder / "rest.cpp", "-o", library)
    return library


_DRIVER = {f"cu{letter}" for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"}


def _symbols(*arguments):
    lines = _run("nm", "--format=just-symbols", *arguments).split()
    return {line.partition("@")[0] for line in lines}


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
