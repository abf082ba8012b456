"""Where a drop-in bakes a call's lengths in, so as to take the kernels for short sequences."""

from __future__ import annotations

from dataclasses import replace

from vortex_kernels.ops.attention import gpus
from vortex_kernels.ops.attention.kernels import Short
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.problem import describe
from vortex_kernels.ops.attention.tensors import Sizes, Tensors

MOST_LENGTHS = 4  # pairs in one process, as each is a compile
_FEWEST_QUERIES = 8  # Fewer are likely to be decoding, whose keys grow at each step.
_FEWEST_BYTES = 2**24  # of q, k, v and the output. Below this, a call waits for its launch.

lengths: set[tuple[int, ...]] = set()  # of the queries and the keys


def admit(tensors: Tensors, sizes: Sizes, options: Options) -> bool:
    """Whether to bake these lengths in. The first that gain from it are chosen, for good."""
    pair = sizes.query_len, sizes.key_len
    if not (options.may_bake and tensors.q.is_cuda and sizes.query_len >= _FEWEST_QUERIES):
        return False
    rows = sizes.batch * (sizes.heads * sizes.query_len + sizes.kv_heads * sizes.key_len)
    if 2 * rows * (sizes.head_dim + sizes.value_dim) < _FEWEST_BYTES:
        return False
    if len(lengths) >= MOST_LENGTHS and pair not in lengths:
        return False
    gpu, static = gpus.describe(tensors.q.device), replace(options, static=True)
    if taken := Short().takes(describe(tensors, sizes, static, gpu, exact=True)):
        lengths.add(pair)
    return taken
