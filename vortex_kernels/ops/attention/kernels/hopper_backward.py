"""The backward pass on Hopper, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.gradients.problem import SLOT_ROWS, Backward
from vortex_kernels.ops.attention.kernels.backward import BackwardKernel, Pass, gradient_columns
from vortex_kernels.ops.attention.kernels.kernel import EXACT_FEATURES
from vortex_kernels.ops.attention.kernels.tiling import Tiling

# Buffers for tiles, and for blocks of the first and the second operand.
_STAGES = ((2, 4, 4), (1, 3, 3), (1, 3, 2), (1, 2, 2), (1, 2, 1))


class HopperBackward(BackwardKernel):
    source = "attention/backward/hopper.cu"
    features = EXACT_FEATURES
    score_buffers = True

    def ways(self, backward: Backward, gradients: str) -> Iterator[Pass]:
        """Shared memory limits the products, so spare registers hold the tile's operands."""
        problem, columns = backward.forward, gradient_columns(backward, gradients)
        sizes, options = problem.sizes, problem.options
        shape = Tiling(128, SLOT_ROWS, overlap=columns <= 256 and options.softcap is None)
        plain = not (problem.mask or options.softcap or options.dropout_p)
        held = 2 if plain and sizes.head_dim + sizes.value_dim <= 128 else 0
        # Narrower, dQ is quicker straight from registers. Wider, there is no room.
        staged = sizes.head_dim if gradients == "qkv" and 64 < sizes.head_dim <= 128 else 0
        for through_shared in (staged, 0):
            for tiles, first, second in _STAGES:
                tiling = replace(shape, query_stages=tiles, stages=first)
                yield Pass(gradients, tiling, second, held, through_shared)

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        return {
            "QUERY_STAGES": one.tiling.query_stages,
            "SECOND_STAGES": one.second_stages,
            "OVERLAP": one.tiling.overlap,
            "HELD_OPERANDS": one.held_operands,
            "STAGED_COLUMNS": one.staged_columns,
        }
