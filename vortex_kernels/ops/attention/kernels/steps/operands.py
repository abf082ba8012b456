"""A call's tensors as steps see them: on four axes, and with sizes that are read at each call."""

from __future__ import annotations

import copy

import torch

from vortex_kernels.jit.binding.steps import Argument, Int, View, ceil_div, minimum
from vortex_kernels.ops.attention.call.gradients import Backward, Upstream
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import EXTRAS, input_view

SLOT_ROWS = 64  # As in kernels_cu/attention/backward/pass.cuh.


class Operands:
    """Operands of a forward pass's results, and of its inputs: `Tensors`, then the tile counter."""

    def __init__(self, problem: Problem) -> None:
        rank, sizes, packed = len(problem.order), problem.sizes, problem.packed_tokens is not None
        self.batched_axes = batched = (0, 1, 2, 3) if rank == 4 else problem.source.token_axes
        if problem.tokens_first:
            batched = 0, 2, 1, 3
        q = input_view("q", rank, problem.dtype)
        self.q, self.k, self.v, k_rope = (
            input_view(name, rank, problem.dtype).axes(*batched) for name in (*"qkv", "k_rope")
        )
        self.k_rope = k_rope if problem.rope_dim else None
        self.query_starts = input_view("query_starts", 1, torch.int32) if packed else None
        self.key_starts = input_view("key_starts", 1, torch.int32) if packed else None
        vars(self).update(problem.source.views(problem))
        self.seed = input_view("seed", 1, torch.int64) if problem.options.dropout_p else None
        self.tile_counter = input_view("counter", 1, torch.uint32, ["counter"])
        self.extras: dict[str, Argument] = {extra.name: None for extra in EXTRAS}
        for extra, dtype, axes in problem.extras:
            view = input_view(extra.name, axes, dtype)
            self.extras[extra.name] = (
                view.axes(None, 0) if extra.by_sequence and axes == 1 else view
            )
        self.broadcast = [
            [axis is None or (bool(flags) and flags[axis]) for axis in self.batched_axes[:3]]
            for flags in problem.broadcast
        ]

        # The batch or the sequences, and the longest of each side. Packed, they are as stated.
        self.batch: Int = self.query_starts.sizes[0] - 1 if self.query_starts else self.q.sizes[0]
        self.longest_query: Int = sizes.query_len if packed else self.q.sizes[2]
        self.longest_key: Int = sizes.key_len if packed else self.k.sizes[2]
        self.mask: View | None = None  # It has size 1 where it is broadcast.
        if mask := problem.mask:
            view = _on_four_axes(input_view("mask", mask.rank, mask.dtype))
            self.mask = view.compacted(mask.broadcast)

        self.block_kinds: View | None = None  # The kind of each of a BlockMask's blocks, likewise.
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
        self.results = None if problem.source.into else out, problem.source.second_result(lse)
        out = input_view("into", rank, problem.dtype) if problem.source.into else out
        self.out, self.lse = out.axes(*batched), lse and lse.axes(*self.batched_axes[:3])


class BackwardOperands:
    """Operands of a backward pass's results, and of its inputs.

    The inputs are `Tensors`, then `Upstream`, then the sums of the mask's gradient.
    dK and dV have `shares` heads for each of K's, each summed over a share of its query heads.
    """

    def __init__(self, backward: Backward, shares: int, sums_queries: bool) -> None:
        problem = backward.forward
        sizes, rank, dtype = problem.sizes, len(problem.order), problem.dtype
        self.plain = operands = Operands(problem)
        self.shares = shares
        axes, others = operands.batched_axes, (*Upstream._fields, "grad_mask")
        out, self.grad_out = (
            input_view(name, rank, dtype, others).axes(*axes) for name in ("out", "grad_out")
        )
        lse, grad_lse = (
            input_view(name, rank - 1, torch.float32, others).axes(*axes[:3])
            for name in ("lse", "grad_lse")
        )
        mask_rank = problem.mask.rank if problem.mask else 0
        sums = _on_four_axes(input_view("grad_mask", mask_rank, torch.float32, others))
        steps = (step * minimum(1, n - 1) for n, step in zip(sums.sizes, sums.strides, strict=True))
        self.grad_mask = sums._replace(strides=tuple(steps))  # It broadcasts where its size is 1.

        q, k = (input_view(name, rank, dtype).sizes[:-1] for name in "qk")
        k = k[0], sizes.kv_heads * shares, *k[2:]
        dq, dk, dv = (
            View.of_buffer((*outer, width), dtype, order)
            for outer, width, order in zip(
                (q, k, k),
                (sizes.head_dim, sizes.head_dim, sizes.value_dim),
                (problem.order, *backward.orders),
                strict=True,
            )
        )
        self.dq, self.dk, self.dv = (gradient.axes(*axes) for gradient in (dq, dk, dv))

        batch, heads, tokens, _ = operands.q.sizes
        slots: Int = ceil_div(tokens, SLOT_ROWS)
        if operands.query_starts:
            slots = tokens // SLOT_ROWS + operands.batch
        sink_terms = View.of_buffer((batch, heads, slots, SLOT_ROWS // 16), torch.float32)
        # These are in the order of `Tensors`.
        self.results = dq, dk, dv, None, sink_terms if backward.wanted.sink_gradient else None
        self.query_sums, row_terms, ledger, counter = View.of_shared_buffer(
            torch.float32,
            (batch, heads, slots, SLOT_ROWS * sizes.head_dim * sums_queries),
            (batch, heads, slots, SLOT_ROWS * backward.row_terms),
            (1 + problem.gpu.multiprocessors + 2 * batch * heads,),
            (3,),
        )
        self.ledger, operands.tile_counter = (
            x._replace(dtype=torch.uint32) for x in (ledger, counter)
        )
        self.in_every_pass: dict[str, Argument] = {
            "lse": lse,
            "partial": None,
            "second_out": self.dv,
            "grad_q": self.dq,
            "result": out,
            "grad_lse": grad_lse if backward.lse_gradient else None,
            "row_terms": row_terms,
            "sink_terms": self.results[4],
        }

        self.transposed = swapped = copy.copy(operands)
        swapped.q, swapped.k, swapped.v = operands.k, operands.q, self.grad_out
        swapped.query_starts, swapped.key_starts = operands.key_starts, operands.query_starts
        swapped.longest_query, swapped.longest_key = operands.longest_key, operands.longest_query


def _on_four_axes(view: View) -> View:
    return view.axes(*[None] * (4 - len(view.sizes)), *range(len(view.sizes)))
