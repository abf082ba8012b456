"""8-bit attention on any GPU from sm_80: Q K^T in int8, and P V in FP8 or in 16 bits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vortex_kernels.ops.attention.kernels.base import SHARED_FEATURES
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.portable.exact import Portable, WarpTiling, unspilled
from vortex_kernels.ops.attention.kernels.steps import quantise
from vortex_kernels.ops.attention.kernels.tiling import row_bytes

_WIDEST_FP8_VALUES = 128  # Beside 128 scores, a wider output spills.


@dataclass(frozen=True)
class Int8Tiling(WarpTiling):
    fp8_values: bool = False


class PortableInt8(Portable):
    source = "attention/int8/portable.cu"
    features = SHARED_FEATURES | {"int8", "rope", "portable"}
    costs = quantise.COSTS
    prepare = staticmethod(quantise.steps)

    def shapes(self, needs: Needs, rows: int) -> Iterator[WarpTiling]:
        if needs.gpu.has_fp8_mma and needs.value_dim <= _WIDEST_FP8_VALUES:
            return iter([Int8Tiling(rows, quantise.BLOCK_KEYS, fp8_values=True)])
        ways = unspilled(needs, rows, (64, 32), 192 if needs.gpu.capability < 100 else 176)
        return (Int8Tiling(rows, keys, warp_rows=warp_rows) for keys, warp_rows in ways)

    def bytes_per_key(self, tiling: Any, needs: Needs) -> int:
        values = needs.value_dim if tiling.fp8_values else row_bytes(needs.value_dim)
        return quantise.key_bytes(needs.head_dim) + values
