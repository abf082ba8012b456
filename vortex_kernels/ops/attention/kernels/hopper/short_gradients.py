"""The backward pass on Hopper for short sequences whose lengths are baked in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.base import BARRIER_BYTES, HOPPER
from vortex_kernels.ops.attention.kernels.hopper import short
from vortex_kernels.ops.attention.kernels.passes import BackwardKernel, Pass, Passes, PassTiling
from vortex_kernels.ops.attention.kernels.tiling import row_bytes

_STAGES = ((3, 6), (3, 4), (2, 4), (2, 3), (2, 2))  # Buffers for tiles, and for blocks of keys.
_LARGEST_GROUP = 2  # Each query head has its own dK and dV, so more would take too much memory.


@dataclass(frozen=True)
class ShortPass(PassTiling):
    query_stages: int = 1
    resident_blocks: int = 1


class ShortBackward(BackwardKernel):
    source = "attention/short/backward.cu"
    architectures = HOPPER
    features = short.Short.features
    takes_all_keys = True
    persistent = False

    def takes(self, problem: Problem) -> bool:
        if not (super().takes(problem) and short.is_short(problem)):
            return False
        sizes = problem.sizes
        return sizes.heads <= _LARGEST_GROUP * sizes.kv_heads and any(_tilings(problem))

    def choose(self, backward: Backward) -> Passes:
        sizes, tiling = backward.forward.sizes, next(_tilings(backward.forward))
        return Passes((Pass("qkv", tiling, whole=True),), sizes.heads // sizes.kv_heads)


def _tilings(problem: Problem) -> Iterator[ShortPass]:
    """Yields the best first, and none for more queries than one SM's warpgroups have rows."""
    sizes = problem.sizes
    groups, keys = ceil_div(sizes.query_len, 64), short.even_blocks(sizes.key_len, 64)
    rows = short.padded(sizes.query_len)
    row = row_bytes(sizes.head_dim) + row_bytes(sizes.value_dim)
    held = sizes.head_dim // 2 + max(keys, sizes.head_dim // 2, sizes.value_dim // 2)
    for resident in range(short.WARPGROUPS // groups, 0, -1):
        has_registers = held + short.SPARE_REGISTERS <= short.registers(groups * resident)
        for tiles, blocks in _STAGES:
            size = (tiles * rows + blocks * keys) * row + 2 * rows * row_bytes(64) + BARRIER_BYTES
            if has_registers and problem.gpu.blocks_that_fit(size) >= resident:
                yield ShortPass(64 * groups, keys, 1, blocks, tiles, resident)
