"""What kernels are given for keys that each query has chosen: caches, indices and their lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import View
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.keys.pages import in_pairs
from vortex_kernels.ops.attention.call.problem import Problem, Source
from vortex_kernels.ops.attention.call.tensors import input_view

_TOKENS, _HEADS, _ = input_view("q", 3, torch.bfloat16).sizes
_STATISTICS = View.of_buffer((2, _TOKENS, _HEADS), torch.float32)


class Cache(NamedTuple):
    """How the rows of one cache lie."""

    rank: int = 2
    row_bytes: int = 0  # The size of a row in one of the FP8 formats of rows.py.

    def view(self, name: str, dtype: torch.dtype) -> View:
        """Returns the cache as `[pages, 1, slots, width]`, in 16-bit elements."""
        axes = (0, None, 1, 2) if self.rank == 3 else (None, None, 0, 1)
        view = input_view(name, self.rank, dtype).axes(*axes)
        return in_pairs(view) if self.row_bytes else view


_PLAIN_ROWS = Cache()


@dataclass(frozen=True)
class Chosen(Source):
    """Each query is a sequence of a batch. kernels_cu/attention/keys/gathered lists its rows."""

    is_uneven = True
    token_axes = 0, 1, None, 2
    latent: bool = True
    cache: Cache = _PLAIN_ROWS
    extra: Cache | None = None
    counts: bool = False
    statistics: bool = False

    def features(self) -> set[str]:
        fp8 = self.cache.row_bytes or (self.extra and self.extra.row_bytes)
        return {"sparse", "FP8 rows"} if fp8 else {"sparse"}

    def constants(self) -> dict[str, Constant]:
        return super().constants() | {
            "GATHERED": True,
            "STATISTICS": self.statistics,
            "ROW_BYTES": self.cache.row_bytes,
            "EXTRA_CACHE": self.extra is not None,
            "EXTRA_ROW_BYTES": (self.extra or self.cache).row_bytes,
        }

    def views(self, problem: Problem) -> dict[str, View | None]:
        return dict.fromkeys("kv", self.cache.view("k", problem.dtype))

    def second_result(self, lse: View | None) -> View | None:
        return _STATISTICS if self.statistics else lse

    def list_arguments(self, dtype: torch.dtype) -> dict[str, Any]:
        """Returns the arguments for CHOSEN_PARAMETERS, which both passes take."""
        first, second = (input_view(name, 2, torch.int32) for name in ("indices", "extra_indices"))
        room = first.sizes[1] + (second.sizes[1] if self.extra else 0)
        return {
            "extra_cache": self.extra and self.extra.view("extra_cache", dtype),
            "indices": first,
            "extra_indices": second if self.extra else None,
            "counts": input_view("counts", 1, torch.int32) if self.counts else None,
            "lists": View.of_buffer((_TOKENS, 1 + room), torch.uint32),
        }

    def arguments(
        self, problem: Problem, rows: int, heads: int, workers: int, splits: int
    ) -> dict[str, Any]:
        of_splits = View.of_buffer((splits, *_STATISTICS.sizes), torch.float32)
        return self.list_arguments(problem.dtype) | {
            "statistics": self.second_result(None),
            "split_statistics": of_splits if self.statistics else None,
        }
