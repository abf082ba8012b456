"""What a problem asks of a kernel's tiles."""

from __future__ import annotations

from typing import NamedTuple

import torch

from vortex_kernels.ops.attention.call.gpus import Gpu
from vortex_kernels.ops.attention.call.problem import FEW_QUERIES, Problem

_FEW_KEYS = 512
_KEYS_FOR_SPARSE_TILES = 4096
_KEYS_FOR_A_STAGED_BIAS = 512
_HEADS_FOR_A_SHARED_BIAS = 32  # Each head gets as many SMs, so more would leave too many idle.
_TAKE_REGISTERS = {"mask", "softcap", "dropout_p", "variant"}


class Needs(NamedTuple):
    """All that a kernel's list of tilings depends on."""

    gpu: Gpu
    head_dim: int
    value_dim: int
    packed_heads: int = 1
    long_band: bool = False
    extra_registers: bool = False  # Dropout, or more work in the score step, takes some.
    sparse_keys: int = 0  # The mask may hide blocks of 128 rows and this many keys, each alone.
    low_blocks: bool = False  # It may hide others from each 64 rows.
    stages_bias: bool = False  # A bias is large, and can come through shared memory.
    fp32: bool = False
    few_keys: bool = False  # Many queries have a block or two of keys.
    scattered: bool = False  # As in `Source`.
    fp8_cache: bool = False
    queries: int = 0  # These two are 0 unless they are baked in.
    keys: int = 0
    shared_bias: bool = False  # The whole batch has one bias, in 16 bits.


def needs_of(problem: Problem) -> Needs:
    sizes, options = problem.sizes, problem.options
    # Any sequence in a cache may have one query, whatever the others have.
    packs = (
        sizes.query_len <= FEW_QUERIES or problem.source.is_scattered
    ) and not options.dropout_p
    group = sizes.heads // sizes.kv_heads if packs else 1
    return Needs(
        problem.gpu,
        sizes.head_dim,
        sizes.value_dim,
        packed_heads=next(n for n in range(min(group, 64), 0, -1) if group % n == 0),
        long_band=problem.band_keys > 2048,
        extra_registers=problem.has_biasing_extra or bool(problem.features & _TAKE_REGISTERS),
        sparse_keys=_sparse_keys(problem),
        low_blocks=problem.has_low_blocks,
        stages_bias=_stages_bias(problem),
        fp32=problem.dtype == torch.float32,
        few_keys=sizes.key_len <= _FEW_KEYS and sizes.query_len > FEW_QUERIES,
        scattered=problem.source.is_scattered,
        fp8_cache="FP8 cache" in problem.features,
        queries=sizes.query_len * options.static,
        keys=sizes.key_len * options.static,
        shared_bias=_is_shared_bias(problem),
    )


def _sparse_keys(problem: Problem) -> int:
    """Returns the keys in a block of the mask. A mask tensor does not say, but 128 is usual."""
    if problem.blocks:
        return 64 if problem.blocks.keys % 128 else 128
    return 128 * (problem.may_be_sparse and problem.band_keys >= _KEYS_FOR_SPARSE_TILES)


def _stages_bias(problem: Problem) -> bool:
    """Returns whether to stage a bias. A short one stays in L2, and is not worth a kernel."""
    mask, sizes = problem.mask, problem.sizes
    long = min(sizes.query_len, sizes.key_len) >= _KEYS_FOR_A_STAGED_BIAS
    return mask is not None and mask.in_boxes and long and sizes.head_dim <= 128


def _is_shared_bias(problem: Problem) -> bool:
    mask = problem.mask
    if mask is None or mask.dtype.itemsize != 2 or problem.sizes.heads > _HEADS_FOR_A_SHARED_BIAS:
        return False
    return mask.broadcast[0] and not any(mask.broadcast[2:])
