"""The kernels for any GPU from sm_80 on."""

from vortex_kernels.ops.attention.kernels.portable.exact import Portable
from vortex_kernels.ops.attention.kernels.portable.gradients import PortableBackward
from vortex_kernels.ops.attention.kernels.portable.int8 import PortableInt8
from vortex_kernels.ops.attention.kernels.portable.wide import PortableWide, PortableWideBackward

KERNELS = Portable(), PortableInt8(), PortableWide(), PortableBackward(), PortableWideBackward()
