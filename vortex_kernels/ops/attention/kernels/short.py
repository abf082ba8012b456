"""Exact attention on Hopper for short sequences whose lengths are baked in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.kernel import BARRIER_BYTES, EXACT_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs, needs_of
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes
from vortex_kernels.ops.attention.problem import Problem

_MOST_KEYS = 512
WARPGROUPS = 4  # on an SM, to hide each other's softmax
_MOST_STAGES = 4
SPARE_REGISTERS = 32  # beside the accumulators


class Short(Kernel):
    source = "attention/short/forward.cu"
    features = EXACT_FEATURES - {"packed", "variant", "ALiBi"}
    takes_all_keys = True

    def takes(self, problem: Problem) -> bool:
        return super().takes(problem) and is_short(problem) and any(self.tilings(needs_of(problem)))

    def tilings(self, needs: Needs) -> Iterator[Tiling]:
        """Best first: a whole head in one tile, or else the tallest that leaves little empty."""
        needed = ceil_div(needs.queries, 64)
        heights = sorted(range(min(4, needed), 1, -1), key=lambda groups: -needed % groups > 1)
        for groups in dict.fromkeys([needed] * (needed <= 5) + heights):
            biases = (True, False) if needs.shared_bias and groups == needed else (False,)
            residents = range(ceil_div(WARPGROUPS, groups), 0, -1)
            ways = list(itertools.product((True, False), biases, residents))
            if needs.value_dim <= 32:  # The softmax then outweighs the stores, and needs hiding.
                ways.sort(key=lambda way: way[1:], reverse=True)
            for output, bias, resident in ways:
                keys = _block_keys(needs, groups * resident)
                for stages in range(_MOST_STAGES, 1, -1) if keys else ():
                    tiling = Tiling(64 * groups, keys, stages=stages, resident_blocks=resident)
                    tiling = replace(tiling, staged_output=output, staged_bias=bias)
                    if needs.gpu.blocks_that_fit(self.shared_bytes(tiling, needs)) >= resident:
                        yield tiling

    def shared_bytes(self, tiling: Tiling, needs: Needs) -> int:
        rows, keys = min(tiling.rows, padded(needs.queries)), padded(needs.keys)
        stage = rows * row_bytes(needs.head_dim) + keys * self.bytes_per_key(tiling, needs)
        bias = tiling.staged_bias * rows * ceil_div(keys, tiling.keys) * row_bytes(tiling.keys)
        output = (tiling.rows if tiling.rows > 64 else rows) * row_bytes(needs.value_dim)
        return tiling.stages * stage + bias + tiling.staged_output * output + BARRIER_BYTES

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        tiling = config.tiling
        return {
            "STAGES": tiling.stages,
            "RESIDENT_BLOCKS": tiling.resident_blocks,
            "STAGED_OUTPUT": tiling.staged_output,
        }


def is_short(problem: Problem) -> bool:
    return problem.options.static and 0 < problem.sizes.key_len <= _MOST_KEYS


def _block_keys(needs: Needs, warpgroups: int) -> int:
    """All the keys, where the registers hold their scores. It is 0 where no block would do."""
    scores = registers(warpgroups) - SPARE_REGISTERS - needs.value_dim // 2
    if padded(needs.keys) <= min(256, 2 * scores):
        return padded(needs.keys)
    # A running softmax takes more registers, and wider blocks than 80 gain nothing.
    return even_blocks(needs.keys, min(80, max(48, (scores - 24) // 8 * 16))) * (scores >= 32)


def registers(warpgroups: int) -> int:
    """Of each thread, where so many share an SM."""
    return min(255, 512 // warpgroups // 8 * 8)


def padded(length: int) -> int:
    return ceil_div(length, 16) * 16


def even_blocks(keys: int, widest: int) -> int:
    """The narrowest block that needs no more of them than the widest does."""
    return padded(ceil_div(keys, ceil_div(keys, widest)))
