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
    resident_blocks: int = 1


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
        widest = max(sizes.head_dim, sizes.value_dim)
        plain = not (problem.mask or options.softcap or options.dropout_p or variant)
        long_and_plain = plain and problem.band_keys >= _KEYS_FOR_A_TALL_TILE
        if problem.has_low_blocks:
            if gradients == "qkv":  # Its additions to dQ would take longer than a second pass.
                return
            overlap = shape.overlap and columns <= 128
            shape = replace(shape, rows=64, resident_blocks=2, overlap=overlap)
        elif gradients == "q" and widest <= 128 and long_and_plain:
            shape = replace(shape, rows=192)
        elif gradients == "qkv" and widest <= 64 and long_and_plain:
            shape = PipelinedPass(192, SLOT_ROWS, staged_output=True)  # 9% faster than 128.
        elif gradients == "qkv" and widest > 64 and sizes.head_dim <= 128:
            # Adding dQ by TMA is 7% faster than from registers, which win at head dim 192.
            shape = replace(shape, staged_output=True)
        for staged in (shape.staged_output, False):
            for tiles, first, second in _STAGES:
                tiling = replace(shape, staged_output=staged, query_stages=tiles, stages=first)
                yield Pass(gradients, tiling, second)

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        return {"SECOND_STAGES": one.second_stages}
