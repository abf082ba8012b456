"""Chooses the Hopper kernel's constants for a call. Needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention import tiles
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.layout import compact_mask, has_aligned_rows
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.tiles import Tiling, ceil_div

HOPPER_SOURCE = "attention/hopper.cu"
# Below this, folding the scale into the exponent would overflow the softmax's slack.
_SMALLEST_FOLDED_SCALE = 1e-30


@dataclass(frozen=True)
class Specialisation:
    constants: dict[str, Constant]
    tiling: Tiling
    splits: int
    units: int  # of work, as the scheduler counts them
    heads_per_section: int
    claims_tiles: bool  # from a shared counter, and not in rotation


def specialise(
    inputs: Inputs, sizes: Sizes, options: Options, multiprocessors: int
) -> Specialisation:
    """For inputs that are checked, not empty, and readable as they lie."""
    packed = inputs.query_starts is not None
    traits = tiles.Traits(
        banded=options.left is not None or options.right is not None,
        masked=inputs.mask is not None,
        packed=packed,
        softcap=options.softcap is not None,
    )
    tiling = tiles.choose_tiling(sizes, traits)
    if packed:
        row_tiles = len(inputs.q) // tiling.queries + sizes.batch
    else:
        row_tiles = sizes.batch * ceil_div(sizes.query_len, tiling.queries)
    tile_count = row_tiles * sizes.heads // tiling.packed_heads
    key_blocks = ceil_div(_longest_band(sizes, options, tiling), tiling.keys)
    splits = tiles.choose_splits(tile_count, key_blocks, multiprocessors)

    additive = inputs.mask is not None and inputs.mask.dtype != torch.bool
    constants: dict[str, Constant] = {
        "T": inputs.q.dtype,
        "HEAD_DIM": sizes.head_dim,
        "VALUE_DIM": sizes.value_dim,
        "QUERY_LEN": sizes.query_len if options.static else 0,
        "KEY_LEN": sizes.key_len if options.static else 0,
        "VARLEN": packed,
        "LEFT_BOUND": options.left is not None,
        "RIGHT_BOUND": options.right is not None,
        "SOFTCAP": traits.softcap,
        "SCALE_FIRST": traits.softcap or additive or options.scale < _SMALLEST_FOLDED_SCALE,
        "SINKS": inputs.sinks is not None,
        "SINK_T": torch.float32 if inputs.sinks is None else inputs.sinks.dtype,
        **_mask_constants(inputs.mask, tiling, packed),
        "TILE_ROWS": tiling.rows,
        "TILE_KEYS": tiling.keys,
        "PACKED_HEADS": tiling.packed_heads,
        "SPLIT": splits > 1,
        "STAGES": tiling.stages,
        "QUERY_STAGES": tiling.query_stages,
        "CLUSTER": tiling.cluster if splits == 1 else 1,
        "QUERY_IN_REGISTERS": tiling.query_in_registers,
        "OVERLAP": tiling.overlap,
        "TAKE_TURNS": tiling.take_turns,
        "STAGED_OUTPUT": tiling.staged_output and splits == 1,
        "STREAMED_KEYS": tiling.streamed_keys,
        "TUNE": tiling.tune,
    }
    units = tile_count * splits
    return Specialisation(
        constants,
        tiling,
        splits,
        units,
        tiles.heads_per_section(sizes, tiling, traits.uneven, multiprocessors),
        claims_tiles=traits.uneven and units > multiprocessors,
    )


def _longest_band(sizes: Sizes, options: Options, tiling: Tiling) -> int:
    """The most keys that one tile covers."""
    keys = sizes.key_len
    if options.top_left and options.right is not None:
        keys = min(keys, sizes.query_len + options.right)
    if options.left is not None and not options.top_left:
        keys = min(keys, sizes.query_len + options.left)
    if options.left is not None and options.right is not None:
        keys = min(keys, tiling.queries + options.left + options.right)
    return keys


def _mask_constants(mask: torch.Tensor | None, tiling: Tiling, packed: bool) -> dict[str, Constant]:
    if mask is None:
        return {"MASK": False, "MASK_T": torch.bool, "MASK_PER_ROW": False, "MASK_RUN": 1}
    mask = compact_mask(mask)
    per_row = mask.shape[2] > 1 or (mask.shape[1] > 1 and tiling.packed_heads > 1)
    in_pairs = mask.shape[2] > 1 and not packed and has_aligned_rows(mask, 2)
    run = 0 if mask.shape[3] == 1 else 2 if in_pairs else 1
    return {"MASK": True, "MASK_T": mask.dtype, "MASK_PER_ROW": per_row, "MASK_RUN": run}
