"""Exact attention on Hopper, in 16 bits and up to head dim 256."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from typing_extensions import Self

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.base import BARRIER_BYTES, EXACT_FEATURES, HOPPER, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes

# A thread holds `value_dim / 2 + keys / 2` accumulators, and `keys / 4` more with overlap. Past
# these it spills.
_ACCUMULATORS_BY_ROWS = {64: 208, 128: 208, 192: 128, 256: 80}


@dataclass(frozen=True)
class Pipelined(Tiling):
    overlap: bool = False
    take_turns: bool = False
    stages: int = 2
    query_stages: int = 1
    staged_output: bool = False
    staged_bias: bool = False

    def with_keys(self, keys: int) -> Self:
        return replace(self, keys=keys, stages=self.stages * self.keys // keys)


@dataclass(frozen=True)
class Paired(Pipelined):
    """A low tile that follows its own row of a mask's blocks. An SM works on two at once."""

    resident_blocks: int = 2


class HopperPipeline(Kernel[Pipelined]):
    """A kernel on the roles and buffers of kernels_cu/attention/hopper/kernel.cuh."""

    architectures = HOPPER

    def own_constants(self, config: Config) -> dict[str, Constant]:
        return {"STAGED_OUTPUT": False} if config.splits > 1 else {}

    def shared_bytes(self, tiling: Pipelined, needs: Needs) -> int:
        query_row, value_row = row_bytes(needs.head_dim), row_bytes(needs.value_dim)
        held = tiling.query_stages * query_row + tiling.staged_output * value_row
        per_key = self.bytes_per_key(tiling, needs) + tiling.staged_bias * 2 * tiling.rows
        return tiling.rows * held + tiling.stages * tiling.keys * per_key + BARRIER_BYTES

    def with_buffers(self, shapes: Iterable[Pipelined], needs: Needs) -> Iterator[Pipelined]:
        """Yields each shape that fits, with its best buffers: a staged output comes first."""
        for shape in shapes:
            alone = shape.resident_blocks == 1
            # A staged output gains 5% on short rows. A bias needs that room for a third stage.
            can_stage = needs.packed_heads == 1 and not needs.scattered and not shape.staged_bias
            # Decoding is slower with more loads in flight.
            deepest = 2 if shape.rows == 64 and alone else 4
            shape = replace(shape, packed_heads=needs.packed_heads)
            ways = (
                replace(
                    shape, staged_output=staged, stages=min(n, deepest), query_stages=for_queries
                )
                for staged in ((True, False) if can_stage and alone else (False,))
                for n, for_queries in ((4, 2), (3, 2), (3, 1), (2, 1))
            )
            if best := next((way for way in ways if self.fits(way, needs)), None):
                yield best


class Hopper(HopperPipeline):
    source = "attention/hopper/exact.cu"
    features = EXACT_FEATURES | {"rope", "paged", "FP8 cache"}
    timed_against_int8 = True

    def tilings(self, needs: Needs) -> Iterable[Pipelined]:
        head_dim, value_dim = needs.head_dim, needs.value_dim
        if needs.fp8_cache:
            return self._for_fp8(needs)
        # Two low tiles beat a tall one whose warpgroups each skip blocks, by 15%.
        if needs.low_blocks:
            return self.with_buffers([Paired(64, 64, overlap=True)], needs)
        if needs.sparse_keys:
            keys = needs.sparse_keys if max(head_dim, value_dim) <= 128 else 64
            tall = Pipelined(128, keys, overlap=value_dim <= 192, take_turns=True)
        elif needs.extra_registers and value_dim <= 64 and not needs.stages_bias:
            tall = Pipelined(256, 64)
        elif needs.extra_registers and value_dim <= 128:
            tall = Pipelined(192, 64, overlap=True, take_turns=True, staged_bias=needs.stages_bias)
        elif needs.extra_registers:
            tall = Pipelined(128, 64, overlap=value_dim <= 192, take_turns=value_dim > 192)
        elif value_dim <= 32 and head_dim <= 64 and needs.long_band:
            tall = Pipelined(256, 128, take_turns=True)
        elif value_dim <= 64 and head_dim <= 128 and needs.long_band:
            tall = Pipelined(256, 96)
        elif value_dim <= 96:
            # More warpgroups on short blocks are 5 to 10% faster than two on long ones.
            tall = Pipelined(256, 64, overlap=value_dim <= 64)
        elif value_dim <= 160:
            tall = Pipelined(192, 64, overlap=True, take_turns=True)
        else:
            tall = Pipelined(128, 80, overlap=True, take_turns=value_dim > 192)
        medium = Pipelined(128, 128 if max(head_dim, value_dim) <= 64 else 64, overlap=True)
        low_keys = (needs.sparse_keys or 128) if max(head_dim, value_dim) <= 128 else 64
        low = Pipelined(64, low_keys, overlap=True)
        return self.with_buffers([tall, low] if tall.rows == 128 else [tall, medium, low], needs)

    def _for_fp8(self, needs: Needs) -> list[Pipelined]:
        """Returns lower tiles, as the warpgroups that widen the cache take registers."""
        medium = [Pipelined(128, 64, overlap=True)] * (needs.value_dim <= 160)
        # A third stage keeps loads on their way while one block is widened and one is used.
        lows = (
            Pipelined(64, keys, needs.packed_heads, overlap=True, stages=3) for keys in (128, 64)
        )
        return [*self.with_buffers(medium, needs), next(t for t in lows if self.fits(t, needs))]

    def worth_timing(self, needs: Needs, queries: int) -> Iterable[Pipelined]:
        shapes = []
        for rows, most in _ACCUMULATORS_BY_ROWS.items():
            for keys in (64, 128) if needs.extra_registers else (64, 96, 128):
                held = needs.value_dim // 2 + keys // 2
                # A tile with a whole warpgroup past the last query only wastes time.
                if held <= most and rows - 64 < queries * needs.packed_heads:
                    shape = Pipelined(rows, keys, overlap=held + keys // 4 <= most)
                    shapes += [shape, replace(shape, take_turns=True)][: rows // 64]
        return self.with_buffers(shapes, needs)

    def own_constants(self, config: Config) -> dict[str, Constant]:
        if config.decoding and config.tiling.rows == 64:
            # It waits for memory, so one form serves with and without padding and split keys.
            return {"DECODING": True, "MASK": True, "SPLIT": True, "STAGED_OUTPUT": False}
        return super().own_constants(config)
