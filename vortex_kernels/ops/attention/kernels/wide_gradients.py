"""The backward pass in 16 bits past head dim 256: the algorithm that all families share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from vortex_kernels.jit.binding.steps import Argument, View, ceil_div, maximum, minimum
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels import passes
from vortex_kernels.ops.attention.kernels.base import BARRIER_BYTES, EXACT_FEATURES
from vortex_kernels.ops.attention.kernels.passes import Pass, Passes, PassTiling
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import row_bytes

_ROWS, _CHUNK = 128, 64
_KEYS_IN_A_SPAN = {"v": 384, "k": 256, "q": 256}  # The last two need registers for dP too.


@dataclass(frozen=True)
class WidePass(PassTiling):
    span: int = 1
    value_chunk: int = _CHUNK
    cuts_queries: bool = False


class WideBackward(passes.BackwardKernel):
    """A kernel on the algorithm of kernels_cu/attention/wide/backward.cuh."""

    features = EXACT_FEATURES | {"wide heads"}
    keys: ClassVar[int]
    most_stages: ClassVar[int]

    def choose(self, backward: Backward) -> Passes:
        problem = backward.forward
        room = (problem.gpu.shared_bytes - BARRIER_BYTES) // ((_ROWS + self.keys) * row_bytes(64))
        stages = min(room, self.most_stages)
        tilings = {
            gradient: WidePass(_ROWS, self.keys, stages=stages, span=held // self.keys)
            for gradient, held in _KEYS_IN_A_SPAN.items()
        }
        if backward.wanted.captured_gradient:
            # This pass adds to those gradients score by score. With more, ptxas can take minutes.
            tilings["k"] = replace(tilings["k"], keys=64, span=1)
        each = tuple(Pass(gradient, tiling) for gradient, tiling in tilings.items())
        return Passes(each, passes.shares_for(problem, each[0].tiling))

    def own_arguments(self, problem: Problem, operands: Operands) -> dict[str, Argument]:
        sizes, tokens = problem.sizes, maximum(operands.q.sizes[2], operands.k.sizes[2])
        tiles = operands.batch * sizes.heads * (tokens // _ROWS + 1)
        columns = ceil_div(max(sizes.head_dim, sizes.value_dim), _CHUNK) * _CHUNK
        floats = minimum(problem.gpu.multiprocessors, tiles) * (_ROWS * columns)
        return {"parking": View.of_buffer([floats], torch.float32)}
