"""Tells the kernel which blocks of keys a mask hides, and which it leaves alone."""

from __future__ import annotations

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div
from vortex_kernels.ops.attention.kernels.tiling import Tiling
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps.views import Views

SOURCE = "attention/steps/mask_summary.cu"


def steps(problem: Problem, tiling: Tiling, views: Views) -> tuple[list[Step], dict[str, Argument]]:
    """With the kernel's arguments for the mask."""
    if problem.mask is None or views.mask is None:
        return [], {"mask": None, "mask_summary": None}
    tile = {
        "tile_heads": tiling.packed_heads,
        "tile_queries": tiling.queries,
        "tile_keys": tiling.keys,
    }
    blocks = list(map(ceil_div, views.mask.sizes, (1, *tile.values())))
    summary, broadcast = View.of_buffer(blocks, torch.uint8), problem.mask.broadcast
    scores = views.batch, problem.sizes.heads, views.longest_query, views.longest_key
    return [on_mask("summarise", views.mask, summary=summary, **tile)], {
        "mask": views.mask.expanded(scores, broadcast),
        "mask_summary": summary.compacted(broadcast),
    }


def on_mask(entry_point: str, mask: View, **arguments: Argument) -> Step:
    title = f"attention's summary of a {str(mask.dtype).removeprefix('torch.')} mask"
    return Step(SOURCE, entry_point, {"MASK_T": mask.dtype}, {"mask": mask, **arguments}, title)
