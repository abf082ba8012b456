"""One small kernel, `out = 2 * x`, through our two loaders and through three others.

Each function imports its library and returns `load`, which builds the kernel and returns the call.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.jit import Template
from vortex_kernels.jit.build import toolchain
from vortex_kernels.jit.extension import load_inline
from vortex_kernels.timing import Work

ELEMENTS, _GRID, _BLOCK = 1024, 4, 256
SOURCE = """
extern "C" __global__ void scale(float* out, const float* x, float factor, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) out[i] = x[i] * factor;
}
"""
_PLAIN_SOURCE = f"constexpr int BLOCK = {_BLOCK};{SOURCE}"
_DECLARATION = "void run(torch::Tensor out, torch::Tensor x, float factor, int n)"
_LAUNCHER = f"""{_DECLARATION} {{
  scale<<<{_GRID}, BLOCK>>>(out.data_ptr<float>(), x.data_ptr<float>(), factor, n);
}}
"""

Load = Callable[[], Work]


def ours(out: torch.Tensor, x: torch.Tensor) -> Load:
    def load() -> Work:
        module = Template(SOURCE).specialize(BLOCK=_BLOCK)
        return lambda: module.scale(out, x, 2.0, ELEMENTS, grid=_GRID, block=_BLOCK)

    return load


def lean(out: torch.Tensor, x: torch.Tensor) -> Load:
    return _extension(load_inline, out, x)


def _extension(
    loader: Callable[..., Any], out: torch.Tensor, x: torch.Tensor, **options: Any
) -> Load:
    def load() -> Work:
        sources = f"{_DECLARATION};", _PLAIN_SOURCE + _LAUNCHER
        module = loader("plain", *sources, functions=["run"], **options)
        return lambda: module.run(out, x, 2.0, ELEMENTS)

    return load


def _torch(out: torch.Tensor, x: torch.Tensor) -> Load:
    from torch.utils import cpp_extension

    # NVIDIA's wheels have no libcudart.so for torch's -lcudart to find.
    links = os.environ["TORCH_EXTENSIONS_DIR"]
    with contextlib.suppress(FileExistsError):
        os.symlink(toolchain.find_toolkit().cudart(), os.path.join(links, "libcudart.so"))
    return _extension(cpp_extension.load_inline, out, x, extra_ldflags=[f"-L{links}"])


def _cupy(out: torch.Tensor, x: torch.Tensor) -> Load:
    import cupy

    # Wrapped once, as by a program whose arrays are CuPy's own.
    arguments = cupy.asarray(out), cupy.asarray(x), cupy.float32(2), cupy.int32(ELEMENTS)

    def load() -> Work:
        kernel = cupy.RawKernel(_PLAIN_SOURCE, "scale")
        return lambda: kernel((_GRID,), (_BLOCK,), arguments)

    return load


def _triton(out: torch.Tensor, x: torch.Tensor) -> Load:
    from vortex_kernels.bench.triton_scale import scale

    return lambda: lambda: scale[(_GRID,)](out, x, 2.0, ELEMENTS, BLOCK=_BLOCK)


LOADERS = {"ours": ours, "lean": lean, "torch": _torch, "cupy": _cupy, "triton": _triton}
