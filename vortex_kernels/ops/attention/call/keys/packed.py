"""Sequences of any lengths that are packed end to end, with offsets on the device."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.keys.base import Span, slices_between
from vortex_kernels.ops.attention.call.keys.dense import OneSequence
from vortex_kernels.ops.attention.call.options import is_count
from vortex_kernels.ops.attention.call.problem import Problem, broad_class
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors


@dataclass
class Packed(OneSequence):
    """Sequences in `[tokens, H, D]`. With `k_rope`, None for the longest means all the tokens."""

    max_seqlen_q: Any
    max_seqlen_k: Any

    def check_sequences(self, tensors: Tensors) -> None:
        """Checks all but the offsets' values, which are checked where they are read."""
        sides = self._sides(tensors)
        for side, starts, longest in sides:
            checks.check_tensors({"q": tensors.q, f"cu_seqlens_{side}": starts})
            if (
                starts.dtype not in (torch.int32, torch.int64)
                or starts.dim() != 1
                or not len(starts)
            ):
                raise UnsupportedInput(
                    f"cu_seqlens_{side} is {starts.dtype} of shape {list(starts.shape)}; "
                    "accepted: int32 or int64, [sequences + 1]"
                )
            if not (is_count(longest) or (longest is None and tensors.k_rope is not None)):
                raise UnsupportedInput(
                    f"max_seqlen_{side} is {longest!r}; accepted: an int from 0 up"
                )
        of_q, of_k = (len(starts) for _, starts, _ in sides)
        if of_k != of_q:
            raise UnsupportedInput(f"cu_seqlens_k has {of_k} entries, but cu_seqlens_q has {of_q}")

    def sizes(self, tensors: Tensors) -> Sizes:
        whole, (_, starts, queries), (_, _, keys) = super().sizes(tensors), *self._sides(tensors)
        return whole._replace(
            batch=len(starts) - 1,
            query_len=whole.query_len if queries is None else int(queries),
            key_len=whole.key_len if keys is None else int(keys),
        )

    def classes(self, tensors: Tensors, lengths: tuple[int, ...]) -> Hashable:
        stated = self.max_seqlen_q, self.max_seqlen_k
        # Classes are broad, as the number of tiles is only an estimate, and five counts vary.
        counts = map(_class_of, (*lengths, *stated)) if lengths else stated
        return *map(type, stated), *counts, tensors.may_count_sequences and lengths[2:]

    def complete(self, problem: Problem, tensors: Tensors, exact: bool) -> Problem:
        sizes = problem.sizes
        counts = len(tensors.q), sizes.batch + 1, sizes.query_len, sizes.key_len
        tokens, offsets, queries, keys = counts if exact else map(broad_class, counts)
        sizes = sizes._replace(batch=offsets - 1, query_len=queries, key_len=keys)
        return super().complete(problem._replace(sizes=sizes, packed_tokens=tokens), tensors, True)

    def spans(self, tensors: Tensors) -> list[Span]:
        found = []
        for (side, starts, longest), x in zip(self._sides(tensors), tensors[:2], strict=True):
            found.append(slices := slices_between(starts.tolist(), len(x), f"cu_seqlens_{side}"))
            bounded = tensors.mask is not None and longest is not None
            if bounded and any(each.stop - each.start > longest for each in slices):
                raise UnsupportedInput(
                    f"with a mask, no sequence may be longer than max_seqlen_{side}"
                )
        return [Span(i, *pair) for i, pair in enumerate(zip(*found, strict=True))]

    def _sides(self, tensors: Tensors) -> list[tuple[str, Any, Any]]:
        """Returns the letter, the offsets and the stated longest of the queries and of the keys."""
        return [
            ("q", tensors.query_starts, self.max_seqlen_q),
            ("k", tensors.key_starts, self.max_seqlen_k),
        ]


def _class_of(count: Any) -> Any:
    return count if count is None or count < 1 else broad_class(int(count))
