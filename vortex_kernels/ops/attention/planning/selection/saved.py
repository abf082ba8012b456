"""Finds the tiles that `tune_attention` measured as best for a problem."""

from __future__ import annotations

import re
from typing import Any

from vortex_kernels.jit.constants import Constant
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels import Kernel
from vortex_kernels.ops.attention.kernels.tiling import Config
from vortex_kernels.ops.attention.planning.selection import cost_model

# The key spells these out, or they have no bearing on the best tiles. It names any other option.
_UNNAMED = {"left", "right", "top_left", "softcap", "return_lse", "static", "portable"}


def recall(model: str, kernel: Kernel[Any], problem: Problem) -> Config | None:
    """Returns the tuned config, if any. The file only picks among today's, so none is wrong."""
    if len(problem.order) != 4 or (problem.options.portable and problem.gpu.is_hopper):
        return None
    if (tuning := records.recall(model, key(problem))) is None:
        return None
    configs = cost_model.alternatives(kernel, problem)
    return next((config for config in configs if constants(config) == tuning.constants), None)


def lengths(model: str) -> set[tuple[int, ...]]:
    """Returns the query and key lengths of all that was tuned. A result is for those alone."""
    found = (re.search(r"query_len=(\d+) key_len=(\d+)", each) for each in records.keys(model))
    return {tuple(map(int, match.groups())) for match in found if match}


def key(problem: Problem) -> str:
    """Returns a problem's name in users' tuning files, which must not change."""
    sizes, options, mask = problem.sizes, problem.options, problem.mask
    precision = "int8" if options.precision == "int8" else "exact"
    names = "batch", "heads", "kv_heads", "query_len", "key_len", "head_dim", "value_dim"
    words = [precision, str(problem.dtype).removeprefix("torch.")]
    words += [f"{name}={getattr(sizes, name)}" for name in names]
    bounds = {"left": options.left, "right": options.right}
    words += [f"{name}={bound}" for name, bound in bounds.items() if bound is not None]
    words += ["top_left"] * (options.top_left and sizes.query_len != sizes.key_len)
    words += ["softcap"] * (options.softcap is not None)
    words += [extra.feature.lower() for extra, _, _ in problem.extras]
    if mask:
        scores = sizes.batch, sizes.heads, sizes.query_len, sizes.key_len
        shape = [1 if flat else size for size, flat in zip(scores, mask.broadcast, strict=True)]
        words.append(f"mask={str(mask.dtype).removeprefix('torch.')}{shape}")
    return " ".join(words + sorted(options.features - _UNNAMED))


def constants(config: Config) -> dict[str, Constant]:
    """Returns what tells the alternatives apart. Buffers follow from the memory that is left."""
    own, names = config.tiling.constants(), ("TILE_ROWS", "TILE_KEYS", "OVERLAP", "TAKE_TURNS")
    return {name: own.get(name, False) for name in names} | {"SPLITS": config.splits}
