"""What kernels are given for a cache of pages: views of it, and room to divide the work in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import View, ceil_div
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.problem import Problem, Source
from vortex_kernels.ops.attention.call.tensors import input_view

# The room for partial results, in waves of tiles: as many as these bytes hold, within these bounds.
_PARTIAL_BYTES, _FEWEST_WAVES, _MOST_WAVES = 40 * 2**20, 2, 8


class Scaling(NamedTuple):
    """What a stored value is multiplied by: a number, and a tensor if `per_head` is not None."""

    number: float = 1.0
    per_head: bool | None = None

    def view(self, name: str) -> View | None:
        """Returns the tensor of that name, with an element for each head."""
        if self.per_head is None:
            return None
        if self.per_head:
            return input_view(name, 1, torch.float32)
        return input_view(name, 0, torch.float32).axes(None)


UNSCALED = Scaling()


@dataclass(frozen=True)
class Pages(Source):
    """How K and V lie in a cache."""

    is_scattered = True
    size: int = 0  # The slots of a page, or 0 where there is no table.
    fp8: bool = False
    row_bytes: int = 0  # The size of a row in one of the FP8 formats of rows.py.
    offsets: bool = False  # Without them, the sequences have equal shares of the queries.
    k_scaling: Scaling = UNSCALED
    v_scaling: Scaling = UNSCALED

    def features(self) -> set[str]:
        return {"paged", *["FP8 cache"] * self.fp8, *["FP8 rows"] * bool(self.row_bytes)}

    def scales_keys(self) -> bool:
        return self.fp8 or self.k_scaling != UNSCALED

    def constants(self) -> dict[str, Constant]:
        stored: dict[str, Constant] = {"FP8_CACHE": self.fp8, "ROW_BYTES": self.row_bytes}
        return super().constants() | stored | {"PAGED": True, "PAGE_SIZE": self.size}

    def views(self, problem: Problem) -> dict[str, View | None]:
        """Returns the caches with their pages for a batch, and a pair of FP8 for one element."""
        if self.latent:
            k = input_view("k", 3, problem.dtype).axes(0, None, 1, 2)
            v = k.narrowed(3, 0, problem.sizes.value_dim)
        else:
            k, v = (input_view(side, 4, problem.dtype).axes(0, 2, 1, 3) for side in "kv")
        k, v = map(in_pairs, (k, v)) if self.fp8 or self.row_bytes else (k, v)
        return {"k": k, "v": v, "query_starts": self.starts(), "key_starts": None}

    def starts(self) -> View | None:
        return input_view("query_starts", 1, torch.int32) if self.offsets else None

    def table_arguments(self) -> dict[str, Any]:
        """Returns the arguments that attention and `append_to_cache` share."""
        return {
            "page_table": input_view("page_table", 2, torch.int32) if self.size else None,
            "lengths": input_view("key_lengths", 1, torch.int32),
            "key_scales": self.k_scaling.view("k_scales"),
            "value_scales": self.v_scaling.view("v_scales"),
            "key_scale": self.k_scaling.number,
            "value_scale": self.v_scaling.number,
        }

    def arguments(
        self, problem: Problem, rows: int, heads: int, workers: int, splits: int
    ) -> dict[str, Any]:
        all_heads, width, table = (
            problem.sizes.heads,
            problem.sizes.value_dim,
            self.table_arguments(),
        )
        waves = _PARTIAL_BYTES // (workers * rows * width * 4)
        units = min(max(waves, _FEWEST_WAVES), _MOST_WAVES) * workers
        queries = ceil_div(units, all_heads // heads) * (rows // heads)

        # One buffer: the partial results, their LSEs with remainders, the counter, the divisions.
        lses_at = queries * all_heads * width
        counter_at = lses_at + 4 * ceil_div(queries * all_heads, 2)
        buffer = View.of_buffer([counter_at + 4 * (table["lengths"].sizes[0] + 2)], torch.float32)
        return table | {
            "partial": buffer.reshaped(queries, all_heads, width).axes(None, 1, 0, 2),
            "partial_lse": buffer.moved(lses_at).reshaped(queries, all_heads, 2).axes(None, 1, 0),
            "tile_counter": buffer.narrowed(0, counter_at)._replace(dtype=torch.uint32),
            "divisions": buffer.narrowed(0, counter_at + 4)._replace(dtype=torch.int32),
            "workers": workers,
        }


def in_pairs(rows: View) -> View:
    """Returns a view of bytes on four axes as one of 16-bit elements."""
    strides = *(stride // 2 for stride in rows.strides[:3]), 1
    return rows._replace(sizes=(*rows.sizes[:3], rows.sizes[3] // 2), strides=strides)
