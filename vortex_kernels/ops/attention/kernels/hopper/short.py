"""Exact attention on Hopper for short sequences whose lengths are baked in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.base import BARRIER_BYTES, HOPPER, SCORE_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs, needs_of
from vortex_kernels.ops.attention.kernels.tiling import Tiling, row_bytes

_MOST_KEYS = 512
WARPGROUPS = 4  # So many share an SM, to hide each other's softmax.
_MOST_STAGES = 4
SPARE_REGISTERS = 32  # A thread needs these beside its accumulators.


@dataclass(frozen=True)
class ShortTiling(Tiling):
    stages: int = 2
    resident_blocks: int = 1
    staged_output: bool = False
    staged_bias: bool = False


class Short(Kernel[ShortTiling]):
    source = "attention/short/forward.cu"
    architectures = HOPPER
    features = SCORE_FEATURES | {"exact", "dropout_p"}
    takes_all_keys = True

    def takes(self, problem: Problem) -> bool:
        return super().takes(problem) and is_short(problem) and any(self.tilings(needs_of(problem)))

    def tilings(self, needs: Needs) -> Iterator[ShortTiling]:
        """Yields the best first: a whole head in one tile, or the tallest that is nearly full."""
        needed = ceil_div(needs.queries, 64)
        heights = sorted(range(min(4, needed), 1, -1), key=lambda groups: -needed % groups > 1)
        for groups in dict.fromkeys([needed] * (needed <= 5) + heights):
            biases = (True, False) if needs.shared_bias and groups == needed else (False,)
            residents = range(ceil_div(WARPGROUPS, groups), 0, -1)
            # Staging gains up to 23% for the output, and 13% for a bias that the batch shares.
            ways = list(itertools.product((True, False), biases, residents))
            if needs.value_dim <= 32:  # The softmax then outweighs the stores, and needs hiding.
                ways.sort(key=lambda way: way[1:], reverse=True)
            for output, bias, resident in ways:
                keys = _block_keys(needs, groups * resident)
                for stages in range(_MOST_STAGES, 1, -1) if keys else ():
                    tiling = ShortTiling(64 * groups, keys, 1, stages, resident, output, bias)
                    if needs.gpu.blocks_that_fit(self.shared_bytes(tiling, needs)) >= resident:
                        yield tiling

    def shared_bytes(self, tiling: ShortTiling, needs: Needs) -> int:
        rows, keys = min(tiling.rows, padded(needs.queries)), padded(needs.keys)
        stage = rows * row_bytes(needs.head_dim) + keys * self.bytes_per_key(tiling, needs)
        bias = tiling.staged_bias * rows * ceil_div(keys, tiling.keys) * row_bytes(tiling.keys)
        output = (tiling.rows if tiling.rows > 64 else rows) * row_bytes(needs.value_dim)
        return tiling.stages * stage + bias + tiling.staged_output * output + BARRIER_BYTES


def is_short(problem: Problem) -> bool:
    return problem.options.static and 0 < problem.sizes.key_len <= _MOST_KEYS


def _block_keys(needs: Needs, warpgroups: int) -> int:
    """Returns a block's keys: all, where the registers hold their scores, or 0 if none fit."""
    scores = registers(warpgroups) - SPARE_REGISTERS - needs.value_dim // 2
    if padded(needs.keys) <= min(256, 2 * scores):
        return padded(needs.keys)
    # A running softmax takes more registers, and wider blocks than 80 gain nothing.
    return even_blocks(needs.keys, min(80, max(48, (scores - 24) // 8 * 16))) * (scores >= 32)


def registers(warpgroups: int) -> int:
    """Returns the registers of each thread, where so many warpgroups share an SM."""
    return min(255, 512 // warpgroups // 8 * 8)


def padded(length: int) -> int:
    return ceil_div(length, 16) * 16


def even_blocks(keys: int, widest: int) -> int:
    """Returns the narrowest block that needs no more of them than the widest does."""
    return padded(ceil_div(keys, ceil_div(keys, widest)))
