"""A cache of pages, as both attention and the writes check it and find its slots."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call import layout
from vortex_kernels.ops.attention.call.keys import rows
from vortex_kernels.ops.attention.call.keys.base import Span, slices_between
from vortex_kernels.ops.attention.call.keys.pages import Pages, Scaling
from vortex_kernels.ops.attention.call.limits import MAX_TOKENS
from vortex_kernels.ops.attention.call.options import LARGEST, SMALLEST, is_between
from vortex_kernels.ops.attention.call.tensors import Tensors


def check(tensors: Tensors, latent: bool, new: dict[str, Any], starts_name: str) -> None:
    """Checks all but the shapes of the `new` tokens, which are by the caller's names for them."""
    caches = {"the cache": tensors.k} if latent else {"k_cache": tensors.k, "v_cache": tensors.v}
    optional = {"page_table": tensors.page_table, starts_name: tensors.query_starts}
    optional |= {"k_scale": tensors.k_scales, "v_scale": tensors.v_scales, "sinks": tensors.sinks}
    optional |= {"mask": tensors.new_mask, "out": tensors.into}
    slots = tensors.indices
    present = (
        new | caches | ({"key_lengths": tensors.key_lengths} if slots is None else {"slots": slots})
    )
    present |= {name: x for name, x in optional.items() if x is not None}
    checks.check_tensors(present)
    checks.refuse_gradients(present)
    checks.check_same_dtype(new)
    checks.check_same_dtype(caches)
    name, dtype = next((name, x.dtype) for name, x in new.items())
    if dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedInput(f"{name} is {dtype}; accepted with a cache: bfloat16 or float16")
    for cache_name, cache in caches.items():
        checks.check_axes(cache_name, cache, "pages", "slots", *["heads"] * (not latent), "dim")
        if latent and cache.dtype == torch.uint8:
            rows.check(cache_name, cache, rows.LATENT)
            continue
        if cache.dtype not in (dtype, rows.FP8):
            raise UnsupportedInput(
                f"{cache_name} is {cache.dtype}; accepted: {name}'s {dtype}, or {rows.FP8}"
            )
        if cache.numel() == 0:
            raise UnsupportedInput(
                f"{cache_name} has shape {list(cache.shape)}; accepted: no axis of size 0"
            )
        check_rows(cache_name, cache)  # A cache is too large to copy at each call.
    if not latent and tensors.v.shape[:3] != tensors.k.shape[:3]:
        raise UnsupportedInput(
            f"v_cache has shape {list(tensors.v.shape)}, but k_cache has "
            f"{list(tensors.k.shape)}; only the last axis may differ"
        )
    checks.check_indices("page_table", tensors.page_table, "sequences", "most pages")
    checks.check_indices("key_lengths", tensors.key_lengths, "sequences")
    checks.check_indices(starts_name, tensors.query_starts, "sequences + 1")
    checks.check_indices("slots", slots, "tokens")
    table, lengths = tensors.page_table, tensors.key_lengths
    if table is not None and lengths is not None and len(table) != len(lengths):
        raise UnsupportedInput(
            f"page_table has {len(table)} rows, but key_lengths has {len(lengths)}"
        )


def count_sequences(tensors: Tensors, tokens: int, starts_name: str) -> int:
    """Returns the number of sequences, after checking the counts, which no plan is filed under."""
    assert tensors.key_lengths is not None
    sequences, (pages, slots) = tensors.key_lengths.shape[0], tensors.k.shape[:2]
    if tensors.query_starts is not None:
        if (entries := tensors.query_starts.shape[0]) != sequences + 1:
            raise UnsupportedInput(
                f"{starts_name} has {entries} entries; accepted: one more than the {sequences} "
                "of key_lengths"
            )
    elif tokens and (not sequences or tokens % sequences):
        raise UnsupportedInput(
            f"{tokens} tokens cannot be shared equally by {sequences} sequences; give {starts_name}"
        )
    if tensors.page_table is not None:
        slots *= tensors.page_table.shape[1]
    elif sequences > pages:
        raise UnsupportedInput(
            f"key_lengths has {sequences} entries; accepted with no page_table: one for each of "
            f"the {pages} pages at most"
        )
    if max(slots, tokens) > MAX_TOKENS:
        raise UnsupportedInput(
            f"there are {tokens} tokens, and a sequence has room for {slots}; accepted: under 2^29"
        )
    return sequences


def describe(tensors: Tensors, latent: bool, k_scale: Any, v_scale: Any) -> Pages:
    """Returns how a checked cache lies, after checking its scales. These two are the numbers."""
    heads = 1 if latent else tensors.k.shape[2]
    if tensors.k.dtype == torch.uint8 and not (k_scale is None and tensors.k_scales is None):
        raise UnsupportedInput("k_scale is given; accepted with rows that hold their scales: None")
    return Pages(
        latent=latent,
        size=0 if tensors.page_table is None else tensors.k.shape[1],
        fp8=tensors.k.dtype == rows.FP8,
        row_bytes=rows.size(tensors.k),
        offsets=tensors.query_starts is not None,
        k_scaling=_scaling("k_scale", tensors.k_scales, k_scale, heads),
        v_scaling=_scaling("v_scale", tensors.v_scales, v_scale, heads),
        mask_rank=0 if tensors.new_mask is None else tensors.new_mask.dim(),
        into=tensors.into is not None,
    )


def check_scales(tensors: Tensors) -> None:
    """Checks the values of scales that are tensors, for the PyTorch reference."""
    for name, scales in (("k_scale", tensors.k_scales), ("v_scale", tensors.v_scales)):
        if (
            scales is not None
            and not ((scales.abs() >= SMALLEST) & (scales.abs() <= LARGEST)).all()
        ):
            raise UnsupportedInput(f"{name} must be from 1e-30 to 1e30 in size")


def spans(tensors: Tensors, tokens: int, starts_name: str) -> list[Span]:
    """Returns the span of each sequence that has new tokens, for the PyTorch reference."""
    assert tensors.key_lengths is not None
    check_scales(tensors)
    lengths, table = tensors.key_lengths.tolist(), tensors.page_table
    offsets = [tokens // len(lengths) * i for i in range(len(lengths) + 1)]
    if tensors.query_starts is not None:
        offsets = tensors.query_starts.tolist()
    each = enumerate(slices_between(offsets, tokens, starts_name))
    room = tensors.k.shape[1] * (1 if table is None else table.shape[1])
    if not all(0 <= length <= room for length in lengths):
        raise UnsupportedInput(f"key_lengths must be from 0 to the {room} slots of a sequence")
    return [Span(i, new, slice(0, lengths[i])) for i, new in each if new.stop > new.start]


def places(tensors: Tensors, span: Span, begin: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the page and the slot of each of a sequence's keys, from `begin` on."""
    count, slots = tensors.k.shape[:2]
    keys = torch.arange(begin, span.keys.stop, device=tensors.k.device)
    if tensors.page_table is None:
        return torch.full_like(keys, span.sequence), keys
    pages = tensors.page_table[span.sequence, keys // slots]
    if ((pages < 0) | (pages >= count)).any():
        raise UnsupportedInput(
            f"page_table must hold page numbers from 0 to {count - 1}, as far as key_lengths reach"
        )
    return pages, keys % slots


def factor(number: Any, scales: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Returns what stored rows of `[heads, dim]` are multiplied by."""
    return (
        torch.full([1], float(number or 1), device=device)
        if scales is None
        else scales.reshape(-1, 1)
    )


def _scaling(name: str, tensor: torch.Tensor | None, number: Any, heads: int) -> Scaling:
    if tensor is not None:
        if tensor.dtype != torch.float32 or (tensor.numel() != 1 and tensor.shape != (heads,)):
            raise UnsupportedInput(
                f"{name} is {tensor.dtype} of shape {list(tensor.shape)}; "
                f"accepted: float32, with one element or of shape [{heads}]"
            )
        return Scaling(per_head=tensor.numel() > 1)
    if number is not None and not is_between(number, SMALLEST, LARGEST):
        raise UnsupportedInput(
            f"{name} is {number!r}; accepted: a number from 1e-30 to 1e30, a tensor or None"
        )
    return Scaling(float(number or 1))


def check_rows(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() and not layout.has_aligned_rows(tensor, 16 // tensor.element_size()):
        raise UnsupportedInput(
            f"{name} has shape {list(tensor.shape)} and strides {tensor.stride()}; accepted: rows "
            "that are contiguous, and start and end on multiples of 16 bytes"
        )
