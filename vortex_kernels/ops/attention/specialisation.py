"""Chooses the Hopper kernel's constants for a call. Needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import torch

from vortex_kernels.jit.batch import Request
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention import auto, tiles
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.layout import compact_mask, has_aligned_rows
from vortex_kernels.ops.attention.merge import MERGE_SOURCE, merge_constants
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.tiles import Choice, Tiling
from vortex_kernels.ops.plans import shipped_template

HOPPER_SOURCE = "attention/hopper.cu"
INT8_SOURCE = "attention/int8.cu"
H100_MULTIPROCESSORS = 132
# Below this, folding the scale into the exponent would overflow the softmax's slack.
_SMALLEST_FOLDED_SCALE = 1e-30


@dataclass(frozen=True)
class Specialisation:
    source: str
    constants: dict[str, Constant]
    tiling: Tiling
    splits: int
    units: int  # of work, as the scheduler counts them
    sections: tuple[int, int]
    claims_tiles: bool  # from a shared counter, and not in rotation


def specialise(
    inputs: Inputs,
    sizes: Sizes,
    options: Options,
    multiprocessors: int,
    choice: Choice | None = None,
) -> Specialisation:
    """For inputs that are checked, not empty, and readable as they lie."""
    packed = inputs.query_starts is not None
    traits = traits_of(inputs, sizes, options)
    tiling, splits = choice or tiles.choose(sizes, traits, multiprocessors)
    units = tiles.tile_count(sizes, traits, tiling) * splits
    uneven = _is_uneven(inputs, options)
    read_once = sizes.query_len * sizes.heads <= tiling.rows * sizes.kv_heads

    softcap = options.softcap is not None
    additive = inputs.mask is not None and inputs.mask.dtype != torch.bool
    constants: dict[str, Constant] = {
        "T": inputs.q.dtype,
        "HEAD_DIM": sizes.head_dim,
        "VALUE_DIM": sizes.value_dim,
        "ROPE_DIM": inputs.rope_dim,
        "QUERY_LEN": sizes.query_len if options.static else 0,
        "KEY_LEN": sizes.key_len if options.static else 0,
        "VARLEN": packed,
        "LEFT_BOUND": options.left is not None,
        "RIGHT_BOUND": options.right is not None,
        "SOFTCAP": softcap,
        "SCALE_FIRST": softcap or additive or options.scale < _SMALLEST_FOLDED_SCALE,
        "SINKS": inputs.sinks is not None,
        "SINK_T": torch.float32 if inputs.sinks is None else inputs.sinks.dtype,
        **_mask_constants(inputs.mask, tiling, packed),
        "TILE_ROWS": tiling.rows,
        "TILE_KEYS": tiling.keys,
        "PACKED_HEADS": tiling.packed_heads,
        "SPLIT": splits > 1,
        "STAGES": tiling.stages,
        "QUERY_STAGES": tiling.query_stages,
        "OVERLAP": tiling.overlap,
        "TAKE_TURNS": tiling.take_turns,
        "STAGED_OUTPUT": tiling.staged_output,
        # Measured to pay where the keys are few enough to be split, and to cost a little beyond.
        "STREAMED_KEYS": splits > 1 and read_once,
    }
    if traits.int8:
        constants["VALUE_CHUNK"] = tiling.value_chunk
    return Specialisation(
        INT8_SOURCE if traits.int8 else HOPPER_SOURCE,
        constants,
        tiling,
        splits,
        units,
        tiles.sections(sizes, tiling, uneven, multiprocessors),
        claims_tiles=uneven and units > multiprocessors,
    )


def plan_launches(
    inputs: Inputs,
    sizes: Sizes,
    options: Options,
    multiprocessors: int,
    choice: Choice | None = None,
) -> list[tuple[range, Specialisation]]:
    """The queries and the kernel of each. The exact kernel makes one, so as to need no memory."""
    traits, first = traits_of(inputs, sizes, options), sizes.query_len
    if choice and choice != tiles.choose(sizes, traits, multiprocessors):
        return [(range(first), specialise(inputs, sizes, options, multiprocessors, choice))]
    if traits.int8 and not _is_uneven(inputs, options):
        first = tiles.queries_in_full_waves(sizes, traits, multiprocessors)
    ranges = [range(first)]
    if first < sizes.query_len:
        ranges.append(range(first, sizes.query_len))
        # The choice for the whole holds for its parts, and the pre-pass needs all the queries.
        options = replace(options, precision="int8", static=False)
    return [
        (rows, specialise(inputs, sizes._replace(query_len=len(rows)), options, multiprocessors))
        for rows in ranges
    ]


def builds(launches: list[tuple[range, Specialisation]]) -> list[Request]:
    """Their kernels, and the one that merges split keys."""
    wanted = []
    for _, kernel in launches:
        wanted.append((kernel.source, kernel.constants))
        if kernel.splits > 1:
            dtype = cast(torch.dtype, kernel.constants["T"])
            wanted.append((MERGE_SOURCE, merge_constants(dtype, torch.float32, True, True)))
    return [Request(shipped_template(source), "sm_90a", constants) for source, constants in wanted]


def _is_uneven(inputs: Inputs, options: Options) -> bool:
    """Whether tiles may differ in their number of keys."""
    causes = options.left, options.right, inputs.query_starts, inputs.mask
    return any(cause is not None for cause in causes)


def traits_of(inputs: Inputs, sizes: Sizes, options: Options) -> tiles.Traits:
    left, right = options.left, options.right
    keys = len(options.band(sizes.query_len, sizes.key_len))
    if left is not None and right is not None:
        keys = min(keys, left + right + 1)
    mask = None if inputs.mask is None else compact_mask(inputs.mask)
    hides_keys_only = mask is None or (mask.dtype == torch.bool and mask.shape[2] == 1)
    traits = tiles.Traits(
        band_keys=keys,
        triangular=right == 0 and left is None and keys < 1.5 * sizes.query_len,
        extra_registers=inputs.mask is not None or options.softcap is not None,
        work_per_score=options.softcap is not None or not hides_keys_only,
        packed_tokens=None if inputs.query_starts is None else len(inputs.q),
    )
    faster = options.precision == "auto" and auto.int8_is_faster(sizes, traits)
    return replace(traits, int8=faster or options.precision == "int8")


def _mask_constants(mask: torch.Tensor | None, tiling: Tiling, packed: bool) -> dict[str, Constant]:
    if mask is None:
        return {"MASK": False, "MASK_T": torch.bool, "MASK_PER_ROW": False, "MASK_RUN": 1}
    mask = compact_mask(mask)
    per_row = mask.shape[2] > 1 or (mask.shape[1] > 1 and tiling.packed_heads > 1)
    in_pairs = mask.shape[2] > 1 and not packed and has_aligned_rows(mask, 2)
    run = 0 if mask.shape[3] == 1 else 2 if in_pairs else 1
    return {"MASK": True, "MASK_T": mask.dtype, "MASK_PER_ROW": per_row, "MASK_RUN": run}
