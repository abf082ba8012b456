"""The arguments of `select_keys`, and their checks."""

from __future__ import annotations

from typing import NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.keys import rows
from vortex_kernels.ops.attention.call.limits import MAX_TOKENS
from vortex_kernels.ops.attention.call.options import is_count
from vortex_kernels.ops.attention.call.tensors import FLOATS

_DTYPES = (rows.FP8, *FLOATS)
WIDTH, _MOST_HEADS = 128, 128  # The CPU takes any.


class Selection(NamedTuple):
    """One call of `select_keys`. Until `check` passes, its fields may be anything."""

    q: torch.Tensor
    k: torch.Tensor
    weights: torch.Tensor
    top_k: int
    starts: torch.Tensor | None = None
    ends: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    page_table: torch.Tensor | None = None

    @property
    def room(self) -> int:
        """How many keys there are, or how many a sequence's row of the table has room for."""
        table = self.page_table
        return rows.count(self.k) if table is None else table.shape[1] * self.k.shape[1]

    def check(self) -> None:
        """Raises `UnsupportedInput` for all that shows without reading a tensor."""
        q, k, weights, top_k = self[:4]
        optional = zip(self._fields[4:], self[4:], strict=True)
        given = {name: x for name, x in optional if x is not None}
        checks.check_tensors({"q": q, "k": k, "weights": weights, **given})
        checks.check_axes("q", q, "tokens", "heads", "dim")
        self._check_keys()
        if weights.dtype not in FLOATS or weights.shape != q.shape[:2]:
            raise UnsupportedInput(
                f"weights is {weights.dtype} of shape {list(weights.shape)}; "
                f"accepted: floats, {list(q.shape[:2])}"
            )
        if not is_count(top_k):
            raise UnsupportedInput(f"top_k is {top_k!r}; accepted: an int from 0 up")
        for name, bounds in (("starts", self.starts), ("ends", self.ends)):
            checks.check_indices(name, bounds, "tokens")
            checks.check_tokens(name, bounds, q)
        if (table := self.page_table) is not None:
            checks.check_indices("page_table", table, "sequences", "most pages")
            checks.check_axes("k", k, "pages", "slots", "dim")
            if len(q) and (not len(table) or len(q) % len(table)):
                raise UnsupportedInput(
                    f"{len(q)} tokens cannot be shared equally by page_table's {len(table)} rows"
                )
        if self.room > MAX_TOKENS:
            raise UnsupportedInput(f"a query has {self.room} keys; accepted: under 2^29")

    def _check_keys(self) -> None:
        q, k, scales = self.q, self.k, self.k_scale
        if k.dtype == torch.uint8:
            rows.check("k", k, [rows.INDEXER])
        elif k.dim() not in (2, 3):
            checks.check_axes("k", k, "keys", "dim")
        dtypes = _DTYPES[:3] if q.is_cuda else _DTYPES
        for name, x, accepted in (("q", q, dtypes), ("k", k, (*dtypes, torch.uint8))):
            if x.dtype not in accepted:
                raise UnsupportedInput(
                    f"{name} is {x.dtype}; accepted: 16-bit or e4m3, and on the CPU any float"
                )
        if q.shape[2] != rows.width(k) or (q.is_cuda and q.shape[2] != WIDTH):
            raise UnsupportedInput(
                f"q has head dim {q.shape[2]}, and k {rows.width(k)}; "
                f"accepted: the same, and on CUDA {WIDTH}"
            )
        if q.is_cuda and q.shape[1] > _MOST_HEADS:
            raise UnsupportedInput(
                f"q has {q.shape[1]} heads; accepted on CUDA: up to {_MOST_HEADS}"
            )
        if q.is_cuda and k.dtype != q.dtype and min(q.dtype.itemsize, k.dtype.itemsize) > 1:
            raise UnsupportedInput(f"k is {k.dtype}; accepted on CUDA: q's {q.dtype}, or FP8")
        if scales is None:
            return
        if k.dtype == torch.uint8:
            raise UnsupportedInput("k_scale is given; accepted with rows that hold theirs: None")
        if scales.dtype != torch.float32 or scales.shape != k.shape[:-1]:
            raise UnsupportedInput(
                f"k_scale is {scales.dtype} of shape {list(scales.shape)}; "
                f"accepted: float32, {list(k.shape[:-1])}"
            )
