"""Chooses the kernel for a call, and its constants. Needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import torch

from vortex_kernels.jit.build.batch import Request
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention import auto, tiles
from vortex_kernels.ops.attention.decoding import KEYS_TO_A_CLASS
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.layout import compact_mask, has_aligned_rows
from vortex_kernels.ops.attention.merge import MERGE_SOURCE, merge_constants
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.passes import HALVES_SOURCE, Halves
from vortex_kernels.ops.attention.tiles import Choice
from vortex_kernels.ops.attention.tiling import WIDEST_ON_CHIP, Kernel, Tiling
from vortex_kernels.ops.plans import shipped_template

# Below this, folding the scale into the exponent would overflow the softmax's slack.
_SMALLEST_FOLDED_SCALE = 1e-30


@dataclass(frozen=True)
class Specialisation:
    constants: dict[str, Constant]
    tiling: Tiling
    splits: int
    units: int  # of work, as the scheduler counts them
    sections: tuple[int, int]
    claims_tiles: bool  # from a shared counter, and not in rotation

    @property
    def source(self) -> str:
        return self.tiling.kernel.value


def specialise(
    inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu, choice: Choice | None = None
) -> Specialisation:
    """For inputs that are checked, not empty, and readable as they lie."""
    packed = inputs.query_starts is not None
    traits = traits_of(inputs, sizes, options, gpu)
    tiling, splits = choice or tiles.choose(sizes, traits)
    units = tiles.tile_count(sizes, traits, tiling) * splits
    uneven = _is_uneven(inputs, options)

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
        **tiling.constants(),
        "SPLIT": splits > 1,
    }
    if traits.kernel is Kernel.HOPPER:
        # Measured to pay where the keys are few enough to be split, and to cost a little beyond.
        read_once = sizes.query_len * sizes.heads <= tiling.rows * sizes.kv_heads
        constants["STREAMED_KEYS"] = splits > 1 and read_once
    persistent = traits.kernel.is_wide or not traits.kernel.is_portable
    return Specialisation(
        constants,
        tiling,
        splits,
        units,
        tiles.sections(sizes, traits, tiling, uneven),
        claims_tiles=persistent and uneven and units > gpu.multiprocessors,
    )


def plan_launches(
    inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu, choice: Choice | None = None
) -> list[tuple[range, Specialisation]]:
    """The queries and the kernel of each. The exact kernel makes one, so as to need no memory."""
    traits, first = traits_of(inputs, sizes, options, gpu), sizes.query_len
    if choice and choice != tiles.choose(sizes, traits):
        return [(range(first), specialise(inputs, sizes, options, gpu, choice))]
    if traits.kernel is Kernel.HOPPER_INT8 and not _is_uneven(inputs, options):
        first = tiles.queries_in_full_waves(sizes, traits)
    ranges = [range(first)]
    if first < sizes.query_len:
        ranges.append(range(first, sizes.query_len))
        # The choice for the whole holds for its parts, and the pre-pass needs all the queries.
        options = replace(options, precision="int8", static=False)
    return [
        (rows, specialise(inputs, sizes._replace(query_len=len(rows)), options, gpu))
        for rows in ranges
    ]


def builds(launches: list[tuple[range, Specialisation]], arch: str) -> list[Request]:
    """Their kernels, and those that cut fp32 into halves and merge split keys."""
    wanted = []
    for _, kernel in launches:
        wanted.append((kernel.source, kernel.constants))
        if kernel.tiling.halves > 1:
            wanted += [(HALVES_SOURCE, {"GROUP": n}) for n in set(Halves.groups(kernel.tiling))]
        if kernel.splits > 1:
            dtype = cast(torch.dtype, kernel.constants["T"])
            wanted.append((MERGE_SOURCE, merge_constants(dtype, torch.float32, True, True)))
    return [Request(shipped_template(source), arch, constants) for source, constants in wanted]


def _is_uneven(inputs: Inputs, options: Options) -> bool:
    """Whether tiles may differ in their number of keys."""
    causes = options.left, options.right, inputs.query_starts, inputs.mask
    return any(cause is not None for cause in causes)


def traits_of(inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu) -> tiles.Traits:
    left, right = options.left, options.right
    key_len = sizes.key_len
    if sizes.query_len == 1 and key_len > 0:
        key_len = key_len // KEYS_TO_A_CLASS * KEYS_TO_A_CLASS or KEYS_TO_A_CLASS - 1
    keys = len(options.band(sizes.query_len, key_len))
    if left is not None and right is not None:
        keys = min(keys, left + right + 1)
    mask = None if inputs.mask is None else compact_mask(inputs.mask)
    hides_keys_only = mask is None or (mask.dtype == torch.bool and mask.shape[2] == 1)
    int8 = options.precision == "int8"
    fp32 = inputs.q.dtype == torch.float32 and not int8
    if fp32 or max(sizes.head_dim, sizes.value_dim) > WIDEST_ON_CHIP:
        hopper, portable = Kernel.HOPPER_WIDE, Kernel.PORTABLE_WIDE
    elif int8:
        hopper, portable = Kernel.HOPPER_INT8, Kernel.PORTABLE_INT8
    else:
        hopper, portable = Kernel.HOPPER, Kernel.PORTABLE
    traits = tiles.Traits(
        kernel=hopper if gpu.is_hopper and not options.portable else portable,
        gpu=gpu,
        band_keys=keys,
        triangular=right == 0 and left is None and keys < 1.5 * sizes.query_len,
        extra_registers=inputs.mask is not None or options.softcap is not None,
        work_per_score=options.softcap is not None or not hides_keys_only,
        packed_tokens=None if inputs.query_starts is None else len(inputs.q),
        fp32=fp32,
        host_bound=options.host_bound,
    )
    # No other pair of kernels has been timed on the GPUs that would run it.
    may_choose = options.precision == "auto" and traits.kernel is Kernel.HOPPER
    if may_choose and auto.int8_is_faster(sizes, traits):
        return replace(traits, kernel=Kernel.HOPPER_INT8)
    return traits


def _mask_constants(mask: torch.Tensor | None, tiling: Tiling, packed: bool) -> dict[str, Constant]:
    if mask is None:
        return {"MASK": False, "MASK_T": torch.bool, "MASK_PER_ROW": False, "MASK_RUN": 1}
    mask = compact_mask(mask)
    per_row = mask.shape[2] > 1 or (mask.shape[1] > 1 and tiling.packed_heads > 1)
    in_pairs = mask.shape[2] > 1 and not packed and has_aligned_rows(mask, 2)
    run = 0 if mask.shape[3] == 1 else 2 if in_pairs else 1
    return {"MASK": True, "MASK_T": mask.dtype, "MASK_PER_ROW": per_row, "MASK_RUN": run}
