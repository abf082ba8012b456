"""The calls on a cache of pages in plain PyTorch, one sequence at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.paged.tensors import FP8, PagedTensors, Scaling
from vortex_kernels.ops.attention.problem import Pages
from vortex_kernels.ops.attention.reference import forward
from vortex_kernels.ops.attention.tensors import Result, Tensors


def attend(tensors: PagedTensors, value_dim: int, options: Options, pages: Pages) -> Result:
    q, k_cache, v_cache = tensors.q, tensors.k_cache, tensors.v_cache
    out = q.new_zeros(*q.shape[:2], value_dim)
    lse = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32)
    if not len(q) or not len(tensors.key_lengths):
        return out, lse
    _check_scales(tensors)
    if v_cache is None:
        k_cache, v_cache = k_cache[:, :, None], k_cache[:, :, None, :value_dim]
    for sequence, rows, length in _sequences(tensors, len(q), "cu_seqlens_q"):
        first = options.band(rows.stop - rows.start, length).start
        places = _places(tensors, sequence, first, length)
        k = k_cache[places].float() * _factor(pages.k_scaling, tensors.k_scale)
        v = v_cache[places].float() * _factor(pages.v_scaling, tensors.v_scale)
        own_q, k, v = (x.transpose(0, 1)[None] for x in (q[rows].float(), k, v))
        slopes = forward.slopes_of(tensors.alibi_slopes, sequence)
        own = Tensors(own_q, k, v, sinks=tensors.sinks, alibi_slopes=slopes)
        results = forward.attend(own, None, options)
        out[rows], lse[rows] = (x[0].transpose(0, 1) for x in results)
    return out, lse


def append(scalings: tuple[Scaling, Scaling], zero_pads: bool, tensors: PagedTensors) -> None:
    _check_scales(tensors)
    writes = []  # All are checked before any is made.
    for sequence, rows, length in _sequences(tensors, len(tensors.k), "cu_seqlens"):
        if length < (count := rows.stop - rows.start) and not zero_pads:
            raise UnsupportedInput("cache_seqlens must not be negative")
        if 0 < length < count:
            raise UnsupportedInput("key_lengths must count the new tokens, or be 0")
        if length:
            writes.append((rows, _places(tensors, sequence, length - count, length)))
    for side, scaling in zip("kv", scalings, strict=True):
        new, cache, scales = (getattr(tensors, side + end) for end in ("", "_cache", "_scale"))
        if cache is not None:
            values = new.float() / _factor(scaling, scales)
            if cache.dtype == FP8:
                values = values.clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
            for rows, places in writes:
                cache[places] = values[rows].to(cache.dtype)


def _sequences(tensors: PagedTensors, tokens: int, name: str) -> Iterator[tuple[int, slice, int]]:
    """The index, the new tokens and the length of each sequence that has new tokens."""
    lengths, table = tensors.key_lengths.tolist(), tensors.page_table
    offsets = [tokens // len(lengths) * i for i in range(len(lengths) + 1)]
    if tensors.starts is not None:
        offsets = tensors.starts.tolist()
    spans = forward.spans_between(offsets, tokens, name)
    room = tensors.k_cache.shape[1] * (1 if table is None else table.shape[1])
    if not all(0 <= length <= room for length in lengths):
        raise UnsupportedInput(f"key_lengths must be from 0 to the {room} slots of a sequence")
    for sequence, rows in enumerate(spans):
        if rows.stop > rows.start:
            yield sequence, rows, lengths[sequence]


def _places(tensors: PagedTensors, sequence: int, begin: int, end: int) -> tuple[Any, Any]:
    """The page and the slot of each of a sequence's keys in that range."""
    (count, slots), keys = tensors.k_cache.shape[:2], torch.arange(begin, end)
    if tensors.page_table is None:
        return torch.full_like(keys, sequence), keys
    pages = tensors.page_table[sequence, keys // slots]
    if ((pages < 0) | (pages >= count)).any():
        raise UnsupportedInput(
            f"page_table must hold page numbers from 0 to {count - 1}, as far as key_lengths reach"
        )
    return pages, keys % slots


def _check_scales(tensors: PagedTensors) -> None:
    for name, scales in (("k_scale", tensors.k_scale), ("v_scale", tensors.v_scale)):
        if scales is not None and not ((scales.abs() >= 1e-30) & (scales.abs() <= 1e30)).all():
            raise UnsupportedInput(f"{name} must be from 1e-30 to 1e30 in size")


def _factor(scaling: Scaling, scales: torch.Tensor | None) -> torch.Tensor:
    return torch.tensor([scaling.number]) if scales is None else scales.reshape(-1, 1)
