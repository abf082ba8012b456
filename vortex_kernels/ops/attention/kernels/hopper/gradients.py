"""The backward pass on Hopper, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.kernels.base import EXACT_FEATURES, HOPPER
from vortex_kernels.ops.attention.kernels.passes import AnyLengthBackward, Pass, PassTiling
from vortex_kernels.ops.attention.kernels.steps.operands import SLOT_ROWS

# Buffers for tiles, and for blocks of the first and the second operand.
_STAGES = ((2, 4, 4), (1, 4, 4), (1, 3, 3), (1, 3, 2), (1, 2, 2), (1, 2, 1))
_KEYS_FOR_A_TALL_TILE = 1024


@dataclass(frozen=True)
class PipelinedPass(PassTiling):
    query_stages: int = 1
    overlap: bool = False
    staged_output: bool = False
    mask_per_group: bool = False


class HopperBackward(AnyLengthBackward):
    source = "attention/backward/hopper.cu"
    architectures = HOPPER
    features = EXACT_FEATURES
    score_buffers = True
    tends_sums = True

    def ways(self, backward: Backward, gradients: str) -> Iterator[Pass]:
        problem = backward.forward
        sizes, options = problem.sizes, problem.options
        columns = sizes.head_dim * (gradients != "v") + sizes.value_dim * ("v" in gradients)
        variant = problem.variant
        sloped = options.softcap or (variant and (variant.program.is_sloped or variant.learned))
        shape = PipelinedPass(128, SLOT_ROWS, overlap=columns <= 256 and not sloped)
        plain = not (problem.mask or options.softcap or options.dropout_p or variant)
        if problem.has_low_blocks:
            if gradients == "qkv":
                return
            shape = replace(shape, mask_per_group=True)
        if (
            gradients == "q"
            and plain
            and max(sizes.head_dim, sizes.value_dim) <= 128
            and problem.band_keys >= _KEYS_FOR_A_TALL_TILE
        ):
            shape = replace(shape, rows=192)
        if gradients == "qkv":
            narrow = max(sizes.head_dim, sizes.value_dim) <= 64
            if narrow and plain and problem.band_keys >= _KEYS_FOR_A_TALL_TILE:
                shape = PipelinedPass(192, SLOT_ROWS, staged_output=True)
            elif not narrow and sizes.head_dim <= 128:
                shape = replace(shape, staged_output=True)
        for staged in (shape.staged_output, False):
            for tiles, first, second in _STAGES:
                tiling = replace(shape, staged_output=staged, query_stages=tiles, stages=first)
                yield Pass(gradients, tiling, second)

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        return {"SECOND_STAGES": one.second_stages}
