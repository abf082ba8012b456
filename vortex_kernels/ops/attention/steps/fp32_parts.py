"""Cuts each float of a tensor into two parts in bf16, for the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.jit.binding.steps import Step, View, ceil_div

SOURCE = "attention/steps/fp32_parts.cu"


def step(floats: View, group: int, broadcast: Sequence[bool]) -> tuple[Step, View]:
    """With the result, in which each `group` columns have become twice as many."""
    source, width = floats.compacted(broadcast), 2 * group * ceil_div(floats.sizes[3], group)
    parts = View.of_buffer((*source.sizes[:3], width), torch.bfloat16)
    arguments = {"out": parts, "floats": source}
    cut = Step(SOURCE, "cut", {"GROUP": group}, arguments, "attention's pass over float32 inputs")
    return cut, parts.expanded((*floats.sizes[:3], width), broadcast)
