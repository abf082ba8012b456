"""The backward kernel of attention to chosen rows, for any GPU from sm_80."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import Step, View
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.chosen import Chosen
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import input_view
from vortex_kernels.ops.attention.kernels import base
from vortex_kernels.ops.attention.kernels.tiling import Config, Tiling, row_bytes

SOURCE = "attention/sparse/backward.cu"
_OTHERS = *Upstream._fields, "sums", "owners"  # The inputs that follow `Tensors`.


class SparseBackward(NamedTuple):
    """One launch. Its results are dQ, and each row's sum of dO * O less the LSE's gradient."""

    problem: Problem
    caches: Sequence[bool] = (True, False)  # Whether each needs a gradient. They share the sums.
    lse_gradient: bool = False
    owned_sums: bool = False  # Each tile has a row of sums for each of its keys.

    @property
    def tiling(self) -> Tiling:
        """The lowest tile that holds all heads, or else the tallest that fits."""
        gpu, sizes = self.problem.gpu, self.problem.sizes
        if gpu.is_hopper:
            return Tiling(64, 64)
        key, value, scores = map(row_bytes, (sizes.head_dim, sizes.value_dim, 16))
        room = (gpu.shared_bytes - 16 * key) // (key + value + 2 * scores)
        return Tiling(
            next(n for n in (16, 32, 64) if n >= sizes.heads or 2 * n > min(room, 64)), 16
        )

    def step_and_results(self) -> tuple[Step, Sequence[View]]:
        problem, source = self.problem, self.problem.source
        assert isinstance(source, Chosen)

        def view(name: str, rank: int, dtype: torch.dtype = torch.float32) -> View:
            return input_view(name, rank, dtype, _OTHERS)

        rows = {name: view(name, 3, problem.dtype) for name in ("q", "out", "grad_out")}
        grad_q = View.of_buffer(rows["q"].sizes, problem.dtype)
        shifts = View.of_buffer(rows["q"].sizes[:2], torch.float32)
        k, (first, second) = source.cache.view("k", problem.dtype), self.caches
        arguments: dict[str, Any] = source.list_arguments(problem.dtype) | rows
        arguments |= {
            "k": k,
            "lse": view("lse", 2),
            "grad_lse": view("grad_lse", 2) if self.lse_gradient else None,
            "grad_q": grad_q,
            "shifts": shifts,
            "sums": view("sums", 2),
            "first_sum": 0 if first else -1,
            "first_extra_sum": k.sizes[0] * k.sizes[2] * int(first) if second else -1,
            "owners": view("owners", 2, torch.int32) if self.owned_sums else None,
            "scale": problem.options.scale,
        }
        constants = base.shared_constants(problem, Config(self.tiling))
        constants |= {"SINKS": False, "SINK_T": torch.float32, "ROWS_GRADIENT": first or second}
        constants["WARPGROUPS"] = problem.gpu.is_hopper
        step = Step(SOURCE, "differentiate", constants, arguments, f"gradients of {problem.title}")
        return step, (grad_q, shifts)

    def rounded(self, sums: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        """Returns a cache's gradient from its sums, whose columns Hopper's kernel reorders."""
        if self.problem.gpu.is_hopper:
            sums = sums.view(-1, 4, 2, 2).transpose(1, 2)
        return cache.new_empty(sums.shape).copy_(sums).view(cache.shape)
