"""Attention on MLA's cache on Hopper, with one read of each row for both K and V."""

from __future__ import annotations

from collections.abc import Iterable

from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.kernels.base import SHARED_FEATURES
from vortex_kernels.ops.attention.kernels.hopper.exact import HopperPipeline, Pipelined
from vortex_kernels.ops.attention.kernels.needs import Needs
from vortex_kernels.ops.attention.kernels.tiling import Config, row_bytes

_WIDEST_ROW = 576  # Two blocks of these and a tile of queries fill the shared memory.
_VALUE_DIMS = (128, 256, 384, 512)  # Each warpgroup's half is of whole panels.


class HopperLatent(HopperPipeline):
    source = "attention/hopper/latent.cu"
    features = SHARED_FEATURES | {"exact", "paged", "sparse", "FP8 rows", "wide heads"}

    def takes(self, problem: Problem) -> bool:
        sizes, latent = problem.sizes, problem.source.latent
        fits = sizes.head_dim in range(32, _WIDEST_ROW + 1, 32) and sizes.value_dim in _VALUE_DIMS
        return latent and fits and super().takes(problem)

    def tilings(self, needs: Needs) -> Iterable[Pipelined]:
        return [Pipelined(64, 64, needs.packed_heads)]

    def bytes_per_key(self, tiling: Pipelined, needs: Needs) -> int:
        return row_bytes(needs.head_dim)

    def own_constants(self, config: Config) -> dict[str, Constant]:
        return super().own_constants(config) | {"LATENT": True}
