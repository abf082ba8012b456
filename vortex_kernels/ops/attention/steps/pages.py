"""What a kernel is given for a cache of pages: the table, and room to divide the work in."""

from __future__ import annotations

import torch

from vortex_kernels.jit.binding.steps import Argument, View, ceil_div
from vortex_kernels.ops.attention.kernels.tiling import Config
from vortex_kernels.ops.attention.paged.tensors import input_view
from vortex_kernels.ops.attention.problem import Pages, Problem
from vortex_kernels.ops.attention.steps.split_keys import laid_out

# The room for partial results, in waves of tiles: as many as these bytes hold, within these bounds.
_PARTIAL_BYTES, _FEWEST_WAVES, _MOST_WAVES = 40 * 2**20, 2, 8


def arguments(problem: Problem, pages: Pages, config: Config) -> dict[str, Argument]:
    """PAGE_PARAMETERS, of kernels_cu/attention/paged/launch.cuh, and the buffers beside them."""
    tiling, heads, width = config.tiling, problem.sizes.heads, problem.sizes.value_dim
    workers = tiling.workers(problem.gpu)
    waves = _PARTIAL_BYTES // (workers * tiling.rows * width * 4)
    units = min(max(waves, _FEWEST_WAVES), _MOST_WAVES) * workers
    rows = ceil_div(units, heads // tiling.packed_heads) * tiling.queries

    # One buffer: the partial results, their LSEs with remainders, the counter and the divisions.
    lengths = input_view("key_lengths", 1, torch.int32)
    lses_at = rows * heads * width
    counter_at = lses_at + 4 * ceil_div(rows * heads, 2)
    buffer = View.of_buffer([counter_at + 4 * (lengths.sizes[0] + 2)], torch.float32)
    counter = buffer.narrowed(0, counter_at)._replace(dtype=torch.uint32)
    return {
        "page_table": input_view("page_table", 2, torch.int32) if pages.size else None,
        "lengths": lengths,
        "key_scales": pages.k_scaling.view("k_scale"),
        "value_scales": pages.v_scaling.view("v_scale"),
        "key_scale": pages.k_scaling.number,
        "value_scale": pages.v_scaling.number,
        "partial": laid_out(buffer, rows, heads, width).axes(None, 1, 0, 2),
        "partial_lse": laid_out(buffer.moved(lses_at), rows, heads, 2).axes(None, 1, 0),
        "tile_counter": counter if config.claims_tiles else None,
        "divisions": buffer.narrowed(0, counter_at + 4)._replace(dtype=torch.int32),
        "workers": workers,
    }
