"""What to expect of the 8-bit kernel."""

from tests.ops.attention.problems import choose
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.layout import padded_width
from vortex_kernels.ops.attention.call.tensors import Sizes

RANDOM_NORMAL_ERROR = 0.043


def has_fp8_values(q, v):
    """Otherwise the kernel keeps P and V in 16 bits."""
    if not q.is_cuda:
        return True
    sizes = Sizes(1, 1, 1, 1, 1, padded_width(q.shape[-1]), padded_width(v.shape[-1]))
    chosen = choose(sizes, arch=gpus.describe(q.device).arch, precision="int8")
    return chosen.configs[0].tiling.fp8_values
