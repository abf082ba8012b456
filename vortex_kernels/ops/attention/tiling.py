"""The attention kernels, and the shape of a tile in any of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.quantisation import BLOCK_KEYS

WIDEST_ON_CHIP = 256  # Past this head dim, the wide kernels take over.
WIDE_PANEL = 64  # 16-bit columns of Q and K in one stage of theirs
WIDEST_HELD_OUTPUT = 128  # Past this, their output leaves the registers between spans.


class Kernel(enum.Enum):
    """Each value is a source under kernels_cu."""

    HOPPER = "attention/hopper.cu"
    HOPPER_INT8 = "attention/int8.cu"
    HOPPER_WIDE = "attention/hopper_wide.cu"
    PORTABLE = "attention/portable.cu"
    PORTABLE_INT8 = "attention/portable_int8.cu"
    PORTABLE_WIDE = "attention/portable_wide.cu"

    @property
    def is_portable(self) -> bool:
        return self.name.startswith("PORTABLE")

    @property
    def is_int8(self) -> bool:
        return self.name.endswith("INT8")

    @property
    def is_wide(self) -> bool:
        return self.name.endswith("WIDE")


@dataclass(frozen=True)
class Tiling:
    """See kernels_cu/attention/constants.cuh for the meaning of each field."""

    rows: int
    keys: int
    kernel: Kernel = Kernel.HOPPER
    packed_heads: int = 1
    overlap: bool = False
    take_turns: bool = False
    stages: int = 2
    query_stages: int = 1
    staged_output: bool = False
    warp_rows: int = 16
    resident_blocks: int = 1
    value_chunk: int = 0
    fp8_values: bool = False
    span: int = 1
    halves: int = 1  # 2 for fp32

    @property
    def queries(self) -> int:
        return self.rows // self.packed_heads

    def constants(self) -> dict[str, Constant]:
        """Those that its kernel reads."""
        read: dict[str, Constant] = {
            "TILE_ROWS": self.rows,
            "TILE_KEYS": self.keys,
            "PACKED_HEADS": self.packed_heads,
        }
        if self.kernel.is_portable:
            read["WARP_ROWS"] = self.warp_rows
        if self.kernel.is_wide:
            return read | {
                "STAGES": self.stages,
                "VALUE_CHUNK": self.value_chunk,
                "SPAN": self.span,
            }
        if self.kernel.is_int8:
            read["FP8_VALUES"] = self.fp8_values
        if self.kernel.is_portable:
            return read | {"RESIDENT_BLOCKS": self.resident_blocks, "OVERLAP": self.overlap}
        if self.kernel.is_int8:
            read["VALUE_CHUNK"] = self.value_chunk
        return read | {
            "STAGES": self.stages,
            "QUERY_STAGES": self.query_stages,
            "OVERLAP": self.overlap,
            "TAKE_TURNS": self.take_turns,
            "STAGED_OUTPUT": self.staged_output,
        }

    def shared_bytes(self, head_dim: int, value_dim: int) -> int:
        barriers_and_tiles = 1024
        if self.kernel.is_wide:
            panels = (self.rows + self.keys) * _row_bytes(WIDE_PANEL)
            values = self.halves * self.keys * _row_bytes(self.value_chunk)
            return self.stages * max(panels, values) + barriers_and_tiles
        query_row, value_row = _row_bytes(head_dim), _row_bytes(value_dim)
        key_row = _int8_row_bytes(head_dim) if self.kernel.is_int8 else query_row
        block = self.keys * (key_row + value_row)
        if self.fp8_values:  # On Hopper, eight rows of ones follow V's.
            block = self.keys * (key_row + value_dim + 8 * (not self.kernel.is_portable))
        return (
            self.query_stages * self.rows * query_row
            + self.stages * block
            + self.staged_output * self.rows * value_row
            + barriers_and_tiles
        )

    def quantised_block_bytes(self, head_dim: int, value_dim: int) -> int:
        """See kernels_cu/attention/int8_format.cuh."""
        scales = 128
        return BLOCK_KEYS * (_int8_row_bytes(head_dim) + self.fp8_values * value_dim) + scales


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def padded_width(columns: int) -> int:
    """The kernels read rows in runs of eight."""
    return columns + -columns % 8


def panel_columns(columns: int) -> int:
    """As in vortex::SwizzledTile."""
    return 32 if columns <= 32 or columns % 64 == 32 else 64


def _row_bytes(columns: int) -> int:
    panel = panel_columns(columns)
    return 2 * panel * ceil_div(columns, panel)


def _int8_row_bytes(columns: int) -> int:
    return _row_bytes(16 * ceil_div(columns, 32))
