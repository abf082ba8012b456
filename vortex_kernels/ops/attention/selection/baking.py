"""Where a drop-in bakes a call's lengths in, so as to take the kernels for short sequences."""

from __future__ import annotations

import torch

from vortex_kernels import tracing
from vortex_kernels.ops.attention import gpus
from vortex_kernels.ops.attention.kernels import Short
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.tensors import Sizes

MOST_LENGTHS = 4  # pairs in one process, as each is a compile
_FEWEST_QUERIES = 8  # Fewer are likely to be decoding, whose keys grow at each step.
_FEWEST_BYTES = 2**24  # of q, k, v and the output. Below this, a call waits for its launch.

lengths: set[tuple[int, ...]] = set()  # of the queries and the keys


def admit(q: torch.Tensor, sizes: Sizes, precision: str) -> bool:
    """Returns whether to bake these lengths in. The first that gain from it are chosen, for good.

    torch.compile can follow this, where only the batch is dynamic.
    """
    if not q.is_cuda or sizes.query_len < _FEWEST_QUERIES:
        return False
    rows = sizes.batch * (sizes.heads * sizes.query_len + sizes.kv_heads * sizes.key_len)
    if 2 * rows * (sizes.head_dim + sizes.value_dim) < _FEWEST_BYTES:
        return False
    return _take_a_place(q.device, q.dtype, precision, *sizes[1:])


@tracing.constant_when_compiled
def _take_a_place(device: torch.device, dtype: torch.dtype, precision: str, *counts: int) -> bool:
    sizes, options = Sizes(1, *counts), Options(1.0, static=True, precision=precision)
    pair = sizes.query_len, sizes.key_len
    if len(lengths) >= MOST_LENGTHS and pair not in lengths:
        return False
    if taken := Short().takes(Problem(gpus.describe(device), dtype, sizes, options)):
        lengths.add(pair)
    return taken
