"""8-bit attention on Hopper: Q K^T in int8, and P V in FP8."""

from __future__ import annotations

from collections.abc import Iterable

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.hopper import HopperPipeline
from vortex_kernels.ops.attention.kernels.kernel import SHARED_FEATURES
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps import quantise

_ROWS_OF_ONES = 8  # They follow V's.


class HopperInt8(HopperPipeline):
    source = "attention/int8/hopper.cu"
    features = SHARED_FEATURES | {"int8", "rope"}
    tile_start_keys = quantise.TILE_START_KEYS
    parts_last_wave = True
    prepare = staticmethod(quantise.steps)

    def tilings(self, needs: Needs) -> Iterable[Tiling]:
        """Registers hold a chunk of P V beside the output."""
        narrow = needs.value_dim <= 64 and needs.head_dim <= 128 and not needs.extra_registers
        tallest = 256 if narrow else 192 if needs.value_dim <= 128 else 128
        tallest = 128 if needs.sparse_keys else tallest
        heights = sorted({tallest, 128, 64}, reverse=True)
        shapes = (Tiling(n, quantise.BLOCK_KEYS, value_chunk=128, fp8_values=True) for n in heights)
        return self.with_buffers(shapes, needs)

    def bytes_per_key(self, tiling: Tiling, needs: Needs) -> int:
        return quantise.key_bytes(needs.head_dim) + needs.value_dim + _ROWS_OF_ONES

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        own = {"FP8_VALUES": True, "VALUE_CHUNK": config.tiling.value_chunk}
        return super().own_constants(problem, config) | own
