"""What every backward kernel is: the passes that it makes, and their steps.

kernels_cu/attention/backward/pass.cuh says what a pass is.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from vortex_kernels.jit.binding.steps import Argument, Step, ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.gradients.problem import SLOT_ROWS, Backward, BackwardViews
from vortex_kernels.ops.attention.kernels import kernel
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes
from vortex_kernels.ops.attention.problem import Problem
from vortex_kernels.ops.attention.steps import mask_summary, variant

_MOST_COLUMNS = 320  # of the gradients that a thread can hold its share of

# Tiles that start together read the same blocks at the same time, and so find them in L2.
_TILE_RUN, _LEG_BLOCKS = 8, 16
_KEYS_FOR_RUNS = 1024
_FEW_KEYS = 320  # for each query. Up to here, the sums of dQ cost more than a second pass.


class Pass(NamedTuple):
    """`gradients` has the letters of those that it computes, of "qkv"."""

    gradients: str
    tiling: Tiling
    second_stages: int = 2
    whole: bool = False  # One tile has all the queries of a head.

    @property
    def transposed(self) -> bool:
        return self.gradients != "q" and not self.whole

    @property
    def sums_queries(self) -> bool:
        return self.gradients == "qkv" and not self.whole


class Passes(NamedTuple):
    """Each K/V head's query heads are cut into `shares`, which run side by side."""

    each: tuple[Pass, ...]
    shares: int = 1


class BackwardKernel(kernel.Declared, abc.ABC):
    """Its entry point is `differentiate`."""

    @abc.abstractmethod
    def choose(self, backward: Backward) -> Passes:
        """Between them, they give the three gradients."""

    @abc.abstractmethod
    def own_constants(self, one: Pass) -> dict[str, Constant]:
        """Beside those that all backward kernels have."""

    def steps(self, backward: Backward, passes: Passes, views: BackwardViews) -> list[Step]:
        """All the launches of a call, in order."""
        problem = backward.forward
        sorts = mask_summary.is_worth_sorting(problem)
        summaries = mask_summary.Summaries(problem, views.plain, not self.takes_all_keys, sorts)
        launches = []
        for one in passes.each:
            masks = summaries.arguments(one.tiling, one.transposed)
            launches.append(self._step(backward, one, views, masks))
        return summaries.steps + launches

    def _step(
        self, backward: Backward, one: Pass, views: BackwardViews, masks: dict[str, Argument]
    ) -> Step:
        problem = backward.transposed if one.transposed else backward.forward
        config = Config(one.tiling, claims_tiles=self.persistent and problem.is_uneven)
        mask_gradient = backward.wanted.mask_gradient and "k" in one.gradients
        constants = kernel.shared_constants(problem, config) | self.own_constants(one)
        constants |= {
            "SINKS": False,
            "TRANSPOSED": one.transposed,
            "FIRST_GRADIENT": one.gradients != "v",
            "SECOND_GRADIENT": "v" in one.gradients,
            "SUMS_QUERIES": one.sums_queries,
            "MASK_GRADIENT": mask_gradient,
            "TILE_RUN": _tile_run(backward.forward) if one.transposed else 1,
            "LEG_BLOCKS": _LEG_BLOCKS,
            "STAGES": one.tiling.stages,
        }
        header, captured = variant.header_and_arguments(
            problem.variant, views.plain, backward=True, learns="k" in one.gradients
        )
        own = views.transposed if one.transposed else views.plain
        grad_mask = views.grad_mask.axes(0, 1, 3, 2) if one.transposed else views.grad_mask
        sums = SLOT_ROWS * problem.sizes.head_dim
        arguments = kernel.shared_arguments(problem, config, own) | views.in_every_pass | masks
        arguments |= captured | {
            "grad_mask": grad_mask if mask_gradient else None,
            "second": views.plain.v if one.transposed else views.grad_out,
            "out": views.dq if one.gradients == "q" else views.dk,
            "query_sums": views.for_each_slot(sums) if one.sums_queries else None,
        }
        names = ", ".join(f"d{letter.upper()}" for letter in one.gradients)
        title = f"{names} of {backward.forward.title}"
        return Step(self.source, "differentiate", constants, arguments, title, header)


class AnyLengthBackward(BackwardKernel):
    """One that makes as few passes as its registers and shared memory allow."""

    score_buffers: ClassVar[bool]  # Each warpgroup has its own for dS.

    @abc.abstractmethod
    def ways(self, backward: Backward, gradients: str) -> Iterable[Pass]:
        """Of making one pass, best first. Some may not fit in shared memory."""

    def choose(self, backward: Backward) -> Passes:
        sizes = backward.forward.sizes
        plans = [["v", "k", "q"]]
        if sizes.head_dim + sizes.value_dim <= _MOST_COLUMNS:
            plans = [["qkv"]] * _sums_queries(backward) + [["kv", "q"], *plans]
        for plan in plans:
            each = tuple(filter(None, (self._best(backward, gradients) for gradients in plan)))
            if len(each) == len(plan):
                break
        return Passes(each, _shares(backward.forward, each[0].tiling))

    def shared_bytes(self, backward: Backward, one: Pass) -> int:
        sizes, tiling = backward.forward.sizes, one.tiling
        first, second = row_bytes(sizes.head_dim), row_bytes(sizes.value_dim)
        for_each_row = tiling.query_stages * (first + second * (one.gradients != "v"))
        if one.sums_queries:
            buffers = tiling.rows // 64 if self.score_buffers else 1
            for_each_row += (
                buffers * row_bytes(SLOT_ROWS) + 4 * sizes.head_dim * tiling.staged_output
            )
        blocks = tiling.keys * (tiling.stages * first + one.second_stages * second)
        terms = tiling.stages * 4 * backward.row_terms * SLOT_ROWS * one.transposed
        return tiling.rows * for_each_row + blocks + terms + kernel.BARRIER_BYTES

    def _best(self, backward: Backward, gradients: str) -> Pass | None:
        most, ways = backward.forward.gpu.shared_bytes, self.ways(backward, gradients)
        return next((way for way in ways if self.shared_bytes(backward, way) <= most), None)


def _sums_queries(backward: Backward) -> bool:
    """Whether dQ is best added up in the pass for dK and dV."""
    problem = backward.forward
    sizes, options = problem.sizes, problem.options
    queries = problem.packed_tokens or sizes.batch * sizes.query_len
    # The sums fill whole slots, which would be many times the size of short sequences.
    if backward.wanted.deterministic or queries < sizes.batch * SLOT_ROWS // 2:
        return False
    # A second pass is one more compile, and works out each cap, function and dropout again.
    small = queries * sizes.heads < 4 * SLOT_ROWS * problem.gpu.multiprocessors
    keys = problem.band_keys / (1 + problem.is_triangular)
    return (
        small or bool(options.softcap or options.dropout_p or options.variant) or keys > _FEW_KEYS
    )


def _tile_run(problem: Problem) -> int:
    """Runs unbalance the SMs a little, and only pay where a tile reads many heads of long rows."""
    grouped = problem.sizes.heads > problem.sizes.kv_heads
    return _TILE_RUN if grouped and _typical_keys(problem) >= _KEYS_FOR_RUNS else 1


def _typical_keys(problem: Problem) -> int:
    sizes, tokens = problem.sizes, problem.packed_tokens
    return sizes.key_len if tokens is None else min(sizes.key_len, tokens // sizes.batch + 1)


def _shares(problem: Problem, tiling: Tiling) -> int:
    """Enough for two waves of tiles, where there are query heads to share out."""
    sizes = problem.sizes
    tiles = sizes.batch * sizes.kv_heads * ceil_div(_typical_keys(problem), tiling.rows)
    group, enough = sizes.heads // sizes.kv_heads, 2 * problem.gpu.multiprocessors
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)
