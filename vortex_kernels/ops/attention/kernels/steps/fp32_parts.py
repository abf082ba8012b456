"""Cuts each float of a tensor into two 16-bit parts, for the tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.steps.operands import Operands

SOURCE = "attention/steps/fp32_parts.cu"
GAIN = 64  # Q and K are multiplied by it, so fp16 suits rows whose largest is 2^-9 to 2^9.


def constants(group: int, halves: bool) -> dict[str, Constant]:
    part, gain = (torch.float16, GAIN) if halves else (torch.bfloat16, 1)
    return {"PART_T": part, "GROUP": group, "GAIN": gain}


def steps(
    operands: Operands, key_group: int, value_group: int, scale: float, whole_queries: bool
) -> tuple[list[Step], dict[str, Argument]]:
    """Returns the passes that cut, and the kernel's arguments. Each group of columns doubles."""
    flag = View.of_buffer([1], torch.bool)
    cut_v, v, _ = _cut(operands.v, operands.broadcast[2], value_group, False, flag)
    cut_k, k, key_factors = _cut(operands.k, operands.broadcast[1], key_group, True, flag)
    cuts, q, query_factors = [cut_v, cut_k], _as_pairs(operands.q), None
    if not whole_queries:
        cut_q, q, query_factors = _cut(operands.q, operands.broadcast[0], key_group, True, flag)
        cuts.append(cut_q)
    factors = {"query_factors": query_factors, "key_factors": key_factors, "has_factors": flag}
    gain = GAIN if whole_queries else GAIN**2
    return cuts, {"q": q, "k": k, "v": v, "scale": scale / gain, **factors}


def _as_pairs(floats: View) -> View:
    """Returns the same memory, with each float as two 16-bit elements."""
    sizes, strides = (*floats.sizes[:3], 2 * floats.sizes[3]), floats.strides[:3]
    return View(floats.address, sizes, (*(2 * stride for stride in strides), 1), torch.bfloat16)


def _cut(
    floats: View, broadcast: Sequence[bool], group: int, halves: bool, flag: View
) -> tuple[Step, View, View | None]:
    source, width = floats.compacted(broadcast), 2 * group * ceil_div(floats.sizes[3], group)
    parts = View.of_buffer((*source.sizes[:3], width), torch.bfloat16)
    factors = View.of_buffer(source.sizes[:3], torch.float32) if halves else None
    arguments = {"out": parts, "factors": factors, "has_factors": flag, "floats": source}
    title = "attention's pass over float32 inputs"
    return (
        Step(SOURCE, "cut", constants(group, halves), arguments, title),
        parts.expanded((*floats.sizes[:3], width), broadcast),
        factors and factors.expanded(floats.sizes[:3], broadcast),
    )
