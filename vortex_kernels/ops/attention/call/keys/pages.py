"""What kernels are given for a cache of pages: views of it, and room to divide the work in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import Int, View, ceil_div, maximum, minimum
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call.problem import Problem, Source
from vortex_kernels.ops.attention.call.tensors import input_view

# The room for partial results, in waves of tiles: as many as these bytes hold, within these bounds.
_PARTIAL_BYTES, _FEWEST_WAVES, _MOST_WAVES = 40 * 2**20, 2, 8
# With `batch_invariant`, keys are split every so many or more, and a round takes up to these bytes.
_PART_KEYS, ROUND_BYTES = 4096, 256 * 2**20
_PLAN_WORDS = 28  # For each sequence, as in kernels_cu/attention/keys/paged/launch.cuh.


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
    mask_rank: int = 0  # That of the mask among new tokens, if there is one.

    def features(self) -> set[str]:
        own = {"FP8 cache": self.fp8, "FP8 rows": self.row_bytes, "mask": self.mask_rank}
        return {"paged", *filter(own.get, own)}

    def scales_keys(self) -> bool:
        return self.fp8 or self.k_scaling != UNSCALED

    def constants(self) -> dict[str, Constant]:
        stored: dict[str, Constant] = {"FP8_CACHE": self.fp8, "ROW_BYTES": self.row_bytes}
        stored["NEW_MASK"] = self.mask_rank > 0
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
        """Returns the arguments that attention and the writes share."""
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
        all_heads, width = problem.sizes.heads, problem.sizes.value_dim
        table = self.table_arguments()
        sequences = table["lengths"].sizes[0]
        if problem.options.batch_invariant:
            queries = _rows_of_a_round(table["page_table"], 4 * all_heads * width, problem.dtype)
        else:
            waves = _PARTIAL_BYTES // (workers * rows * width * 4)
            units = min(max(waves, _FEWEST_WAVES), _MOST_WAVES) * workers
            queries = ceil_div(units, all_heads // heads) * (rows // heads)
            if self.size and rows // heads > 1:
                queries += 2 * sequences  # A query with a shared prefix has at least two parts.

        partial, lses, counter, plan = View.of_shared_buffer(
            torch.float32,
            (queries, all_heads, width),
            (ceil_div(queries * all_heads, 2), 4),  # LSEs with remainders, in whole 16 bytes.
            (4,),
            (4 + _PLAN_WORDS * sequences,),
        )
        if self.mask_rank:
            mask = input_view("new_mask", self.mask_rank, torch.bool)
            table["mask"] = mask.axes(0 if self.mask_rank == 3 else None, None, -2, -1)
        return table | {
            "partial": partial.axes(None, 1, 0, 2),
            "partial_lse": lses.reshaped(queries, all_heads, 2).axes(None, 1, 0),
            "tile_counter": counter._replace(dtype=torch.uint32),
            "plan": plan._replace(dtype=torch.int32),
            "workers": workers,
        }


def _rows_of_a_round(table: View | None, row_bytes: int, dtype: torch.dtype) -> Int:
    """Returns room for all parts of all queries, or for as many as fit, and for one at least."""
    tokens, slots = input_view("q", 1, dtype).sizes[0], input_view("k", 2, dtype).sizes[1]
    parts = ceil_div(slots * table.sizes[1] if table else slots, _PART_KEYS)
    return maximum(maximum(1, parts), minimum(tokens * parts, ROUND_BYTES // row_bytes))


def in_pairs(rows: View) -> View:
    """Returns a view of bytes on four axes as one of 16-bit elements."""
    strides = *(stride // 2 for stride in rows.strides[:3]), 1
    return rows._replace(sizes=(*rows.sizes[:3], rows.sizes[3] // 2), strides=strides)
