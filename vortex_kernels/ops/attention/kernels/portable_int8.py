"""8-bit attention on any GPU from sm_80: Q K^T in int8, and P V in FP8 or in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.kernel import SHARED_FEATURES
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.portable import Portable, unspilled
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps import quantise

_WIDEST_FP8_VALUES = 128  # Beside 128 scores, a wider output spills.


class PortableInt8(Portable):
    source = "attention/int8/portable.cu"
    features = SHARED_FEATURES | {"int8", "rope", "portable"}
    tile_start_keys = quantise.TILE_START_KEYS
    prepare = staticmethod(quantise.steps)

    def shapes(self, needs: Needs, rows: int) -> Iterator[Tiling]:
        if needs.gpu.has_fp8_mma and needs.value_dim <= _WIDEST_FP8_VALUES:
            return iter([Tiling(rows, quantise.BLOCK_KEYS, fp8_values=True)])
        return unspilled(needs, rows, (64, 32), 192 if needs.gpu.capability < 100 else 176)

    def bytes_per_key(self, tiling: Tiling, needs: Needs) -> int:
        values = needs.value_dim if tiling.fp8_values else row_bytes(needs.value_dim)
        return quantise.key_bytes(needs.head_dim) + values

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        return super().own_constants(problem, config) | {"FP8_VALUES": config.tiling.fp8_values}
