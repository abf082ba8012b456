"""Exact attention in fp32 and past head dim 256: the algorithm that all families share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div, minimum
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.base import BARRIER_BYTES, EXACT_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.steps import fp32_parts
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.kernels.tiling import Tiling, row_bytes

_PANEL = 64  # One stage holds so many 16-bit columns of Q and K.
WIDEST_HELD_OUTPUT = 128  # Past this, the output leaves the registers between spans.


@dataclass(frozen=True)
class WideTiling(Tiling):
    value_chunk: int = 64
    span: int = 1
    cuts_queries: bool = False
    stages: int = 2


class Wide(Kernel[WideTiling]):
    """A kernel on the algorithm of kernels_cu/attention/wide/forward.cuh."""

    features = EXACT_FEATURES | {"float32", "wide heads"}
    most_stages: ClassVar[int]
    has_spare_registers = False

    def tilings(self, needs: Needs) -> Iterator[WideTiling]:
        """Yields tiles whose registers hold a span's weights. Long blocks read Q less often."""
        roomy = self.has_spare_registers and not (needs.extra_registers or needs.fp8_cache)
        chunk = 32 if needs.value_dim <= 32 else 64
        if needs.value_dim <= WIDEST_HELD_OUTPUT:
            keys, span = 128, 1
        elif needs.fp32:
            keys, span = 256 if roomy else 128, 1  # 40% faster at head dim 1,024.
        elif not roomy:
            keys, span = 128, 3
        elif needs.scattered:
            keys, span = 224, 2  # The loading warps take more registers.
        elif needs.long_band:
            keys, span = 240, 2  # 256 would spill.
        else:
            keys, span, chunk = 256, 2, 32  # Narrow chunks hide the stores of the output better.
        cuts = self.cuts_queries(needs)
        for rows in (128, 64):
            shape = WideTiling(rows, keys, needs.packed_heads, chunk, span, cuts)
            ways = (replace(shape, stages=n) for n in range(self.most_stages, 1, -1))
            yield next(way for way in ways if self.fits(way, needs))

    def cuts_queries(self, needs: Needs) -> bool:
        """Whether the kernel cuts Q into parts, in place of a pass. Each block of keys does so."""
        return False

    def shared_bytes(self, tiling: WideTiling, needs: Needs) -> int:
        panels = (tiling.rows + tiling.keys) * row_bytes(_PANEL)
        values = (1 + needs.fp32) * tiling.keys * row_bytes(tiling.value_chunk)
        return tiling.stages * max(panels, values) + BARRIER_BYTES

    def prepare(
        self, problem: Problem, tiling: WideTiling, operands: Operands, attend: Step
    ) -> tuple[list[Step], dict[str, Argument]]:
        arguments = {"parking": _parking(problem, tiling, operands, attend.arguments["splits"])}
        if problem.dtype != torch.float32:
            return [], arguments | dict.fromkeys(["query_factors", "key_factors", "has_factors"])
        # A panel holds both parts of Q and K, and a chunk one part of V.
        groups = _PANEL // 2, tiling.value_chunk
        steps, parts = fp32_parts.steps(
            operands, *groups, problem.options.scale, tiling.cuts_queries
        )
        return steps, arguments | parts


def _parking(
    problem: Problem, tiling: WideTiling, operands: Operands, splits: Argument
) -> Argument:
    """Returns where each thread block's output waits between spans. One span needs no room."""
    if problem.sizes.value_dim <= WIDEST_HELD_OUTPUT:
        return None
    workers = problem.gpu.multiprocessors
    if problem.packed_tokens is None:
        batch, heads, queries, _ = operands.q.sizes
        tiles = batch * (heads // tiling.packed_heads) * ceil_div(queries, tiling.queries)
        workers = minimum(workers, tiles * splits)  # type: ignore[assignment]
    spans = operands.k.sizes[2] // (tiling.span * tiling.keys + 1)
    in_a_cache = problem.source.is_scattered or problem.source.latent  # `k` has no length there.
    several_spans = 1 if in_a_cache else minimum(1, spans)
    columns = ceil_div(problem.sizes.value_dim, tiling.value_chunk) * tiling.value_chunk
    return View.of_buffer([several_spans * workers * (tiling.rows * columns)], torch.float32)
