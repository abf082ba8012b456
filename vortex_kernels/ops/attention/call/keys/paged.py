"""Keys in a cache of pages, whose lengths only the device knows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.launcher import LiveAxes
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call import limits
from vortex_kernels.ops.attention.call.keys import cache, rows
from vortex_kernels.ops.attention.call.keys.base import Keys, Span, live_axes, one_sequence
from vortex_kernels.ops.attention.call.layout import WIDEST_ON_CHIP
from vortex_kernels.ops.attention.call.options import Options, is_count
from vortex_kernels.ops.attention.call.problem import Problem, broad_class
from vortex_kernels.ops.attention.call.tensors import EXTRAS, Result, Sizes, Tensors

_TOKENS, _SEQUENCES, _OFFSETS, _PAGES = 1, 2, 3, 4
_STARTS = "cu_seqlens_q"
_ANY_PAGE_SIZE = limits.MAX_TOKENS + 1  # No key lies past the first page of this size.


def _live_axes(new_rows: LiveAxes) -> bytes:
    """Returns the live axes of a call on a cache, and of the new keys and values of a write."""
    return live_axes(
        [new_rows] * 2,
        q=LiveAxes(8, third_last=_TOKENS),
        query_starts=LiveAxes(last=_OFFSETS),
        page_table=LiveAxes(1, _PAGES, _SEQUENCES),
        key_lengths=LiveAxes(last=_SEQUENCES),
        indices=LiveAxes(last=_TOKENS),
        new_mask=LiveAxes(1, third_last=_SEQUENCES),
        into=LiveAxes(8, third_last=_TOKENS),
        **{extra.name: LiveAxes(second_last=_SEQUENCES) for extra in EXTRAS if extra.by_sequence},
    )


@dataclass
class Paged(Keys):
    """Caches `k` and `v` of `[pages, slots, Hkv, D]`. q is `[tokens, H, D]`, or None in a write."""

    live_axes = _live_axes(LiveAxes(8, third_last=_TOKENS))
    latent = False

    max_seqlen_q: Any = None
    k_scale: Any = None  # These two are numbers. Scales that are tensors are among the `Tensors`.
    v_scale: Any = None
    value_dim: Any = None  # Only a `Latent` cache has one.
    by_row: bool = False  # The table has one column, so the size of a page need not be baked in.

    def check(self, tensors: Tensors) -> Sizes:
        q = tensors.q
        cache.check(tensors, self.latent, {"q": q}, _STARTS)
        checks.check_axes("q", q, "tokens", "heads", "dim")
        if tensors.k.dtype == torch.uint8:
            rows.check("the cache", tensors.k, [rows.V32])
            if self.value_dim != rows.V32.narrow:
                raise UnsupportedInput(
                    f"value_dim is {self.value_dim!r}; accepted with FP8 rows: {rows.V32.narrow}"
                )
        if (width := rows.width(tensors.k)) != q.shape[-1]:
            raise UnsupportedInput(
                f"q has head dim {q.shape[-1]}, but the cache's keys have {width}"
            )
        if self.latent and not (
            is_count(self.value_dim) and self.value_dim in range(8, width + 1, 8)
        ):
            raise UnsupportedInput(
                f"value_dim is {self.value_dim!r}; "
                f"accepted: a multiple of 8, up to the cache's {width}"
            )
        sizes, fp8 = self.sizes(tensors), tensors.k.dtype == rows.FP8
        if not sizes.heads or sizes.heads % sizes.kv_heads:
            raise UnsupportedInput(
                f"q has {sizes.heads} heads; accepted: a multiple of the cache's {sizes.kv_heads}"
            )
        widest = WIDEST_ON_CHIP if fp8 and self.latent else limits.MAX_DIM
        if (dim := max(width, sizes.value_dim)) > widest or (fp8 and sizes.value_dim % 16):
            raise UnsupportedInput(
                f"the cache has head dim {dim}; "
                f"accepted{' in FP8' * fp8}: multiples of {8 + 8 * fp8} to {widest}"
            )
        sequences = cache.count_sequences(tensors, len(q), _STARTS)
        for extra, tensor in tensors.extras().items():
            extra.check(tensor, tensors, sequences)
        if tensors.new_mask is not None:
            _check_mask(tensors.new_mask, sequences)
        if tensors.into is not None:
            check_out(tensors.into, q, sizes.value_dim)
            cache.check_rows("out", tensors.into)
        cache.describe(tensors, self.latent, self.k_scale, self.v_scale)
        return sizes

    def sizes(self, tensors: Tensors) -> Sizes:
        """Returns sizes that stand for any number of sequences and of keys."""
        (_, heads, head_dim), longest = tensors.q.shape, self._longest(tensors)
        kv_heads, value_dim = (1, int(self.value_dim)) if self.latent else tensors.v.shape[2:]
        return Sizes(
            min(1, longest), heads, kv_heads, longest, limits.MAX_TOKENS, head_dim, value_dim
        )

    def classes(self, tensors: Tensors, lengths: tuple[int, ...]) -> Hashable:
        numbers = self.k_scale, self.v_scale, self.value_dim, self.by_row
        return numbers, *map(type, numbers), tensors.q is None or self._longest(tensors)

    def complete(self, problem: Problem, tensors: Tensors, exact: bool) -> Problem:
        pages = cache.describe(tensors, self.latent, self.k_scale, self.v_scale)
        pages = replace(pages, size=_ANY_PAGE_SIZE) if self.by_row else pages
        return problem._replace(source=pages, packed_tokens=problem.sizes.query_len)

    def output_order(self, q: torch.Tensor) -> tuple[int, ...]:
        return 0, 1, 2

    def empty_results(self, tensors: Tensors) -> Result:
        q, width = tensors.q, self.value_dim if self.latent else tensors.v.shape[-1]
        return q.new_empty(*q.shape[:2], width), q.new_empty(q.shape[:2], dtype=torch.float32)

    def spans(self, tensors: Tensors) -> list[Span]:
        return cache.spans(tensors, len(tensors.q), _STARTS) if self._longest(tensors) else []

    def part(self, tensors: Tensors, span: Span, options: Options) -> Tensors:
        q = tensors.q[span.queries]
        places = cache.places(tensors, span, options.band(len(q), span.keys.stop).start)
        k = rows.read(tensors.k, places).to(q.dtype)[:, None] if self.latent else tensors.k[places]
        v = k[..., : self.value_dim] if self.latent else tensors.v[places]
        k = k.float() * cache.factor(self.k_scale, tensors.k_scales, q.device)
        v = v.float() * cache.factor(self.v_scale, tensors.v_scales, q.device)
        mask = _whole_mask(tensors.new_mask, span, len(q), len(k))
        return one_sequence(tensors, span, q, k, v)._replace(mask=mask)

    def _longest(self, tensors: Tensors) -> int:
        """Returns the class of the most queries in a sequence, or 0 if there are none."""
        tokens, longest = tensors.q.shape[0], self.max_seqlen_q
        sequences = cache.count_sequences(tensors, tokens, _STARTS)
        if longest is not None and not is_count(longest):
            raise UnsupportedInput(f"max_seqlen_q is {longest!r}; accepted: an int from 0 up")
        if not tokens or not sequences:
            return 0
        if tensors.query_starts is None:
            longest = tokens // sequences
        elif longest is None:
            longest = tokens - sequences + 1
        return broad_class(max(1, int(longest)))


class Latent(Paged):
    """MLA's cache, `k` of `[pages, slots, D]`. Its first `value_dim` columns are the values."""

    live_axes = _live_axes(LiveAxes(8, second_last=_TOKENS))
    latent = True


def check_out(out: Any, q: torch.Tensor, width: Any) -> None:
    checks.check_tensors({"q": q, "out": out})
    if out.dtype != q.dtype or out.shape != (*q.shape[:2], width):
        raise UnsupportedInput(
            f"out is {out.dtype} of shape {list(out.shape)}; "
            f"accepted: {q.dtype}, {[*q.shape[:2], width]}"
        )


def _check_mask(mask: torch.Tensor, sequences: int) -> None:
    square = mask.dim() > 1 and mask.shape[-1] == mask.shape[-2]
    if mask.dtype != torch.bool or not square or mask.shape[:-2] not in ((), (sequences,)):
        raise UnsupportedInput(
            f"mask is {mask.dtype} of shape {list(mask.shape)}; accepted: bool, [n, n] or "
            f"[{sequences}, n, n], where no sequence has more than n new tokens"
        )


def _whole_mask(mask: Any, span: Span, queries: int, keys: int) -> torch.Tensor | None:
    """Returns a sequence's mask over its last so many keys."""
    if mask is None:
        return None
    if queries > mask.shape[-1]:
        raise UnsupportedInput("mask must have a row for each new token of a sequence")
    own = mask[span.sequence] if mask.dim() == 3 else mask
    return torch.nn.functional.pad(own[:queries, :queries], (keys - queries, 0), value=True)
