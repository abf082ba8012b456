"""Where a drop-in bakes a call's lengths in, so as to take the kernels for short sequences."""

from __future__ import annotations

import torch

from vortex_kernels import torch_private
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import Sizes
from vortex_kernels.ops.attention.kernels import KERNELS
from vortex_kernels.ops.attention.planning.plans import PLANS

MOST_LENGTHS = 4  # A process bakes in so many pairs of lengths, as each is a compile.
_FEWEST_QUERIES = 8  # Fewer are likely to be decoding, whose keys grow at each step.
_FEWEST_BYTES = 2**24  # With less in q, k, v and the output, a call waits for its launch.


def claim(q: torch.Tensor, sizes: Sizes, precision: str) -> bool:
    """Claims one of the process's places for these lengths, for good. Returns whether it could.

    torch.compile can follow this, where only the batch is dynamic.
    """
    if not q.is_cuda or sizes.query_len < _FEWEST_QUERIES:
        return False
    rows = sizes.batch * (sizes.heads * sizes.query_len + sizes.kv_heads * sizes.key_len)
    if 2 * rows * (sizes.head_dim + sizes.value_dim) < _FEWEST_BYTES:
        return False
    return _take_a_place(q.device, q.dtype, precision, *sizes[1:])


@torch_private.constant_when_compiled
def _take_a_place(device: torch.device, dtype: torch.dtype, precision: str, *counts: int) -> bool:
    sizes, options = Sizes(1, *counts), Options(1.0, static=True, precision=precision)
    pair = sizes.query_len, sizes.key_len
    if len(PLANS.baked) >= MOST_LENGTHS and pair not in PLANS.baked:
        return False
    problem = Problem(gpus.describe(device), dtype, sizes, options)
    if gains := any(kernel.takes_all_keys and kernel.takes(problem) for kernel in KERNELS):
        PLANS.baked.add(pair)
    return gains
