"""The kernels for Hopper GPUs, which use its TMA and wgmma instructions."""

from vortex_kernels.ops.attention.kernels.hopper.exact import Hopper
from vortex_kernels.ops.attention.kernels.hopper.gradients import HopperBackward
from vortex_kernels.ops.attention.kernels.hopper.int8 import HopperInt8
from vortex_kernels.ops.attention.kernels.hopper.latent import HopperLatent
from vortex_kernels.ops.attention.kernels.hopper.short import Short
from vortex_kernels.ops.attention.kernels.hopper.short_gradients import ShortBackward
from vortex_kernels.ops.attention.kernels.hopper.wide import HopperWide, HopperWideBackward

KERNELS = (
    Short(),
    Hopper(),
    HopperInt8(),
    HopperLatent(),
    HopperWide(),
    ShortBackward(),
    HopperBackward(),
    HopperWideBackward(),
)
