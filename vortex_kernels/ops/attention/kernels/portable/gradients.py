"""The backward pass on any GPU from sm_80, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterator

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.kernels.base import ANY_GPU, EXACT_FEATURES
from vortex_kernels.ops.attention.kernels.passes import AnyLengthBackward, Pass, PassTiling
from vortex_kernels.ops.attention.kernels.steps.operands import SLOT_ROWS


class PortableBackward(AnyLengthBackward):
    source = "attention/backward/portable.cu"
    architectures = ANY_GPU
    features = EXACT_FEATURES | {"portable"}
    persistent = False
    score_buffers = False

    def ways(self, backward: Backward, gradients: str) -> Iterator[Pass]:
        for rows in (128, 64, 32)[: 2 if gradients == "qkv" else 3]:
            for keys in (SLOT_ROWS, 32) if gradients == "q" else (SLOT_ROWS,):
                for stages in (2, 1):
                    yield Pass(gradients, PassTiling(rows, keys, stages=stages), stages)

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        return {"WARP_ROWS": 16}
