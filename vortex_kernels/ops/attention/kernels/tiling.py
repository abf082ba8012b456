"""The shape of a kernel's tile, what tiles cost, and how one launch is configured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from typing_extensions import Self

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.gpus import Gpu
from vortex_kernels.ops.attention.call.layout import panel_columns


@dataclass(frozen=True)
class Tiling:
    """A tile's shape. A kernel's own subclass adds a field for each constant that it chooses."""

    rows: int
    keys: int
    packed_heads: int = 1
    resident_blocks = 1  # The thread blocks on an SM. It is a field where the kernel has a choice.

    @property
    def queries(self) -> int:
        return self.rows // self.packed_heads

    def workers(self, gpu: Gpu) -> int:
        """Returns how many thread blocks run at once."""
        return gpu.multiprocessors * self.resident_blocks

    def with_keys(self, keys: int) -> Self:
        """Returns the tiling with blocks of these keys, which are no more than it has."""
        return replace(self, keys=keys)

    def constants(self) -> dict[str, Constant]:
        """Returns the fields as the constants of those names, which the CUDA describes."""
        names = {"rows": "TILE_ROWS", "keys": "TILE_KEYS"}
        return {names.get(name, name.upper()): value for name, value in vars(self).items()}


class Costs(NamedTuple):
    """What a kernel's work costs, counted in scores at the speed of its tallest tile."""

    speed_by_rows: Mapping[int, float]  # Low tiles have fewer warpgroups to hide their softmax.
    tile_start_keys: int  # The start of a tile takes as long as this many keys.
    split_penalty: float  # Split keys take this many times as long, and then need a merge.
    merge: int
    launch: int
    compile: int  # What a call that waits for the host must gain to be worth another kernel.


# They were fitted on an H100, where about 11,000 scores take a microsecond.
H100_COSTS = Costs({64: 0.6, 128: 0.85, 192: 1.0, 256: 1.0}, 128, 1.1, 40_000, 110_000, 400_000)


class Config(NamedTuple):
    """One launch of a kernel, for the queries from `start` to `end`, or to the last."""

    tiling: Tiling
    splits: int = 1  # Each tile's keys are split into this many parts.
    claims_tiles: bool = False  # Tiles come from a shared counter, and not in rotation.
    decoding: bool = False  # The call has one query.
    sorts_tiles: bool = False  # Tiles run in order of how many blocks their mask leaves.
    start: int = 0
    end: int | None = None


def row_bytes(columns: int) -> int:
    """Returns the bytes that a row of 16-bit elements takes in shared memory, in whole panels."""
    panel = panel_columns(columns)
    return 2 * panel * ceil_div(columns, panel)
