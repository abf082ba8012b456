"""Exact attention on any GPU from sm_80, in fp32 and past head dim 256, with its backward pass."""

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.base import ANY_GPU
from vortex_kernels.ops.attention.kernels.passes import Pass
from vortex_kernels.ops.attention.kernels.tiling import Config
from vortex_kernels.ops.attention.kernels.wide import Wide
from vortex_kernels.ops.attention.kernels.wide_gradients import WideBackward


class PortableWide(Wide):
    source = "attention/wide/portable.cu"
    architectures = ANY_GPU
    features = Wide.features | {"paged", "FP8 cache", "sparse", "FP8 rows", "portable"}
    most_stages = 4

    def own_constants(self, config: Config) -> dict[str, Constant]:
        return {"WARP_ROWS": 16}


class PortableWideBackward(WideBackward):
    source = PortableWide.source
    architectures = ANY_GPU
    features = WideBackward.features | {"portable"}
    keys = 64
    most_stages = PortableWide.most_stages

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        return {"WARP_ROWS": 16}
