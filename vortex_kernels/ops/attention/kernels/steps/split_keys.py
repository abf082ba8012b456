"""Where a tile's keys are split between thread blocks, each writes a partial result in fp32."""

from __future__ import annotations

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View
from vortex_kernels.jit.constants import Constant

SOURCE = "attention/steps/merge.cu"


def steps(out: View, lse: View | None, splits: int) -> tuple[list[Step], dict[str, Argument]]:
    """Returns the merge that follows the kernel, and the kernel's arguments for its results."""
    if splits == 1:
        return [], {"out": out, "lse": lse, "partial": None}
    batch, heads, queries, width = out.sizes
    rows = splits * batch * heads * queries
    # One buffer: the outputs, then each LSE with what rounding took from it.
    buffer = View.of_buffer([rows * (width + 2)], torch.float32)
    parts = buffer.reshaped(splits, *out.sizes)
    lses = buffer.moved(rows * width).reshaped(splits, batch, heads, queries, 2).axes(0, 1, 2, 3)
    arguments = {
        "out": out,
        "lse": lse,
        "first": parts.axes(1, 2, 3, 4),
        "rest": parts.narrowed(0, 1),
    }
    arguments |= {"first_lse": lses.axes(1, 2, 3), "rest_lse": lses.narrowed(0, 1)}
    constants = merge_constants(out.dtype, torch.float32, aligned=True, remainders=True)
    merge = Step(SOURCE, "merge", constants, arguments, "attention's merge of split keys")
    # The kernel counts the splits as more of the batch, and reads no size of these.
    return [merge], {"out": out, "lse": arguments["first_lse"], "partial": arguments["first"]}


def merge_constants(
    out: torch.dtype, parts: torch.dtype, aligned: bool, remainders: bool
) -> dict[str, Constant]:
    run = 16 // parts.itemsize if aligned else 1
    return {"T": out, "PART_T": parts, "RUN": run, "REMAINDERS": remainders}
