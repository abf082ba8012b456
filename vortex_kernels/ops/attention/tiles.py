"""How a call is cut into tiles: a cost model, fitted to the H100, that chooses from the tables.

Each distinct answer is a separate compile, so lengths only choose between a few broad classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from vortex_kernels.ops.attention import tile_tables
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.inputs import Sizes
from vortex_kernels.ops.attention.tiling import Kernel, Tiling, ceil_div

# The cost model counts scores, at the speed of the tallest tile. Shorter tiles have fewer
# warpgroups to hide each other's softmax.
_SPEED_BY_ROWS = {64: 0.6, 128: 0.85, 192: 1.0, 256: 1.0}
_TILE_START_KEYS = 128
_INT8_TILE_START_KEYS = 512  # It first quantises its queries.
_MERGE_SCORES = 40_000
_SPLIT_PENALTY = 1.1
_LAUNCH_SCORES = 110_000
_WORTH_A_LAUNCH = 0.98
_FEWEST_KEYS_IN_A_SPLIT = 256
_KEYS_WORTH_HOST_TIME = 2304  # Splitting fewer saves the GPU less than the merge costs the CPU.


@dataclass(frozen=True)
class Traits:
    """What else about a call bears on its tiles."""

    kernel: Kernel
    gpu: Gpu
    band_keys: int  # the most keys that one query sees
    triangular: bool = False  # the average tile covers about half the keys of the longest
    extra_registers: bool = False  # for a mask tensor or a cap
    work_per_score: bool = False  # a cap, a bias, or a mask that differs between queries
    packed_tokens: int | None = None
    fp32: bool = False
    host_bound: bool = False


class Choice(NamedTuple):
    tiling: Tiling
    splits: int  # into how many parts each tile's keys are split


def choose(sizes: Sizes, traits: Traits) -> Choice:
    return _choice(*_cheapest(sizes, traits)[1:])


def alternatives(sizes: Sizes, traits: Traits) -> list[Choice]:
    """What is worth timing for one problem. The table's own choice comes first."""
    needs = _needs(sizes, traits)
    others = (
        _choice(tiling, splits)
        for tiling in tile_tables.worth_timing(needs)
        # A tile with a whole warpgroup past the last query only wastes time.
        if traits.kernel is not Kernel.HOPPER
        or tiling.rows - 64 < sizes.query_len * needs.packed_heads
        for splits in _splits(sizes, traits, tiling)
    )
    return list(dict.fromkeys([choose(sizes, traits), *others]))


def queries_in_full_waves(sizes: Sizes, traits: Traits) -> int:
    """How many queries a first launch should take, where all tiles cost the same.

    The rest would leave most SMs idle in a last wave. A launch of their own can split their keys.
    """
    whole, tiling, splits = _cheapest(sizes, traits)
    workers = _workers(traits, tiling)
    waves = tile_count(sizes, traits, tiling) // workers
    across = sizes.batch * sizes.heads // tiling.packed_heads
    first = waves * workers // across * tiling.queries
    if splits > 1 or waves < 2 or not 0 < first < sizes.query_len:
        return sizes.query_len
    parts = (sizes._replace(query_len=count) for count in (first, sizes.query_len - first))
    cost = sum(_cheapest(part, traits)[0] for part in parts) + _LAUNCH_SCORES
    return first if cost < _WORTH_A_LAUNCH * whole else sizes.query_len


def tile_count(sizes: Sizes, traits: Traits, tiling: Tiling) -> int:
    """Exact for a batch. For packed sequences it is an estimate from above."""
    row_tiles = sizes.batch * ceil_div(max(1, sizes.query_len), tiling.queries)
    if (tokens := traits.packed_tokens) is not None:
        row_tiles = max(row_tiles, ceil_div(tokens, tiling.queries))  # The maximum may be wrong.
        row_tiles = min(row_tiles, tokens // tiling.queries + sizes.batch)
    return row_tiles * sizes.heads // tiling.packed_heads


def sections(sizes: Sizes, traits: Traits, tiling: Tiling, uneven: bool) -> tuple[int, int]:
    """How many heads the scheduler interleaves: in most sections, and in the last one."""
    if not uneven:
        return 1, 1
    sharing_keys = sizes.heads // sizes.kv_heads // tiling.packed_heads
    in_a_section = sharing_keys * ceil_div(max(1, sizes.query_len), tiling.queries)
    return sharing_keys, ceil_div(3 * _workers(traits, tiling), in_a_section) * sharing_keys


def _needs(sizes: Sizes, traits: Traits) -> tile_tables.Needs:
    group = sizes.heads // sizes.kv_heads
    short = sizes.query_len <= 64
    packed_heads = next(n for n in range(min(group, 64), 0, -1) if group % n == 0) if short else 1
    return tile_tables.Needs(
        *(traits.kernel, traits.gpu, sizes.head_dim, sizes.value_dim, packed_heads),
        long_band=traits.band_keys > 2048,
        extra_registers=traits.extra_registers,
        fp32=traits.fp32,
    )


def _cheapest(sizes: Sizes, traits: Traits) -> tuple[float, Tiling, int]:
    costs = (
        (_cost(sizes, traits, tiling, splits), tiling, splits)
        for tiling in tile_tables.table(_needs(sizes, traits))
        for splits in _splits(sizes, traits, tiling)
    )
    return min(costs, key=lambda each: each[0])


def _choice(tiling: Tiling, splits: int) -> Choice:
    return Choice(replace(tiling, staged_output=False) if splits > 1 else tiling, splits)


def _workers(traits: Traits, tiling: Tiling) -> int:
    return traits.gpu.multiprocessors * tiling.resident_blocks


def _splits(sizes: Sizes, traits: Traits, tiling: Tiling) -> list[int]:
    if traits.host_bound and sizes.query_len == 1 and traits.band_keys < _KEYS_WORTH_HOST_TIME:
        return [1]
    # This bound on tiles * splits also bounds the memory for partial results.
    tiles = tile_count(sizes, traits, tiling)
    to_fill = [waves * _workers(traits, tiling) // tiles for waves in (1, 2, 3)]
    most = traits.band_keys // _FEWEST_KEYS_IN_A_SPLIT
    return sorted({1, *(max(1, min(n, most)) for n in to_fill)})


def _cost(sizes: Sizes, traits: Traits, tiling: Tiling, splits: int) -> float:
    load = tile_count(sizes, traits, tiling) * splits / _workers(traits, tiling)
    waves = max(1, load / 2) if traits.triangular else -(-load // 1)
    start = _INT8_TILE_START_KEYS if traits.kernel.is_int8 else _TILE_START_KEYS
    rows = tiling.rows * tiling.resident_blocks
    cost = waves * (traits.band_keys / splits + start) * rows / _SPEED_BY_ROWS[tiling.rows]
    return cost if splits == 1 else _SPLIT_PENALTY * cost + _MERGE_SCORES
