"""Times first calls, each in a new process with a cache of its own.

Run as a module, this file is that process: it prints the milliseconds that one first call takes.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.shapes import AttentionShape, concat_tensors
from vortex_kernels.jit import toolchain
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.mla import concat_mla_k

# The least that the usual route compiles: one kernel, behind a function that takes a tensor.
_PLAIN_DECLARATION = "void fill(torch::Tensor out);"
_PLAIN_SOURCE = """
__global__ void fill_kernel(float* out) { out[threadIdx.x] = 1; }
void fill(torch::Tensor out) { fill_kernel<<<1, 32>>>(out.data_ptr<float>()); }
"""


def cold_concat(name: str, ceilings: Ceilings) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = _first_call_ms("concat", folder), _first_call_ms("plain", folder)
    return Result(name, "load_inline with torch's headers", ours, plain, plain / ours)


def warm_load(operation: str, name: str, ceilings: Ceilings) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = _first_call_ms(operation, folder), _first_call_ms(operation, folder)
    return Result(name, "cold compile", warm, cold, cold / warm)


def _first_call_ms(operation: str, folder: str) -> float:
    settings = {
        "VORTEX_CACHE_DIR": folder,
        "VORTEX_NO_COMPILE": "0",
        "TORCH_EXTENSIONS_DIR": folder,
    }
    if operation == "plain":
        settings["CUDA_HOME"] = str(toolchain.find_toolkit().home)
        settings["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{toolchain.find_ninja().parent}"
        settings["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    command = [sys.executable, "-m", __name__, operation]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the first call of {operation} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def _plain_load_inline() -> None:
    from torch.utils.cpp_extension import load_inline

    # NVIDIA's wheels have no libcudart.so for torch's -lcudart to find.
    links = os.environ["TORCH_EXTENSIONS_DIR"]
    os.symlink(toolchain.find_toolkit().cudart(), os.path.join(links, "libcudart.so"))
    load_inline(
        "plain", _PLAIN_DECLARATION, _PLAIN_SOURCE, functions=["fill"], extra_ldflags=[f"-L{links}"]
    )


def _main(operation: str) -> None:
    calls: dict[str, Callable[[], object]] = {
        "concat": functools.partial(concat_mla_k, *concat_tensors(16)),
        "attention": functools.partial(attention, *AttentionShape("", 1, 8, 8, 512, 128).tensors()),
        "plain": _plain_load_inline,
    }
    torch.cuda.synchronize()
    started = time.perf_counter()
    calls[operation]()
    torch.cuda.synchronize()
    print((time.perf_counter() - started) * 1e3)


if __name__ == "__main__":
    _main(sys.argv[1])
