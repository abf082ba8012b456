"""Finds the tiles that `tune_attention` measured as best for a problem."""

from __future__ import annotations

from vortex_kernels.jit.constants import Constant
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention import tiles
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.layout import compact_mask
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.specialisation import traits_of


def recall(
    model: str, inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu
) -> tiles.Choice | None:
    """The file only picks among today's alternatives, so it cannot ask for tiles that are wrong."""
    if inputs.q.dim() != 4 or (options.portable and gpu.is_hopper) or not records.has_any(model):
        return None
    if (tuning := records.recall(model, key(inputs, sizes, options, gpu))) is None:
        return None
    choices = tiles.alternatives(sizes, traits_of(inputs, sizes, options, gpu))
    return next((choice for choice in choices if constants(choice) == tuning.constants), None)


def any_key_length(model: str, inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu) -> bool:
    """Whether a problem with these queries has been tuned, on any keys."""
    start = key(inputs, sizes, options, gpu).partition("key_len=")[0]
    return any(stored.startswith(start) for stored in records.keys(model))


def key(inputs: Inputs, sizes: Sizes, options: Options, gpu: Gpu) -> str:
    """Users' files hold this text, so it must not change."""
    precision = "int8" if traits_of(inputs, sizes, options, gpu).kernel.is_int8 else "exact"
    words = [precision, str(inputs.q.dtype).removeprefix("torch.")]
    words += [f"{name}={size}" for name, size in sizes._asdict().items()]
    bounds = {"left": options.left, "right": options.right}
    words += [f"{name}={bound}" for name, bound in bounds.items() if bound is not None]
    if options.top_left and sizes.query_len != sizes.key_len:
        words.append("top_left")
    if options.softcap is not None:
        words.append("softcap")
    if inputs.sinks is not None:
        words.append("sinks")
    if inputs.mask is not None:
        mask = compact_mask(inputs.mask)
        words.append(f"mask={str(mask.dtype).removeprefix('torch.')}{list(mask.shape)}")
    return " ".join(words)


def constants(choice: tiles.Choice) -> dict[str, Constant]:
    """What tells the alternatives apart. The buffers follow from the shared memory that is left."""
    return {
        "TILE_ROWS": choice.tiling.rows,
        "TILE_KEYS": choice.tiling.keys,
        "OVERLAP": choice.tiling.overlap,
        "TAKE_TURNS": choice.tiling.take_turns,
        "SPLITS": choice.splits,
    }
