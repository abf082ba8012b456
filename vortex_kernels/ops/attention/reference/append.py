"""The writes to a cache in plain PyTorch. All places are checked before any is written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call.keys import cache, rows
from vortex_kernels.ops.attention.call.keys.paged import Paged
from vortex_kernels.ops.attention.call.tensors import Tensors

_Write = tuple[Any, rows.Places]  # Some of the new tokens, and where they go.


def append_in_pytorch(keys: Paged, zero_pads: bool, tensors: Tensors, *new: torch.Tensor) -> None:
    if tensors.indices is None:
        writes = list(_at_the_ends(tensors, len(new[0]), zero_pads))
    else:
        writes = [_by_slots(tensors, tensors.indices)]
    scales = (keys.k_scale, tensors.k_scales), (keys.v_scale, tensors.v_scales)
    for given, stored, scale in zip(new, (tensors.k, tensors.v), scales, strict=True):
        if stored is not None:
            values = given.float() / cache.factor(*scale, given.device)
            for tokens, places in writes:
                rows.write(stored, places, values[tokens])


def _at_the_ends(tensors: Tensors, tokens: int, zero_pads: bool) -> Iterator[_Write]:
    for span in cache.spans(tensors, tokens, "cu_seqlens"):
        length, count = span.keys.stop, span.queries.stop - span.queries.start
        table = tensors.page_table
        has_no_page = table is not None and (table[span.sequence, :1] < 0).any()
        if length < count and not (zero_pads or (has_no_page and not length)):
            raise UnsupportedInput("cache_seqlens must not be negative")
        if 0 < length < count:
            raise UnsupportedInput("key_lengths must count the new tokens, or be 0")
        if length:
            yield span.queries, cache.places(tensors, span, length - count)


def _by_slots(tensors: Tensors, slots: torch.Tensor) -> _Write:
    cache.check_scales(tensors)
    if (slots >= (room := tensors.k.shape[:2].numel())).any():
        raise UnsupportedInput(f"slots must be below the cache's {room}")
    return slots >= 0, rows.places(tensors.k, slots[slots >= 0])
