"""How a call is cut into tiles: a model that chooses among a kernel's tilings by its costs.

Each distinct answer is a separate compile, so lengths only choose between a few broad classes.
"""

from __future__ import annotations

import functools
from typing import Any

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops.attention.call.problem import FEW_QUERIES, Problem
from vortex_kernels.ops.attention.kernels import Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs, needs_of
from vortex_kernels.ops.attention.kernels.steps import mask_summary
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling

_WORTH_A_LAUNCH = 0.98
# A second launch counts its queries from 0 again, which makes no difference to these features.
_SAME_FOR_ALL_ROWS = {"int8", "softcap", "sinks", "rope", "return_lse", "static"}
_USUAL_LENGTH = 2048
_FEWEST_KEYS_IN_A_SPLIT = 256
_KEYS_IN_A_LONG_SPLIT = 1024
# In a model that waits for the host, a layer takes hundreds of microseconds whatever we do.
_KEYS_WORTH_HOST_TIME = 2304  # Splitting fewer saves the GPU less than the merge costs the CPU.


@functools.cache
def tilings(kernel: Kernel[Any], needs: Needs) -> tuple[Tiling, ...]:
    return tuple(kernel.tilings(needs))


def choose(kernel: Kernel[Any], problem: Problem) -> tuple[Config, ...]:
    """Returns the launches of a call. Exact kernels make one, so as to need no memory."""
    if problem.source.is_scattered:
        return (_for_scattered_keys(kernel, problem),)
    if kernel.takes_all_keys:
        return (Config(tilings(kernel, needs_of(problem))[0]),)
    if problem.options.batch_invariant:
        return (_config(kernel, problem, for_any_lengths(kernel, problem)[0], 1),)
    cost, whole = _cheapest(kernel, problem)
    if not (kernel.parts_last_wave and problem.features <= _SAME_FOR_ALL_ROWS) or whole.splits > 1:
        return (whole,)
    # A last wave may leave most SMs idle. A launch of its own can split its keys.
    sizes, workers = problem.sizes, whole.tiling.workers(problem.gpu)
    waves = tile_count(problem, whole.tiling) // workers
    across = sizes.batch * sizes.heads // whole.tiling.packed_heads
    end = waves * workers // across * whole.tiling.queries
    if waves < 2 or not 0 < end < sizes.query_len or sizes.query_len <= FEW_QUERIES:
        return (whole,)
    (first_cost, first), (rest_cost, rest) = (
        _cheapest(kernel, problem._replace(sizes=sizes._replace(query_len=count)))
        for count in (end, sizes.query_len - end)
    )
    if first_cost + rest_cost + kernel.costs.launch >= _WORTH_A_LAUNCH * cost:
        return (whole,)
    return first._replace(end=end), rest._replace(start=end)


def alternatives(kernel: Kernel[Any], problem: Problem) -> list[Config]:
    """Returns the configs worth timing for one problem. The model's own choice comes first."""
    if kernel.takes_all_keys:
        return list(choose(kernel, problem))
    others = (
        _config(kernel, problem, tiling, splits)
        for tiling in kernel.worth_timing(needs_of(problem), problem.sizes.query_len)
        for splits in _splits(problem, tiling, problem.band_keys)
    )
    return list(dict.fromkeys([_cheapest(kernel, problem)[1], *others]))


def tile_count(problem: Problem, tiling: Tiling) -> int:
    """Returns the number of tiles. For packed sequences it is an estimate from above."""
    sizes = problem.sizes
    row_tiles = sizes.batch * ceil_div(max(1, sizes.query_len), tiling.queries)
    if (tokens := problem.packed_tokens) is not None:
        row_tiles = max(row_tiles, ceil_div(tokens, tiling.queries))  # The maximum may be wrong.
        row_tiles = min(row_tiles, tokens // tiling.queries + sizes.batch)
    return row_tiles * sizes.heads // tiling.packed_heads


def for_any_lengths(kernel: Kernel[Any], problem: Problem) -> tuple[Tiling, ...]:
    """Returns tilings that no length has a say in, tallest first."""
    sizes = problem.sizes._replace(query_len=_USUAL_LENGTH)
    if not problem.source.is_scattered:
        sizes = sizes._replace(key_len=_USUAL_LENGTH)
    found = tilings(kernel, needs_of(problem._replace(sizes=sizes)))
    if problem.options.batch_invariant and problem.source.is_scattered:
        keys = min(tiling.keys for tiling in found)  # A row's bits depend on its blocks of keys.
        return tuple(tiling.with_keys(keys) for tiling in found)
    return found


def _for_scattered_keys(kernel: Kernel[Any], problem: Problem) -> Config:
    """Returns the lowest tile that holds a sequence's queries. The device decides on splits."""
    tallest, *others = for_any_lengths(kernel, problem)
    enough = (tiling for tiling in reversed(others) if tiling.queries >= problem.sizes.query_len)
    return Config(next(enough, tallest), claims_tiles=kernel.persistent)


def _cheapest(kernel: Kernel[Any], problem: Problem) -> tuple[float, Config]:
    needs, keys, triangular = needs_of(problem), problem.band_keys, problem.is_triangular
    costs = kernel.costs

    def cost(tiling: Tiling, splits: int) -> float:
        load = tile_count(problem, tiling) * splits / tiling.workers(problem.gpu)
        waves = max(1, load / 2) if triangular else -(-load // 1)
        rows = tiling.rows * tiling.resident_blocks
        scores = waves * (keys / splits + costs.tile_start_keys) * rows
        scores /= costs.speed_by_rows[tiling.rows]
        return scores if splits == 1 else costs.split_penalty * scores + costs.merge

    ways = [(t, splits) for t in tilings(kernel, needs) for splits in _splits(problem, t, keys)]
    if problem.sizes.query_len <= 1:
        ways = [(t, min(splits, _most_decoding_splits(problem, t))) for t, splits in ways]
    best = min(ways, key=lambda way: cost(*way))
    if problem.options.host_bound and problem.sizes.query_len > 1:
        usual = tilings(kernel, needs._replace(packed_heads=1))[0], 1
        best = usual if cost(*usual) < cost(*best) + costs.compile else best
    return cost(*best), _config(kernel, problem, *best)


def _config(kernel: Kernel[Any], problem: Problem, tiling: Tiling, splits: int) -> Config:
    crowded = tile_count(problem, tiling) * splits > problem.gpu.multiprocessors
    # In rotation, the same few SMs could get all the tiles that leave a warpgroup idle.
    queries = problem.sizes.query_len
    ragged = queries > tiling.queries and -queries % tiling.queries >= 64
    claims_tiles = kernel.persistent and (problem.is_uneven or ragged) and crowded
    decoding = problem.sizes.query_len == 1 and problem.packed_tokens is None
    return Config(tiling, splits, claims_tiles, decoding, mask_summary.is_worth_sorting(problem))


def _most_decoding_splits(problem: Problem, tiling: Tiling) -> int:
    """Returns enough splits for half of the SMs, which can draw all that memory gives."""
    half = round(tiling.workers(problem.gpu) / 2 / tile_count(problem, tiling))
    return max(1, half, problem.band_keys // _KEYS_IN_A_LONG_SPLIT)


def _splits(problem: Problem, tiling: Tiling, keys: int) -> list[int]:
    if problem.options.host_bound and problem.sizes.query_len == 1 and keys < _KEYS_WORTH_HOST_TIME:
        return [1]
    # This bound on tiles * splits also bounds the memory for partial results.
    tiles = tile_count(problem, tiling)
    to_fill = [waves * tiling.workers(problem.gpu) // tiles for waves in (1, 2, 3)]
    return sorted({1, *(max(1, min(n, keys // _FEWEST_KEYS_IN_A_SPLIT)) for n in to_fill)})
