"""Exact attention on Hopper in fp32 and past head dim 256, and the latter's backward pass."""

from vortex_kernels.ops.attention.kernels.base import HOPPER
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.wide import WIDEST_HELD_OUTPUT, Wide
from vortex_kernels.ops.attention.kernels.wide_gradients import WideBackward


class HopperWide(Wide):
    source = "attention/wide/hopper.cu"
    architectures = HOPPER
    features = Wide.features | {"paged", "FP8 cache"}
    most_stages = 7
    has_spare_registers = True

    def cuts_queries(self, needs: Needs) -> bool:
        # Each block cuts Q again, so this is 4 to 11% slower from 1,000 keys up.
        return needs.fp32 and needs.value_dim > WIDEST_HELD_OUTPUT and needs.few_keys


class HopperWideBackward(WideBackward):
    source = HopperWide.source
    architectures = HOPPER
    keys = 128
    most_stages = HopperWide.most_stages
