"""The attention kernels. A problem goes to the first that supports it."""

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.kernels.hopper import Hopper
from vortex_kernels.ops.attention.kernels.hopper_int8 import HopperInt8
from vortex_kernels.ops.attention.kernels.kernel import Kernel
from vortex_kernels.ops.attention.kernels.portable import Portable
from vortex_kernels.ops.attention.kernels.portable_int8 import PortableInt8
from vortex_kernels.ops.attention.kernels.wide import HopperWide, PortableWide
from vortex_kernels.ops.attention.problem import Problem

KERNELS = [Hopper(), HopperInt8(), HopperWide(), Portable(), PortableInt8(), PortableWide()]


def kernel_for(problem: Problem) -> Kernel:
    features = problem.features
    for kernel in KERNELS:
        if features <= kernel.features and kernel.runs_on(problem.gpu):
            return kernel
    raise UnsupportedInput(f"no kernel for {problem.gpu.arch} takes all of {sorted(features)}")
