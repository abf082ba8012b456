"""Exact attention on any GPU from sm_80, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.kernel import EXACT_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling
from vortex_kernels.ops.attention.problem import Problem

_WARPS = 8  # of 255 registers a thread fill an SM
_HEIGHTS = (128, 64)


class Portable(Kernel):
    source = "attention/portable/exact.cu"
    features = EXACT_FEATURES | {"rope", "paged", "FP8 cache", "portable"}
    persistent = False

    def tilings(self, needs: Needs) -> Iterable[Tiling]:
        return filter(None, (next(self._fitting(needs, rows), None) for rows in _HEIGHTS))

    def worth_timing(self, needs: Needs, queries: int) -> Iterable[Tiling]:
        worst_first = (t for rows in _HEIGHTS for t in list(self._fitting(needs, rows))[::-1])
        return {(tiling.rows, tiling.keys): tiling for tiling in worst_first}.values()

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        tiling = config.tiling
        blocks = tiling.resident_blocks
        return {"WARP_ROWS": tiling.warp_rows, "RESIDENT_BLOCKS": blocks, "OVERLAP": tiling.overlap}

    def shapes(self, needs: Needs, rows: int) -> Iterator[Tiling]:
        """Best first. Warps of 32 rows read half as much of K and V from shared memory."""
        overlap = needs.value_dim <= 64 and not needs.extra_registers
        for shape in unspilled(needs, rows, (64, 32) if needs.sparse_keys else (64, 48, 32), 176):
            yield replace(shape, overlap=overlap)

    def _fitting(self, needs: Needs, rows: int) -> Iterator[Tiling]:
        for shape in self.shapes(needs, rows):
            shape = replace(shape, packed_heads=needs.packed_heads, stages=1)
            filling = _WARPS * shape.warp_rows // rows
            resident = min(filling, needs.gpu.blocks_that_fit(self.shared_bytes(shape, needs)))
            # The lowest tile is the last resort, so it may leave an SM half empty.
            if resident >= (filling if rows > 64 else 1):
                yield replace(shape, resident_blocks=resident)


def unspilled(needs: Needs, rows: int, widths: Iterable[int], most: int) -> Iterator[Tiling]:
    """The shapes with at most `most` accumulators, or with fewer beside a mask or a cap."""
    for warp_rows in (32, 16) if rows > 64 else (16,):
        for keys in widths:
            held = warp_rows // 16 * (needs.value_dim + keys) // 2
            if held <= (160 if needs.extra_registers else most):
                yield Tiling(rows, keys, warp_rows=warp_rows)
