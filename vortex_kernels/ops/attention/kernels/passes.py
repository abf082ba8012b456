"""What every backward kernel is: the passes that it makes, and their steps.

kernels_cu/attention/backward/pass.cuh says what a pass is.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from vortex_kernels.jit.binding.steps import Argument, Step, ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.gradients import Backward
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels import base
from vortex_kernels.ops.attention.kernels.steps import mask_summary, variant
from vortex_kernels.ops.attention.kernels.steps.operands import (
    SLOT_ROWS,
    BackwardOperands,
    Operands,
)
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes

_MOST_COLUMNS = 320  # A thread can hold its share of so many columns of gradients.

# Tiles that start together read the same blocks at the same time, and so find them in L2.
_TILE_RUN, _LEG_BLOCKS = 8, 16
_KEYS_FOR_RUNS = 1024
_KEYS_TO_CLEAR = 512  # With fewer for each query, a pass cannot clear the sums of dQ in time.
_FEW_KEYS = 320  # Up to so many for each query, the sums of dQ cost more than a second pass.


@dataclass(frozen=True)
class PassTiling(Tiling):
    stages: int = 2
    query_stages = 1  # These two are fields where the kernel has a choice.
    staged_output = False


class Pass(NamedTuple):
    """One launch of a backward kernel."""

    gradients: str  # The letters of those that it computes, from "qkv".
    tiling: PassTiling
    second_stages: int = 2
    whole: bool = False  # One tile has all the queries of a head.

    @property
    def transposed(self) -> bool:
        return self.gradients != "q" and not self.whole

    @property
    def sums_queries(self) -> bool:
        return self.gradients == "qkv" and not self.whole


class Passes(NamedTuple):
    """A call's passes. Each K/V head's query heads are cut into `shares` that run side by side."""

    each: tuple[Pass, ...]
    shares: int = 1

    @property
    def sum_queries(self) -> bool:
        return any(one.sums_queries for one in self.each)


class BackwardKernel(base.Declared, abc.ABC):
    """A backward kernel. Its entry point is `differentiate`."""

    tends_sums = False  # A pass that adds up dQ also clears and rounds most of the sums.

    @abc.abstractmethod
    def choose(self, backward: Backward) -> Passes:
        """Returns passes that between them give the three gradients."""

    def own_constants(self, one: Pass) -> dict[str, Constant]:
        """Returns constants that add to those of the problem, the pass and its tiling."""
        return {}

    def own_arguments(self, problem: Problem, operands: Operands) -> dict[str, Argument]:
        """Returns arguments that add to those of BACKWARD_PARAMETERS, in every pass."""
        return {}

    def steps(self, backward: Backward, passes: Passes, operands: BackwardOperands) -> list[Step]:
        """Returns all the launches of a call, in order."""
        problem = backward.forward
        sorts = mask_summary.is_worth_sorting(problem)
        summaries = mask_summary.Summaries(problem, operands.plain, not self.takes_all_keys, sorts)
        launches, own = [], self.own_arguments(problem, operands.plain)
        for one in passes.each:
            masks = summaries.arguments(one.tiling, one.transposed)
            launches.append(self._step(backward, one, operands, masks | own))
        return summaries.steps + launches

    def _step(
        self, backward: Backward, one: Pass, operands: BackwardOperands, added: dict[str, Argument]
    ) -> Step:
        problem = backward.transposed if one.transposed else backward.forward
        config = Config(one.tiling, claims_tiles=self.persistent and problem.is_uneven)
        mask_gradient = backward.wanted.mask_gradient and "k" in one.gradients
        tends = self.tends_sums and one.sums_queries and problem.packed_tokens is None
        constants = base.shared_constants(problem, config) | self.own_constants(one)
        constants |= {
            "SINKS": False,
            "BACKWARD": True,
            "TRANSPOSED": one.transposed,
            "FIRST_GRADIENT": one.gradients != "v",
            "SECOND_GRADIENT": "v" in one.gradients,
            "SUMS_QUERIES": one.sums_queries,
            "TENDS_SUMS": tends,
            "MASK_GRADIENT": mask_gradient,
            "TILE_RUN": _tile_run(backward.forward) if one.transposed else 1,
            "LEG_BLOCKS": _LEG_BLOCKS,
        }
        header, captured = variant.header_and_arguments(
            problem.variant, operands.plain, backward=True, learns="k" in one.gradients
        )
        own = operands.transposed if one.transposed else operands.plain
        grad_mask = operands.grad_mask.axes(0, 1, 3, 2) if one.transposed else operands.grad_mask
        arguments = base.shared_arguments(problem, config, own) | operands.in_every_pass | added
        arguments |= captured | {
            "grad_mask": grad_mask if mask_gradient else None,
            "second": operands.plain.v if one.transposed else operands.grad_out,
            "out": operands.dq if one.gradients == "q" else operands.dk,
            "query_sums": operands.query_sums if one.sums_queries else None,
            "clears_first": problem.may_be_sparse or _seen_keys(backward.forward) < _KEYS_TO_CLEAR,
            "ledger": operands.ledger if tends else None,
        }
        names = ", ".join(f"d{letter.upper()}" for letter in one.gradients)
        title = f"{names} of {backward.forward.title}"
        return Step(self.source, "differentiate", constants, arguments, title, header)


class AnyLengthBackward(BackwardKernel):
    """A backward kernel that makes as few passes as its registers and shared memory allow."""

    score_buffers: ClassVar[bool]  # Each warpgroup has its own buffer for dS.

    @abc.abstractmethod
    def ways(self, backward: Backward, gradients: str) -> Iterable[Pass]:
        """Returns the ways to make one pass, best first. Some may not fit in shared memory."""

    def choose(self, backward: Backward) -> Passes:
        sizes = backward.forward.sizes
        plans = [["v", "k", "q"]]
        if sizes.head_dim + sizes.value_dim <= _MOST_COLUMNS:
            plans = [["qkv"]] * _sums_queries(backward) + [["kv", "q"], *plans]
        for plan in plans:
            each = tuple(filter(None, (self._best(backward, gradients) for gradients in plan)))
            if len(each) == len(plan):
                break
        return Passes(each, shares_for(backward.forward, each[0].tiling))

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
        return tiling.rows * for_each_row + blocks + terms + base.BARRIER_BYTES

    def _best(self, backward: Backward, gradients: str) -> Pass | None:
        def fits(way: Pass) -> bool:
            resident = backward.forward.gpu.blocks_that_fit(self.shared_bytes(backward, way))
            return resident >= way.tiling.resident_blocks

        return next(filter(fits, self.ways(backward, gradients)), None)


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
    costly = bool(options.softcap or options.dropout_p or options.variant)
    return small or costly or _seen_keys(problem) > _FEW_KEYS


def _seen_keys(problem: Problem) -> float:
    """Returns how many keys are in the average query's band."""
    return problem.band_keys / (1 + problem.is_triangular)


def _tile_run(problem: Problem) -> int:
    """Returns how many tiles start together. That only pays where they read many long heads."""
    grouped = problem.sizes.heads > problem.sizes.kv_heads
    return _TILE_RUN if grouped and _typical_keys(problem) >= _KEYS_FOR_RUNS else 1


def _typical_keys(problem: Problem) -> int:
    sizes, tokens = problem.sizes, problem.packed_tokens
    return sizes.key_len if tokens is None else min(sizes.key_len, tokens // sizes.batch + 1)


def shares_for(problem: Problem, tiling: Tiling) -> int:
    """Returns enough shares for two waves of tiles, where there are query heads to share out."""
    sizes = problem.sizes
    tiles = sizes.batch * sizes.kv_heads * ceil_div(_typical_keys(problem), tiling.rows)
    group, enough = sizes.heads // sizes.kv_heads, 2 * tiling.workers(problem.gpu)
    return next((n for n in range(1, group) if group % n == 0 and n * tiles >= enough), group)
