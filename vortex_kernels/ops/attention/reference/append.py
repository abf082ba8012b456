"""`append_to_cache` in plain PyTorch, one sequence at a time."""

from __future__ import annotations

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call.keys import cache, rows
from vortex_kernels.ops.attention.call.keys.paged import Paged
from vortex_kernels.ops.attention.call.tensors import Tensors


def append_in_pytorch(keys: Paged, zero_pads: bool, tensors: Tensors, *new: torch.Tensor) -> None:
    writes = []  # All are checked before any is made.
    for span in cache.spans(tensors, len(new[0]), "cu_seqlens"):
        length, count = span.keys.stop, span.queries.stop - span.queries.start
        table = tensors.page_table
        has_no_page = table is not None and (table[span.sequence, :1] < 0).any()
        if length < count and not (zero_pads or (has_no_page and not length)):
            raise UnsupportedInput("cache_seqlens must not be negative")
        if 0 < length < count:
            raise UnsupportedInput("key_lengths must count the new tokens, or be 0")
        if length:
            writes.append((span.queries, cache.places(tensors, span, length - count)))
    scales = (keys.k_scale, tensors.k_scales), (keys.v_scale, tensors.v_scales)
    for given, stored, scale in zip(new, (tensors.k, tensors.v), scales, strict=True):
        if stored is not None:
            values = given.float() / cache.factor(*scale)
            for tokens, places in writes:
                rows.write(stored, places, values[tokens])
