"""Tells a kernel which blocks of keys a mask hides or leaves alone, and which tiles are longest."""

from __future__ import annotations

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.steps import variant
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import Tiling
from vortex_kernels.ops.attention.variants.program import Blocks

SOURCE = "attention/steps/mask_summary.cu"
BLOCKS_SOURCE = "attention/steps/block_summary.cu"
ORDER_SOURCE = "attention/schedule/tile_order.cu"
# Tiles are sorted between these lengths. Its time grows with the square of their number.
_SHORTEST_SORTED, _LONGEST_SORTED = 4096, 2**21


def is_worth_sorting(problem: Problem) -> bool:
    """Whether the costliest tiles start first. That gains 5% on documents, and at best 30%."""
    lengths = problem.sizes.query_len, problem.sizes.key_len
    in_range = all(_SHORTEST_SORTED <= length <= _LONGEST_SORTED for length in lengths)
    return in_range and problem.may_be_sparse and problem.packed_tokens is None


class Summaries:
    """Collects in `steps` what must run first. Launches with the same tiles share a summary."""

    def __init__(self, problem: Problem, operands: Operands, wanted: bool, sorts: bool) -> None:
        self._problem, self._operands, self._wanted, self._sorts = problem, operands, wanted, sorts
        self._made: dict[tuple[int, ...], View] = {}
        self._orders: dict[View, View] = {}
        self.steps: list[Step] = []
        if problem.variant and problem.blocks:
            own = {"kinds": operands.block_kinds, **variant.block_lists(problem.variant)}
            own["all_full"] = problem.variant.program.shows_all
            self.steps.append(_on_blocks("spread", own))

    def arguments(self, tiling: Tiling, transposed: bool = False) -> dict[str, Argument]:
        """Returns a kernel's arguments for the mask. Transposed, its tiles are of keys."""
        problem, operands = self._problem, self._operands
        axes, mask = (0, 1, 3, 2) if transposed else range(4), None
        if problem.mask and operands.mask:
            scores = (
                operands.batch,
                problem.sizes.heads,
                operands.longest_query,
                operands.longest_key,
            )
            mask = operands.mask.expanded(scores, problem.mask.broadcast).axes(*axes)
        if not (self._wanted and (mask or problem.blocks)):
            return {"mask": mask, "mask_summary": None, "tile_order": None}
        queries, keys = (tiling.keys, tiling.rows) if transposed else (tiling.queries, tiling.keys)
        tile = tiling.packed_heads, queries, keys
        if tile not in self._made:
            blocks = problem.blocks
            self._made[tile] = self._of_blocks(blocks, tile) if blocks else self._of_tensor(tile)
        summary = self._made[tile].axes(*axes)
        if self._sorts and summary not in self._orders:
            self._orders[summary] = self._order(summary)
        return {"mask": mask, "mask_summary": summary, "tile_order": self._orders.get(summary)}

    def _of_tensor(self, tile: tuple[int, ...]) -> View:
        mask = self._operands.mask
        assert mask and self._problem.mask
        summary = View.of_buffer(list(map(ceil_div, mask.sizes, (1, *tile))), torch.uint8)
        self.steps.append(on_mask("summarise", mask, summary=summary, **_named(tile)))
        return summary.compacted(self._problem.mask.broadcast)

    def _of_blocks(self, blocks: Blocks, tile: tuple[int, ...]) -> View:
        operands, kinds = self._operands, self._operands.block_kinds
        assert kinds
        if tile == (1, blocks.queries, blocks.keys):
            return kinds.compacted(blocks.broadcast)
        scores = *kinds.sizes[:2], operands.longest_query, operands.longest_key
        summary = View.of_buffer(list(map(ceil_div, scores, (1, *tile))), torch.uint8)
        own = {"block_queries": blocks.queries, "block_keys": blocks.keys, **_named(tile)}
        self.steps.append(_on_blocks("regroup", {"summary": summary, "kinds": kinds, **own}))
        return summary.compacted(blocks.broadcast)

    def _order(self, summary: View) -> View:
        both = View.of_buffer([2, summary.sizes[0], summary.sizes[2], 4], torch.int32)
        order, spans = (both.narrowed(0, half).axes(1, 2, 3) for half in (0, 1))
        own = {"sorted": order, "spans": spans, "summary": summary}
        self.steps.append(Step(ORDER_SOURCE, "sort_tiles", {}, own, "attention's order of tiles"))
        return order.compacted([summary.sizes[0] == 1])


def on_mask(entry_point: str, mask: View, **arguments: Argument) -> Step:
    title = f"attention's summary of a {str(mask.dtype).removeprefix('torch.')} mask"
    return Step(SOURCE, entry_point, {"MASK_T": mask.dtype}, {"mask": mask, **arguments}, title)


def _on_blocks(entry_point: str, arguments: dict[str, Argument]) -> Step:
    return Step(BLOCKS_SOURCE, entry_point, {}, arguments, "attention's summary of a BlockMask")


def _named(tile: tuple[int, ...]) -> dict[str, Argument]:
    return dict(zip(("tile_heads", "tile_queries", "tile_keys"), tile, strict=True))
