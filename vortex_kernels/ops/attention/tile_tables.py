"""The tilings that each kernel chooses from: pure functions, filled in from H100 measurements."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.quantisation import BLOCK_KEYS
from vortex_kernels.ops.attention.tiling import WIDEST_HELD_OUTPUT, Kernel, Tiling

# On Hopper, a thread holds `value_dim / 2 + keys / 2` accumulators, and `keys / 4` more with
# overlap. Past these it spills.
_ACCUMULATORS_BY_ROWS = {64: 208, 128: 208, 192: 128, 256: 80}
_PORTABLE_WARPS = 8  # of 255 registers a thread fill an SM
_WIDEST_FP8_VALUES = 128  # Beside 128 scores, a wider output spills.


class Needs(NamedTuple):
    """All that a table depends on."""

    kernel: Kernel
    gpu: Gpu
    head_dim: int
    value_dim: int
    packed_heads: int = 1
    long_band: bool = False
    extra_registers: bool = False
    fp32: bool = False

    def shared_bytes(self, tiling: Tiling) -> int:
        return tiling.shared_bytes(self.head_dim, self.value_dim)

    def fits(self, tiling: Tiling) -> bool:
        return self.shared_bytes(tiling) <= self.gpu.shared_bytes


@functools.cache
def table(needs: Needs) -> tuple[Tiling, ...]:
    """The tilings to choose from, tallest first."""
    if needs.kernel.is_wide:
        return tuple(_wide(needs, rows) for rows in (128, 64))
    if needs.kernel.is_portable:
        best = (next(_portable(needs, rows), None) for rows in (128, 64))
        return tuple(filter(None, best))
    shapes = _hopper_int8(needs) if needs.kernel.is_int8 else _hopper(needs)
    return tuple(next(_with_buffers(shape, needs)) for shape in shapes)


def worth_timing(needs: Needs) -> list[Tiling]:
    """The tilings that tuning tries."""
    if needs.kernel is Kernel.HOPPER:
        fitted = (next(_with_buffers(shape, needs), None) for shape in _hopper_shapes(needs))
        return list(filter(None, fitted))
    if needs.kernel.is_portable and not needs.kernel.is_wide:
        by_size = {(t.rows, t.keys): t for n in (128, 64) for t in list(_portable(needs, n))[::-1]}
        return list(by_size.values())
    return list(table(needs))


def _hopper(needs: Needs) -> list[Tiling]:
    head_dim, value_dim = needs.head_dim, needs.value_dim
    if needs.extra_registers and value_dim <= 64:
        tall = Tiling(256, 64)
    elif needs.extra_registers and value_dim <= 128:
        tall = Tiling(192, 64, overlap=True, take_turns=True)
    elif needs.extra_registers:
        tall = Tiling(128, 64, overlap=value_dim <= 192, take_turns=value_dim > 192)
    elif value_dim <= 32 and head_dim <= 64 and needs.long_band:
        tall = Tiling(256, 128, take_turns=True)
    elif value_dim <= 64 and head_dim <= 128 and needs.long_band:
        tall = Tiling(256, 96)
    elif value_dim <= 96:
        tall = Tiling(256, 64, overlap=value_dim <= 64)
    elif value_dim <= 160:
        tall = Tiling(192, 64, overlap=True, take_turns=True)
    else:
        tall = Tiling(128, 80, overlap=True)
    medium = Tiling(128, 128 if max(head_dim, value_dim) <= 64 else 64, overlap=True)
    low = Tiling(64, 128 if max(head_dim, value_dim) <= 128 else 64, overlap=True)
    return [tall, low] if tall.rows == medium.rows else [tall, medium, low]


def _hopper_shapes(needs: Needs) -> Iterator[Tiling]:
    for rows, most in _ACCUMULATORS_BY_ROWS.items():
        for keys in (64, 128) if needs.extra_registers else (64, 96, 128):
            held = needs.value_dim // 2 + keys // 2
            for take_turns in (False, True)[: rows // 64] if held <= most else ():
                yield Tiling(rows, keys, overlap=held + keys // 4 <= most, take_turns=take_turns)


def _hopper_int8(needs: Needs) -> list[Tiling]:
    """It holds a chunk of P V beside the output."""
    narrow = needs.value_dim <= 64 and needs.head_dim <= 128 and not needs.extra_registers
    tallest = 256 if narrow else 192 if needs.value_dim <= 128 else 128
    return [
        Tiling(rows, BLOCK_KEYS, needs.kernel, value_chunk=128, fp8_values=True)
        for rows in sorted({tallest, 128, 64}, reverse=True)
    ]


def _with_buffers(shape: Tiling, needs: Needs) -> Iterator[Tiling]:
    """Ways to spend Hopper's shared memory, best first. A staged output beats a third stage."""
    deepest = 2 if shape.rows == 64 else 4  # Decoding is slower with more loads in flight.
    shape = replace(shape, packed_heads=needs.packed_heads)
    options = (
        replace(shape, staged_output=staged, stages=min(stages, deepest), query_stages=query_stages)
        for staged in ((True, False) if needs.packed_heads == 1 else (False,))
        for stages, query_stages in ((4, 2), (3, 2), (3, 1), (2, 1))
    )
    return filter(needs.fits, options)


def _portable(needs: Needs, rows: int) -> Iterator[Tiling]:
    """Best first. Warps of 32 rows read half as much of K and V from shared memory."""
    int8, extra = needs.kernel.is_int8, needs.extra_registers
    fp8 = int8 and needs.gpu.has_fp8_mma and needs.value_dim <= _WIDEST_FP8_VALUES
    # Accumulators, past which it spills.
    most = 160 if extra else 192 if int8 and needs.gpu.capability < 100 else 176
    for warp_rows in (32, 16) if rows > 64 and not fp8 else (16,):
        for keys in (BLOCK_KEYS,) if fp8 else (64, 32) if int8 else (64, 48, 32):
            tiling = Tiling(
                *(rows, keys, needs.kernel, needs.packed_heads),
                overlap=needs.value_dim <= 64 and not (int8 or extra),
                stages=1,
                warp_rows=warp_rows,
                fp8_values=fp8,
            )
            filling = _PORTABLE_WARPS * warp_rows // rows
            resident = min(filling, needs.gpu.blocks_that_fit(needs.shared_bytes(tiling)))
            held = warp_rows // 16 * (needs.value_dim + keys) // 2
            # The lowest tile is the last resort, so it may leave an SM half empty.
            if (fp8 or held <= most) and resident >= (filling if rows > 64 else 1):
                yield replace(tiling, resident_blocks=resident)


def _wide(needs: Needs, rows: int) -> Tiling:
    """Registers hold the weights of a span. Long blocks read Q less often."""
    roomy = not (needs.extra_registers or needs.kernel.is_portable)
    chunk = 32 if needs.value_dim <= 32 else 64
    if needs.value_dim <= WIDEST_HELD_OUTPUT:
        keys, span = 128, 1
    elif needs.fp32:
        keys, span = 256 if roomy else 128, 1
    elif not roomy:
        keys, span = 128, 3
    elif needs.long_band:
        keys, span = 240, 2  # 256 would spill.
    else:
        keys, span, chunk = 256, 2, 32  # Narrow chunks hide the stores of the output better.
    shape = Tiling(
        *(rows, keys, needs.kernel, needs.packed_heads),
        value_chunk=chunk,
        span=span,
        halves=1 + needs.fp32,
    )
    deepest = 4 if needs.kernel.is_portable else 7
    return next(filter(needs.fits, (replace(shape, stages=n) for n in range(deepest, 1, -1))))
