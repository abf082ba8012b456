"""What a kernel is given for score and mask functions: their CUDA, and the tensors they read."""

from __future__ import annotations

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View
from vortex_kernels.ops.attention.call.tensors import VARIANT_INPUTS
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.variants import cuda
from vortex_kernels.ops.attention.variants.program import FlexProgram, Variant

SOURCE = "attention/flex/blocks.cu"
_LISTS = {"counts": 3, "lists": 4, "full_counts": 3, "full_lists": 4}  # Each has its rank.


def header_and_arguments(
    variant: Variant | None, operands: Operands, backward: bool = False, learns: bool = False
) -> tuple[str, dict[str, Argument]]:
    """Returns a variant's CUDA and arguments. A launch that `learns` adds to the fp32 sums."""
    if variant is None:
        return "", {}
    program, learned = variant.program, variant.learned if learns else ()
    arguments = captured(program)
    if variant.blocks:
        arguments["block_kinds"] = operands.block_kinds
    first = len(program.tensors) + sum(x is not None for x in block_lists(variant).values())
    for position, slot in enumerate(learned, first):
        rank = 1 + max(1, program.tensors[slot][1])
        arguments[f"sums{slot}"] = _input(position, rank, torch.float32)
    size = variant.blocks[:2] if variant.blocks else None
    checks = "none" if backward else variant.checks  # A bad read has made the row's LSE NaN.
    return cuda.header(program, size, learned, checks), arguments


def captured(program: FlexProgram) -> dict[str, Argument]:
    return {
        f"tensor{slot}": _input(slot, rank, dtype)
        for slot, (dtype, rank) in enumerate(program.tensors)
    }


def block_lists(variant: Variant) -> dict[str, Argument]:
    count = 2 + 2 * variant.blocks.has_full if variant.blocks else 0
    return {
        name: _input(len(variant.program.tensors) + i, rank, torch.int32) if i < count else None
        for i, (name, rank) in enumerate(_LISTS.items())
    }


def on_blocks(
    block_size: tuple[int, int], header: str, entry_point: str, arguments: dict[str, Argument]
) -> Step:
    constants = {"BLOCK_QUERIES": block_size[0], "BLOCK_KEYS": block_size[1]}
    return Step(SOURCE, entry_point, constants, arguments, "a mask function", header)


def _input(position: int, rank: int, dtype: torch.dtype) -> View:
    view = View.of_input(VARIANT_INPUTS + position, rank, dtype)
    return view if rank else view.axes(None)
