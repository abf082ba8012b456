"""8-bit attention on Hopper: Q K^T in int8, and P V in FP8."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from vortex_kernels.ops.attention.kernels.base import SHARED_FEATURES
from vortex_kernels.ops.attention.kernels.hopper.exact import HopperPipeline, Pipelined
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.steps import quantise

_BYTES_OF_ONES = 1024  # They follow each block of V.


@dataclass(frozen=True)
class Int8Tiling(Pipelined):
    value_chunk: int = 128
    fp8_values: bool = True
    resident_blocks: int = 1


class HopperInt8(HopperPipeline):
    source = "attention/int8/hopper.cu"
    features = SHARED_FEATURES | {"int8", "rope"}
    costs = quantise.COSTS
    parts_last_wave = True  # That gains 3%. The exact kernel would need memory for it.
    prepare = staticmethod(quantise.steps)

    def tilings(self, needs: Needs) -> Iterable[Pipelined]:
        """Returns tiles whose registers hold a chunk of P V beside the output."""
        if needs.low_blocks and needs.value_dim % 16 == 0:
            # A block's work is mostly waiting, which a third tile on the SM hides.
            return self.with_buffers([Int8Tiling(64, 64, value_chunk=64, resident_blocks=3)], needs)
        narrow = needs.value_dim <= 64 and needs.head_dim <= 128 and not needs.extra_registers
        tallest = 256 if narrow else 192 if needs.value_dim <= 128 else 128
        tallest = 128 if needs.sparse_keys else tallest
        heights = sorted({tallest, 128, 64}, reverse=True)
        # The loop is bound by the instructions that it issues, so overlap and turns gain nothing.
        return self.with_buffers((Int8Tiling(n, quantise.BLOCK_KEYS) for n in heights), needs)

    def bytes_per_key(self, tiling: Pipelined, needs: Needs) -> int:
        return quantise.key_bytes(needs.head_dim) + needs.value_dim + _BYTES_OF_ONES // tiling.keys
