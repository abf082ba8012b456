"""The shape of a tile in any of the kernels, and how one launch is configured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.layout import panel_columns


@dataclass(frozen=True)
class Tiling:
    """See kernels_cu/attention/common/constants.cuh for the meaning of each field."""

    rows: int
    keys: int
    packed_heads: int = 1
    overlap: bool = False
    take_turns: bool = False
    stages: int = 2
    query_stages: int = 1
    staged_output: bool = False
    staged_bias: bool = False
    warp_rows: int = 16
    resident_blocks: int = 1
    value_chunk: int = 0
    fp8_values: bool = False
    span: int = 1
    cuts_queries: bool = False

    @property
    def queries(self) -> int:
        return self.rows // self.packed_heads

    def workers(self, gpu: Gpu) -> int:
        """How many thread blocks run at once."""
        return gpu.multiprocessors * self.resident_blocks


class Config(NamedTuple):
    """One launch of a kernel, for the queries from `start` to `end`, or to the last."""

    tiling: Tiling
    splits: int = 1  # into how many parts each tile's keys are split
    claims_tiles: bool = False  # from a shared counter, and not in rotation
    decoding: bool = False  # It has one query.
    sorts_tiles: bool = False  # by how many blocks their mask leaves
    start: int = 0
    end: int | None = None


def row_bytes(columns: int) -> int:
    """Of 16-bit elements in shared memory, which holds whole panels."""
    panel = panel_columns(columns)
    return 2 * panel * ceil_div(columns, panel)
