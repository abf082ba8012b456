"""Exact attention on any GPU from sm_80, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from vortex_kernels.ops.attention.kernels.base import ANY_GPU, BARRIER_BYTES, EXACT_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Tiling, row_bytes

_WARPS = 8  # So many fill an SM, at 255 registers a thread.
_HEIGHTS = (128, 64)


@dataclass(frozen=True)
class WarpTiling(Tiling):
    warp_rows: int = 16
    resident_blocks: int = 1
    overlap: bool = False


class Portable(Kernel[WarpTiling]):
    source = "attention/portable/exact.cu"
    architectures = ANY_GPU
    features = EXACT_FEATURES | {"rope", "paged", "FP8 cache", "portable"}
    persistent = False

    def tilings(self, needs: Needs) -> Iterable[WarpTiling]:
        return filter(None, (next(self._fitting(needs, rows), None) for rows in _HEIGHTS))

    def worth_timing(self, needs: Needs, queries: int) -> Iterable[WarpTiling]:
        worst_first = (t for rows in _HEIGHTS for t in list(self._fitting(needs, rows))[::-1])
        return {(tiling.rows, tiling.keys): tiling for tiling in worst_first}.values()

    def shared_bytes(self, tiling: WarpTiling, needs: Needs) -> int:
        block = tiling.keys * self.bytes_per_key(tiling, needs)
        return tiling.rows * row_bytes(needs.head_dim) + block + BARRIER_BYTES

    def shapes(self, needs: Needs, rows: int) -> Iterator[WarpTiling]:
        """Yields the best first. Warps of 32 rows read half as much K and V from shared memory."""
        # Overlap gains 7% on narrow heads, and spills on wider ones. 48 keys are as fast as 64.
        overlap = needs.value_dim <= 64 and not needs.extra_registers
        widths = (64, 32) if needs.sparse_keys else (64, 48, 32)
        for keys, warp_rows in unspilled(needs, rows, widths, 176):
            yield WarpTiling(rows, keys, warp_rows=warp_rows, overlap=overlap)

    def _fitting(self, needs: Needs, rows: int) -> Iterator[WarpTiling]:
        for shape in self.shapes(needs, rows):
            shape = replace(shape, packed_heads=needs.packed_heads)
            filling = _WARPS * shape.warp_rows // rows
            resident = min(filling, needs.gpu.blocks_that_fit(self.shared_bytes(shape, needs)))
            # The lowest tile is the last resort, so it may leave an SM half empty.
            if resident >= (filling if rows > 64 else 1):
                yield replace(shape, resident_blocks=resident)


def unspilled(
    needs: Needs, rows: int, widths: Iterable[int], most: int
) -> Iterator[tuple[int, int]]:
    """Yields each width and warp's rows with at most `most` accumulators, or fewer with a mask."""
    for warp_rows in (32, 16) if rows > 64 else (16,):
        for keys in widths:
            held = warp_rows // 16 * (needs.value_dim + keys) // 2
            if held <= (160 if needs.extra_registers else most):
                yield keys, warp_rows
