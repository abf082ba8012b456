"""All that the backward kernels' passes depend on, and its tensors as their steps see them."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from vortex_kernels.jit.binding.steps import Argument, Int, View, ceil_div
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps.views import Views
from vortex_kernels.ops.attention.tensors import Tensors

SLOT_ROWS = 64  # As in kernels_cu/attention/backward/pass.cuh.


class Wanted(NamedTuple):
    """What is asked for beside the gradients of q, k and v."""

    deterministic: bool = False
    mask_gradient: bool = False
    sink_gradient: bool = False
    captured_gradient: bool = False  # of a tensor that a score function reads


class Backward(NamedTuple):
    forward: Problem
    wanted: Wanted = Wanted()
    orders: tuple[tuple[int, ...], ...] = ((), ())  # of k's axes in memory, and of v's
    lse_gradient: bool = False

    @property
    def row_terms(self) -> int:
        """How many numbers are kept for each query."""
        mask = self.forward.mask
        return 2 + ((mask is not None and mask.is_bias) or self.forward.changes_scores)

    @property
    def transposed(self) -> Problem:
        """The forward problem with its keys as the queries, and its queries as the keys."""
        problem = self.forward
        sizes, options, mask = problem.sizes, problem.options, problem.mask
        if mask:
            batch, heads, queries, keys = mask.broadcast
            mask = mask._replace(broadcast=(batch, heads, keys, queries), in_pairs=False)
        lengths = {"query_len": sizes.key_len, "key_len": sizes.query_len}
        return problem._replace(
            sizes=sizes._replace(kv_heads=sizes.heads, **lengths),
            options=replace(options, left=options.right, right=options.left),
            mask=mask,
        )


class BackwardViews:
    """The inputs are `Tensors`, then `Results`, then the sums of the mask's gradient on four axes.

    dK and dV have `shares` heads for each of K's, each summed over a share of its query heads.
    """

    def __init__(self, backward: Backward, shares: int) -> None:
        problem = backward.forward
        sizes, rank, dtype = problem.sizes, len(problem.order), problem.dtype
        self.plain = views = Views(problem)
        self.shares = shares
        axes, first = views.batched_axes, len(Tensors._fields)
        out, self.grad_out = (View.of_input(first + i, rank, dtype).axes(*axes) for i in (0, 2))
        lse, grad_lse = (
            View.of_input(first + i, rank - 1, torch.float32).axes(*axes[:3]) for i in (1, 3)
        )
        self.grad_mask = View.of_input(first + 4, 4, torch.float32)

        q, k = (View.of_input(i, rank, dtype).sizes[:-1] for i in (0, 1))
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

        batch, heads, tokens, _ = views.q.sizes
        slots: Int = ceil_div(tokens, SLOT_ROWS)
        if views.query_starts:
            slots = tokens // SLOT_ROWS + views.batch
        self._slots = batch, heads, slots
        sink_terms = self.for_each_slot(SLOT_ROWS // 16) if backward.wanted.sink_gradient else None
        self.results = dq, dk, dv, sink_terms
        self.in_every_pass: dict[str, Argument] = {
            "lse": lse,
            "partial": None,
            "second_out": self.dv,
            "grad_q": self.dq,
            "result": out,
            "grad_lse": grad_lse if backward.lse_gradient else None,
            "row_terms": self.for_each_slot(backward.row_terms * SLOT_ROWS),
            "sink_terms": sink_terms,
        }

        views.tile_counter = View.of_buffer([1], torch.uint32)
        self.transposed = swapped = copy.copy(views)
        swapped.q, swapped.k, swapped.v = views.k, views.q, self.grad_out
        swapped.query_starts, swapped.key_starts = views.key_starts, views.query_starts
        swapped.longest_query, swapped.longest_key = views.longest_key, views.longest_query

    def for_each_slot(self, floats: int) -> View:
        return View.of_buffer((*self._slots, floats), torch.float32)
