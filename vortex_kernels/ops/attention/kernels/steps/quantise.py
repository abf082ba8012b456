"""Rounds K and V to 8 bits, in the format of kernels_cu/attention/int8/format.cuh."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div, maximum, minimum
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.steps import mask_summary, variant
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import H100_COSTS, row_bytes
from vortex_kernels.ops.attention.reference.int8 import BLOCK_KEYS

COSTS = H100_COSTS._replace(tile_start_keys=512)  # A tile first quantises its queries.
_SCALES_BYTES = 128
_SMALLEST_ROUND = 256  # Packed sequences are quantised at least so many at a time.


def key_bytes(head_dim: int) -> int:
    return row_bytes(16 * ceil_div(head_dim, 32))


def steps(
    problem: Problem, tiling: Any, operands: Operands, attend: Step
) -> tuple[list[Step], dict[str, Argument]]:
    """Returns the pre-pass, which is in the kernel's own source, and the arguments that it adds."""
    sizes, keys = problem.sizes, operands.k.sizes[2]
    scaled = tiling.keys if tiling.fp8_values else BLOCK_KEYS  # So many keys share their scales.
    sequences, slots = operands.batch, operands.batch * ceil_div(keys, scaled)
    if problem.packed_tokens is not None:  # Their padding takes no more room than their keys do.
        sequences = minimum(operands.batch, maximum(_SMALLEST_ROUND, keys // scaled))
        slots = keys // scaled + sequences
    block = scaled * (key_bytes(sizes.head_dim) + tiling.fp8_values * sizes.value_dim)
    channels = 2 * 4 * sizes.head_dim
    size = sizes.kv_heads * (slots * (block + _SCALES_BYTES) + sequences * channels)
    before = []
    added: dict[str, Argument] = {"scratch": View.of_buffer([size], torch.uint8), "live_keys": None}
    added["round_size"] = sequences
    if problem.mask and operands.mask:
        broadcast = [problem.mask.broadcast[axis] for axis in (0, 1, 3)]
        heads = 1 if broadcast[1] else sizes.kv_heads
        live = View.of_buffer([operands.mask.sizes[0], heads, operands.mask.sizes[3]], torch.bool)
        before.append(mask_summary.on_mask("find_live_keys", operands.mask, live=live))
        added["live_keys"] = live.compacted(broadcast)
    elif problem.variant and problem.blocks:
        added["live_keys"] = live = View.of_buffer(
            [operands.batch, sizes.kv_heads, keys], torch.bool
        )
        header, captured = variant.header_and_arguments(problem.variant, operands)
        own: dict[str, Argument] = {
            "live": live,
            "group": sizes.heads // sizes.kv_heads,
            "queries": operands.q.sizes[2],
        }
        before.append(
            variant.on_blocks(problem.blocks[:2], header, "find_live_keys", own | captured)
        )
    arguments = {**attend.arguments, **added}
    return [*before, attend._replace(entry_point="quantise", arguments=arguments)], added
