"""The attention kernels. A problem goes to the first that supports it."""

from collections.abc import Sequence
from typing import TypeVar

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.kernels.backward import BackwardKernel
from vortex_kernels.ops.attention.kernels.hopper import Hopper
from vortex_kernels.ops.attention.kernels.hopper_backward import HopperBackward
from vortex_kernels.ops.attention.kernels.hopper_int8 import HopperInt8
from vortex_kernels.ops.attention.kernels.hopper_latent import HopperLatent
from vortex_kernels.ops.attention.kernels.kernel import Declared, Kernel
from vortex_kernels.ops.attention.kernels.portable import Portable
from vortex_kernels.ops.attention.kernels.portable_backward import PortableBackward
from vortex_kernels.ops.attention.kernels.portable_int8 import PortableInt8
from vortex_kernels.ops.attention.kernels.short import Short
from vortex_kernels.ops.attention.kernels.short_backward import ShortBackward
from vortex_kernels.ops.attention.kernels.wide import HopperWide, PortableWide
from vortex_kernels.ops.attention.problem import Problem

KERNELS = [
    Short(),
    Hopper(),
    HopperInt8(),
    HopperLatent(),
    HopperWide(),
    Portable(),
    PortableInt8(),
    PortableWide(),
]
BACKWARD_KERNELS = [ShortBackward(), HopperBackward(), PortableBackward()]

_Kernel = TypeVar("_Kernel", bound=Declared)


def kernel_for(problem: Problem) -> Kernel:
    return _first_for(problem, KERNELS)


def backward_kernel_for(problem: Problem) -> BackwardKernel:
    return _first_for(problem, BACKWARD_KERNELS)


def _first_for(problem: Problem, kernels: Sequence[_Kernel]) -> _Kernel:
    for kernel in kernels:
        if kernel.takes(problem):
            return kernel
    features = sorted(problem.features)
    raise UnsupportedInput(f"no kernel for {problem.gpu.arch} takes all of {features}")
