"""A call's tensors as steps see them: on four axes, and with sizes that are read at each call."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.jit.binding.steps import Int, View, ceil_div
from vortex_kernels.ops.attention.paged.tensors import input_view
from vortex_kernels.ops.attention.problem import Pages, Problem
from vortex_kernels.ops.attention.tensors import Tensors


class Views:
    """The results, and the inputs: `Tensors` and then the tile counter, or `PagedTensors`."""

    def __init__(self, problem: Problem) -> None:
        rank, sizes, packed = len(problem.order), problem.sizes, problem.packed_tokens is not None
        # `[tokens, heads, ...]` becomes a batch of one.
        self.batched_axes = batched = (0, 1, 2, 3) if rank == 4 else (None, 1, 0, 2)
        if problem.tokens_first:
            batched = 0, 2, 1, 3
        own_input = input_view if problem.pages else _input
        q = own_input("q", rank, problem.dtype)
        self.q = q.axes(*batched)
        self.k, self.v = (_input(name, rank, problem.dtype).axes(*batched) for name in "kv")
        self.k_rope = (
            _input("k_rope", 3, problem.dtype).axes(*batched) if problem.rope_dim else None
        )
        self.sinks = problem.sink_dtype and own_input("sinks", 1, problem.sink_dtype)
        self.query_starts = _input("query_starts", 1, torch.int32) if packed else None
        self.key_starts = _input("key_starts", 1, torch.int32) if packed else None
        self.seed = _input("seed", 1, torch.int64) if problem.options.dropout_p else None
        self.alibi_slopes: View | None = None
        if problem.alibi_rank:
            slopes = own_input("alibi_slopes", problem.alibi_rank, torch.float32)
            self.alibi_slopes = slopes if problem.alibi_rank == 2 else slopes.axes(None, 0)
        self.tile_counter = View.of_input(len(Tensors._fields), 1, torch.uint32)
        if pages := problem.pages:
            self.k, self.v = _caches(problem, pages)
            self.query_starts = input_view("starts", 1, torch.int32) if pages.offsets else None
            self.key_starts = None
        self.broadcast = [
            [axis is None or (bool(flags) and flags[axis]) for axis in self.batched_axes[:3]]
            for flags in problem.broadcast
        ]

        # The batch or the sequences, and the longest of each side. Packed, they are as stated.
        self.batch: Int = self.query_starts.sizes[0] - 1 if self.query_starts else self.q.sizes[0]
        self.longest_query: Int = sizes.query_len if packed else self.q.sizes[2]
        self.longest_key: Int = sizes.key_len if packed else self.k.sizes[2]
        self.mask: View | None = None  # of size 1 where it is broadcast
        if mask := problem.mask:
            axes: list[Any] = [None] * (4 - mask.rank) + list(range(mask.rank))
            self.mask = _input("mask", mask.rank, mask.dtype).axes(*axes).compacted(mask.broadcast)

        self.block_kinds: View | None = None  # of a BlockMask's own blocks, likewise
        if blocks := problem.blocks:
            outer = zip(blocks.broadcast, self.q.sizes, strict=False)
            down = ceil_div(self.longest_query, blocks.queries)
            across = ceil_div(self.longest_key, blocks.keys)
            shape = *(1 if flat else size for flat, size in outer), down, across
            self.block_kinds = View.of_buffer(shape, torch.uint8)

        order, rows = problem.order, q.sizes[:-1]
        if problem.tokens_first:  # The LSE still has its heads first.
            order, rows = tuple(map(batched.index, order)), self.q.sizes[:-1]
        out = View.of_buffer((*q.sizes[:-1], sizes.value_dim), problem.dtype, order)
        lse = View.of_buffer(rows, torch.float32) if problem.options.return_lse else None
        self.results = out, lse
        self.out, self.lse = out.axes(*batched), lse and lse.axes(*self.batched_axes[:3])


def _caches(problem: Problem, pages: Pages) -> list[View]:
    """With the pages for a batch, and with a pair of FP8 values for one element."""
    if pages.latent:
        k = input_view("k_cache", 3, problem.dtype).axes(0, None, 1, 2)
        v = k.narrowed(3, 0, problem.sizes.value_dim)
    else:
        k, v = (input_view(f"{side}_cache", 4, problem.dtype).axes(0, 2, 1, 3) for side in "kv")
    return [_in_pairs(k), _in_pairs(v)] if pages.fp8 else [k, v]


def _in_pairs(rows: View) -> View:
    strides = *(stride // 2 for stride in rows.strides[:3]), 1
    return rows._replace(sizes=(*rows.sizes[:3], rows.sizes[3] // 2), strides=strides)


def _input(name: str, rank: int, dtype: torch.dtype) -> View:
    return View.of_input(Tensors._fields.index(name), rank, dtype)
