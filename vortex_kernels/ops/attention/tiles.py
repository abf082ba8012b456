"""How a call is cut into tiles: pure functions of its sizes, filled in from H100 measurements.

Each distinct answer is a separate compile, so lengths only choose between a few broad classes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from vortex_kernels.ops.attention.inputs import Sizes
from vortex_kernels.ops.attention.quantisation import BLOCK_KEYS

MAX_SHARED_BYTES = 227 * 1024
# A thread holds `value_dim / 2 + keys / 2` accumulators, and `keys / 4` more with overlap. Past
# these it spills.
_ACCUMULATORS_BY_ROWS = {64: 208, 128: 208, 192: 128, 256: 80}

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


@dataclass(frozen=True)
class Tiling:
    """See kernels_cu/attention/constants.cuh for the meaning of each field."""

    rows: int
    keys: int
    overlap: bool = True
    take_turns: bool = False
    stages: int = 2
    query_stages: int = 1
    staged_output: bool = False
    packed_heads: int = 1
    value_chunk: int = 0  # above 0 for the 8-bit kernel

    @property
    def queries(self) -> int:
        return self.rows // self.packed_heads

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        key_row, value_row = _row_bytes(head_dim), _row_bytes(value_dim)
        block = self.keys * (key_row + value_row)
        if self.value_chunk:
            block = quantised_block_bytes(head_dim, value_dim + 8)  # with its rows of ones
        barriers_and_tiles = 1024
        return (
            self.query_stages * self.rows * key_row
            + self.stages * block
            + self.staged_output * self.rows * value_row
            + barriers_and_tiles
        )


@dataclass(frozen=True)
class Traits:
    """What else about a call bears on its tiles."""

    band_keys: int  # the most keys that one query sees
    triangular: bool = False  # the average tile covers about half the keys of the longest
    extra_registers: bool = False  # for a mask tensor or a cap
    work_per_score: bool = False  # a cap, a bias, or a mask that differs between queries
    packed_tokens: int | None = None
    int8: bool = False


class Choice(NamedTuple):
    tiling: Tiling
    splits: int  # into how many parts each tile's keys are split


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def choose(sizes: Sizes, traits: Traits, multiprocessors: int) -> Choice:
    return _choice(*_cheapest(sizes, traits, multiprocessors)[1:])


def alternatives(sizes: Sizes, traits: Traits, multiprocessors: int) -> list[Choice]:
    """What is worth timing for one problem. The table's own choice comes first."""
    usual = choose(sizes, traits, multiprocessors)
    widths, packed_heads = (sizes.head_dim, sizes.value_dim), usual.tiling.packed_heads
    if traits.int8:
        tilings = list(int8_table(*widths, packed_heads, traits.extra_registers))
    else:
        tilings = [
            fitted
            for shape in _shapes(sizes.value_dim, traits.extra_registers)
            # A tile with a whole warpgroup past the last query only wastes time.
            if shape.rows - 64 < sizes.query_len * packed_heads
            if (fitted := _fitted(replace(shape, packed_heads=packed_heads), *widths))
        ]
    others = (
        _choice(tiling, splits)
        for tiling in tilings
        for splits in _splits(tile_count(sizes, traits, tiling), traits, multiprocessors)
    )
    return list(dict.fromkeys([usual, *others]))


def _shapes(value_dim: int, extra_registers: bool) -> Iterator[Tiling]:
    for rows, most in _ACCUMULATORS_BY_ROWS.items():
        for keys in (64, 128) if extra_registers else (64, 96, 128):
            held = value_dim // 2 + keys // 2
            for take_turns in (False, True)[: rows // 64] if held <= most else ():
                yield Tiling(rows, keys, overlap=held + keys // 4 <= most, take_turns=take_turns)


def _choice(tiling: Tiling, splits: int) -> Choice:
    return Choice(replace(tiling, staged_output=False) if splits > 1 else tiling, splits)


def _splits(tiles: int, traits: Traits, multiprocessors: int) -> list[int]:
    # This bound on tiles * splits also bounds the memory for partial results.
    to_fill = [waves * multiprocessors // tiles for waves in (1, 2, 3)]
    most = traits.band_keys // _FEWEST_KEYS_IN_A_SPLIT
    return sorted({1, *(max(1, min(n, most)) for n in to_fill)})


def queries_in_full_waves(sizes: Sizes, traits: Traits, multiprocessors: int) -> int:
    """How many queries a first launch should take, where all tiles cost the same.

    The rest would leave most SMs idle in a last wave. A launch of their own can split their keys.
    """
    whole, tiling, splits = _cheapest(sizes, traits, multiprocessors)
    waves = tile_count(sizes, traits, tiling) // multiprocessors
    across = sizes.batch * sizes.heads // tiling.packed_heads
    first = waves * multiprocessors // across * tiling.queries
    if splits > 1 or waves < 2 or not 0 < first < sizes.query_len:
        return sizes.query_len
    parts = (sizes._replace(query_len=count) for count in (first, sizes.query_len - first))
    cost = sum(_cheapest(part, traits, multiprocessors)[0] for part in parts) + _LAUNCH_SCORES
    return first if cost < _WORTH_A_LAUNCH * whole else sizes.query_len


def _cheapest(sizes: Sizes, traits: Traits, multiprocessors: int) -> tuple[float, Tiling, int]:
    group = sizes.heads // sizes.kv_heads
    short = sizes.query_len <= 64
    packed_heads = next(n for n in range(min(group, 64), 0, -1) if group % n == 0) if short else 1
    widths = sizes.head_dim, sizes.value_dim
    if traits.int8:
        tilings = int8_table(*widths, packed_heads, traits.extra_registers)
    else:
        tilings = table(*widths, packed_heads, traits.band_keys > 2048, traits.extra_registers)
    best: tuple[float, Tiling, int] | None = None
    for tiling in tilings:
        tiles = tile_count(sizes, traits, tiling)
        for splits in _splits(tiles, traits, multiprocessors):
            cost = _cost(tiling, tiles, splits, traits, multiprocessors)
            if best is None or cost < best[0]:
                best = cost, tiling, splits
    assert best is not None
    return best


@functools.cache
def table(
    head_dim: int, value_dim: int, packed_heads: int, long_band: bool, extra_registers: bool
) -> tuple[Tiling, ...]:
    """The tilings to choose from, tallest first."""
    if extra_registers and value_dim <= 64:
        tall = Tiling(256, 64, overlap=False)
    elif extra_registers and value_dim <= 128:
        tall = Tiling(192, 64, take_turns=True)
    elif extra_registers:
        tall = Tiling(128, 64, overlap=value_dim <= 192, take_turns=value_dim > 192)
    elif value_dim <= 32 and head_dim <= 64 and long_band:
        tall = Tiling(256, 128, overlap=False, take_turns=True)
    elif value_dim <= 64 and head_dim <= 128 and long_band:
        tall = Tiling(256, 96, overlap=False)
    elif value_dim <= 96:
        tall = Tiling(256, 64, overlap=value_dim <= 64)
    elif value_dim <= 160:
        tall = Tiling(192, 64, take_turns=True)
    else:
        tall = Tiling(128, 80)
    medium = Tiling(128, 128 if max(head_dim, value_dim) <= 64 else 64)
    low = Tiling(64, 128 if max(head_dim, value_dim) <= 128 else 64)
    shapes = [tall, low] if tall.rows == medium.rows else [tall, medium, low]
    return tuple(
        _with_buffers(replace(shape, packed_heads=packed_heads), head_dim, value_dim)
        for shape in shapes
    )


@functools.cache
def int8_table(
    head_dim: int, value_dim: int, packed_heads: int, extra_registers: bool
) -> tuple[Tiling, ...]:
    """The same for the 8-bit kernel, which holds a chunk of P V beside the output."""
    tallest = (256 if value_dim <= 64 and head_dim <= 128 else 192) if value_dim <= 128 else 128
    if extra_registers:
        tallest = min(192, tallest)
    heights = sorted({tallest, 128, 64}, reverse=True)
    shape = Tiling(0, BLOCK_KEYS, overlap=False, packed_heads=packed_heads, value_chunk=128)
    return tuple(_with_buffers(replace(shape, rows=n), head_dim, value_dim) for n in heights)


def quantised_block_bytes(head_dim: int, value_dim: int) -> int:
    """Of K and V; see kernels_cu/attention/int8_format.cuh."""
    return BLOCK_KEYS * (_row_bytes(16 * ceil_div(head_dim, 32)) + value_dim)


def tile_count(sizes: Sizes, traits: Traits, tiling: Tiling) -> int:
    """Exact for a batch. For packed sequences it is an estimate from above."""
    row_tiles = sizes.batch * ceil_div(max(1, sizes.query_len), tiling.queries)
    if (tokens := traits.packed_tokens) is not None:
        row_tiles = max(row_tiles, ceil_div(tokens, tiling.queries))  # The maximum may be wrong.
        row_tiles = min(row_tiles, tokens // tiling.queries + sizes.batch)
    return row_tiles * sizes.heads // tiling.packed_heads


def sections(sizes: Sizes, tiling: Tiling, uneven: bool, multiprocessors: int) -> tuple[int, int]:
    """How many heads the scheduler interleaves: in most sections, and in the last one."""
    if not uneven:
        return 1, 1
    sharing_keys = sizes.heads // sizes.kv_heads // tiling.packed_heads
    row_tiles = ceil_div(max(1, sizes.query_len), tiling.queries)
    return sharing_keys, ceil_div(3 * multiprocessors, row_tiles * sharing_keys) * sharing_keys


def _cost(tiling: Tiling, tiles: int, splits: int, traits: Traits, multiprocessors: int) -> float:
    load = tiles * splits / multiprocessors
    waves = max(1, load / 2) if traits.triangular else -(-load // 1)
    keys = traits.band_keys / splits + (_INT8_TILE_START_KEYS if traits.int8 else _TILE_START_KEYS)
    cost = waves * keys * tiling.rows / _SPEED_BY_ROWS[tiling.rows]
    return cost if splits == 1 else _SPLIT_PENALTY * cost + _MERGE_SCORES


def _with_buffers(shape: Tiling, head_dim: int, value_dim: int) -> Tiling:
    fitted = _fitted(shape, head_dim, value_dim)
    assert fitted is not None
    return fitted


def _fitted(shape: Tiling, head_dim: int, value_dim: int) -> Tiling | None:
    """Spends the shared memory. A staged output gains more than a third stage does."""
    deepest = 2 if shape.rows == 64 else 4  # Decoding is slower with more loads in flight.
    options = (
        replace(shape, staged_output=staged, stages=min(stages, deepest), query_stages=query_stages)
        for staged in ((True, False) if shape.packed_heads == 1 else (False,))
        for stages, query_stages in ((4, 2), (3, 2), (3, 1), (2, 1))
    )
    fitting = (o for o in options if o.shared_bytes(head_dim, value_dim) <= MAX_SHARED_BYTES)
    return next(fitting, None)


def panel_columns(columns: int) -> int:
    """As in vortex::SwizzledTile."""
    return 32 if columns <= 32 or columns % 64 == 32 else 64


def _row_bytes(columns: int) -> int:
    panel = panel_columns(columns)
    return 2 * panel * ceil_div(columns, panel)
