"""The attention kernels. A problem goes to the first that takes it."""

import importlib
from collections.abc import Sequence
from typing import Any, TypeVar

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.base import Declared, Kernel
from vortex_kernels.ops.attention.kernels.passes import BackwardKernel

_FAMILIES = "hopper", "portable"  # Each is a folder here that lists its KERNELS, best first.

_ALL = [x for name in _FAMILIES for x in importlib.import_module(f"{__name__}.{name}").KERNELS]
KERNELS = [kernel for kernel in _ALL if isinstance(kernel, Kernel)]
BACKWARD_KERNELS = [kernel for kernel in _ALL if isinstance(kernel, BackwardKernel)]

_Kernel = TypeVar("_Kernel", bound=Declared)


def kernel_for(problem: Problem) -> Kernel[Any]:
    return _first_for(problem, KERNELS)


def backward_kernel_for(problem: Problem) -> BackwardKernel:
    return _first_for(problem, BACKWARD_KERNELS)


def _first_for(problem: Problem, kernels: Sequence[_Kernel]) -> _Kernel:
    for kernel in kernels:
        if kernel.takes(problem):
            return kernel
    features = sorted(problem.features)
    raise UnsupportedInput(f"no kernel for {problem.gpu.arch} takes all of {features}")
