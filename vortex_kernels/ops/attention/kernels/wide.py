"""Exact attention in fp32 and past head dim 256: one algorithm, on two pipelines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from vortex_kernels.jit.binding.steps import Argument, Step, View, ceil_div, minimum
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.kernels.kernel import BARRIER_BYTES, EXACT_FEATURES, Kernel
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps import fp32_parts
from vortex_kernels.ops.attention.steps.views import Views

_PANEL = 64  # 16-bit columns of Q and K in one stage
_WIDEST_HELD_OUTPUT = 128  # Past this, the output leaves the registers between spans.


class HopperWide(Kernel):
    source = "attention/wide/hopper.cu"
    features = EXACT_FEATURES | {"float32", "wide heads"}
    most_stages = 7
    has_spare_registers = True

    def tilings(self, needs: Needs) -> Iterator[Tiling]:
        """Registers hold the weights of a span. Long blocks read Q less often."""
        roomy = self.has_spare_registers and not needs.extra_registers
        chunk = 32 if needs.value_dim <= 32 else 64
        if needs.value_dim <= _WIDEST_HELD_OUTPUT:
            keys, span = 128, 1
        elif needs.fp32:
            keys, span = 256 if roomy else 128, 1
        elif not roomy:
            keys, span = 128, 3
        elif needs.long_band:
            keys, span = 240, 2  # 256 would spill.
        else:
            keys, span, chunk = 256, 2, 32  # Narrow chunks hide the stores of the output better.
        cuts = self.cuts_queries(needs)
        for rows in (128, 64):
            shape = Tiling(
                rows, keys, needs.packed_heads, value_chunk=chunk, span=span, cuts_queries=cuts
            )
            ways = (replace(shape, stages=n) for n in range(self.most_stages, 1, -1))
            yield next(way for way in ways if self.fits(way, needs))

    def cuts_queries(self, needs: Needs) -> bool:
        """Whether the kernel cuts Q into parts, in place of a pass. Each block of keys does so."""
        return needs.fp32 and needs.value_dim > _WIDEST_HELD_OUTPUT and needs.few_keys

    def shared_bytes(self, tiling: Tiling, needs: Needs) -> int:
        panels = (tiling.rows + tiling.keys) * row_bytes(_PANEL)
        values = (1 + needs.fp32) * tiling.keys * row_bytes(tiling.value_chunk)
        return tiling.stages * max(panels, values) + BARRIER_BYTES

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        tiling = config.tiling
        return {
            "STAGES": tiling.stages,
            "VALUE_CHUNK": tiling.value_chunk,
            "SPAN": tiling.span,
            "CUTS_QUERIES": tiling.cuts_queries,
        }

    def prepare(
        self, problem: Problem, tiling: Tiling, views: Views, attend: Step
    ) -> tuple[list[Step], dict[str, Argument]]:
        arguments = {"parking": _parking(problem, tiling, views, attend.arguments["splits"])}
        if problem.dtype != torch.float32:
            return [], arguments | dict.fromkeys(["query_factors", "key_factors", "has_factors"])
        # A panel holds both parts of Q and K, and a chunk one part of V.
        groups = _PANEL // 2, tiling.value_chunk
        steps, parts = fp32_parts.steps(views, *groups, problem.options.scale, tiling.cuts_queries)
        return steps, arguments | parts


class PortableWide(HopperWide):
    source = "attention/wide/portable.cu"
    features = HopperWide.features | {"paged", "portable"}
    most_stages = 4
    has_spare_registers = False

    def cuts_queries(self, needs: Needs) -> bool:
        return False

    def own_constants(self, problem: Problem, config: Config) -> dict[str, Constant]:
        return super().own_constants(problem, config) | {"WARP_ROWS": config.tiling.warp_rows}


def _parking(problem: Problem, tiling: Tiling, views: Views, splits: Argument) -> Argument:
    """Where each thread block's output waits between spans. It is empty if there is only one."""
    if problem.sizes.value_dim <= _WIDEST_HELD_OUTPUT:
        return None
    workers = problem.gpu.multiprocessors
    if problem.packed_tokens is None:
        batch, heads, queries, _ = views.q.sizes
        tiles = batch * (heads // tiling.packed_heads) * ceil_div(queries, tiling.queries)
        workers = minimum(workers, tiles * splits)  # type: ignore[assignment]
    spans = views.k.sizes[2] // (tiling.span * tiling.keys + 1)
    several_spans = 1 if problem.pages else minimum(1, spans)
    columns = ceil_div(problem.sizes.value_dim, tiling.value_chunk) * tiling.value_chunk
    return View.of_buffer([several_spans * workers * (tiling.rows * columns)], torch.float32)
