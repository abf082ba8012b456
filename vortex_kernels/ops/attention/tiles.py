"""How a call is cut into tiles: pure functions of its sizes, filled in from H100 measurements.

Each distinct answer is a separate compile, so lengths only choose between a few broad classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from vortex_kernels.ops.attention.inputs import Sizes

MAX_SHARED_BYTES = 227 * 1024
_L2_BYTES_FOR_KEYS = 16 * 2**20
_MAX_SPLITS = 128


@dataclass(frozen=True)
class Tiling:
    """See kernels_cu/attention/constants.cuh for the meaning of each field."""

    rows: int
    keys: int
    stages: int = 2
    query_stages: int = 1
    cluster: int = 1
    packed_heads: int = 1
    query_in_registers: bool = False
    overlap: bool = True
    take_turns: bool = True
    staged_output: bool = False
    streamed_keys: bool = False
    tune: int = 0

    @property
    def queries(self) -> int:
        return self.rows // self.packed_heads

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        key_row, value_row = (2 * 32 * ceil_div(dim, 32) for dim in (head_dim, value_dim))
        barriers_and_tiles = 1024
        return (
            self.query_stages * self.rows * key_row
            + self.stages * self.keys * (key_row + value_row)
            + self.staged_output * self.rows * value_row
            + barriers_and_tiles
        )


@dataclass(frozen=True)
class Traits:
    """What else about a call bears on its tiles."""

    banded: bool = False  # causal, or with a window
    masked: bool = False
    packed: bool = False
    softcap: bool = False

    @property
    def uneven(self) -> bool:
        """Whether tiles differ in how many keys they cover."""
        return self.banded or self.masked or self.packed


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def choose_tiling(sizes: Sizes, traits: Traits) -> Tiling:
    group = sizes.heads // sizes.kv_heads
    packed_heads = max(n for n in range(1, min(group, 64) + 1) if group % n == 0)
    keys = 128 if sizes.head_dim + sizes.value_dim <= 320 and sizes.value_dim <= 128 else 64
    if sizes.query_len * packed_heads <= 64:
        return Tiling(64, keys, packed_heads=packed_heads, overlap=False, take_turns=False)
    tiling = Tiling(128, keys)
    if sizes.query_len <= 64:
        return replace(tiling, packed_heads=packed_heads)
    return tiling


def choose_splits(tiles: int, key_blocks: int, multiprocessors: int) -> int:
    """Into how many parts to cut each tile's keys, so that a few long tiles fill the GPU."""
    if tiles >= 2 * multiprocessors:
        return 1

    def cost(splits: int) -> int:
        """In key blocks: starting a tile costs about one, and the merge about three."""
        waves = ceil_div(tiles * splits, multiprocessors)
        return waves * (ceil_div(key_blocks, splits) + 1) + (3 if splits > 1 else 0)

    # The bound on tiles * splits is also the bound on the memory for partial results.
    most = min(_MAX_SPLITS, key_blocks, ceil_div(2 * multiprocessors, tiles))
    best = min(range(1, max(1, most) + 1), key=cost)
    return best if cost(best) < 0.8 * cost(1) else 1


def heads_per_section(sizes: Sizes, tiling: Tiling, uneven: bool, multiprocessors: int) -> int:
    """How many tiles' worth of heads the scheduler interleaves; see scheduler.cuh."""
    if not uneven:
        return 1
    kv_head_bytes = 2 * max(1, sizes.key_len) * (sizes.head_dim + sizes.value_dim)
    sharing = sizes.heads // sizes.kv_heads // tiling.packed_heads
    fit_in_l2 = _L2_BYTES_FOR_KEYS // kv_head_bytes
    # With too few tiles in a section, the short ones cannot even out the long.
    row_tiles = ceil_div(max(1, sizes.query_len), tiling.queries)
    for_balance = ceil_div(3 * multiprocessors, row_tiles * sharing)
    return max(fit_in_l2, for_balance) * sharing
