"""The tensors of a call on a cache of pages, and the checks on how they fit together."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.launcher import LiveAxes, pack_live_axes
from vortex_kernels.jit.binding.steps import View
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention import layout
from vortex_kernels.ops.attention.limits import MAX_TOKENS

FP8 = torch.float8_e4m3fn
Scale = float | torch.Tensor | None


class PagedTensors(NamedTuple):
    """MLA's cache has no `v_cache` and no axis of heads. Scales are here if they are tensors."""

    k_cache: torch.Tensor
    v_cache: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None
    sinks: torch.Tensor | None
    # The sizes of the rest change from one step of an engine to the next.
    page_table: torch.Tensor | None
    key_lengths: torch.Tensor
    starts: torch.Tensor | None  # of each sequence's new tokens
    q: Any = None
    k: Any = None
    v: torch.Tensor | None = None
    alibi_slopes: torch.Tensor | None = None


class Scaling(NamedTuple):
    """What a stored value is multiplied by: a number, and a tensor if `per_head` is not None."""

    number: float = 1.0
    per_head: bool | None = None

    def view(self, name: str) -> View | None:
        """With an element for each head."""
        if self.per_head is None:
            return None
        if self.per_head:
            return input_view(name, 1, torch.float32)
        return input_view(name, 0, torch.float32).axes(None)


_FIXED = PagedTensors._fields.index("page_table")
_SEQUENCES, _TOKENS, _OFFSETS, _PAGES = 1, 2, 3, 4


def _live_axes(new_keys: LiveAxes) -> bytes:
    counts = LiveAxes(1, _PAGES, _SEQUENCES), LiveAxes(last=_SEQUENCES), LiveAxes(last=_OFFSETS)
    return pack_live_axes(*counts, LiveAxes(8, third_last=_TOKENS), new_keys, new_keys, LiveAxes())


_WITH_HEADS = _live_axes(LiveAxes(8, third_last=_TOKENS))
_LATENT = _live_axes(LiveAxes(8, second_last=_TOKENS))


def input_view(name: str, rank: int, dtype: torch.dtype) -> View:
    return View.of_input(PagedTensors._fields.index(name), rank, dtype)


def split_scales(*scales: Scale) -> tuple[list[Any], list[Any]]:
    """Those that are tensors, and the others. Each list has None in the place of the rest."""
    tensors = [x if isinstance(x, torch.Tensor) else None for x in scales]
    return tensors, [None if isinstance(x, torch.Tensor) else x for x in scales]


def key_of(tensors: PagedTensors, given: dict[str, Any]) -> Hashable:
    """Of a plan. It leaves out the counts, which `check_counts` looks at in each call."""
    fixed, _ = launcher.signature(tensors[:_FIXED], None, given)
    axes = _LATENT if tensors.v_cache is None else _WITH_HEADS
    live, _ = launcher.signature(tensors[_FIXED:], axes, {})
    try:
        hash(fixed)
    except TypeError:  # An option that will be refused.
        return None
    return fixed and live and (fixed, live)


def check(tensors: PagedTensors, new: dict[str, Any], starts_name: str) -> None:
    """All but the shapes of the `new` tokens, whose names are those of the caller's arguments."""
    latent = tensors.v_cache is None
    caches: dict[str, Any] = {"k_cache": tensors.k_cache, "v_cache": tensors.v_cache}
    if latent:
        caches = {"the cache": tensors.k_cache}
    indices = {"page_table": tensors.page_table, starts_name: tensors.starts}
    extras = indices | {name: getattr(tensors, name) for name in ("k_scale", "v_scale", "sinks")}
    present = {name: x for name, x in extras.items() if x is not None}
    present = new | caches | {"key_lengths": tensors.key_lengths} | present
    checks.check_tensors(present)
    checks.refuse_gradients(present)
    checks.check_same_dtype(new)
    checks.check_same_dtype(caches)
    name, dtype = next((name, x.dtype) for name, x in new.items())
    if dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedInput(f"{name} is {dtype}; accepted with a cache: bfloat16 or float16")
    for cache_name, cache in caches.items():
        checks.check_axes(cache_name, cache, "pages", "slots", *["heads"] * (not latent), "dim")
        if cache.dtype not in (dtype, FP8):
            raise UnsupportedInput(
                f"{cache_name} is {cache.dtype}; accepted: {name}'s {dtype}, or {FP8}"
            )
        _check_rows(cache_name, cache)
    if tensors.v_cache is not None and tensors.v_cache.shape[:3] != tensors.k_cache.shape[:3]:
        raise UnsupportedInput(
            f"v_cache has shape {list(tensors.v_cache.shape)}, but k_cache has "
            f"{list(tensors.k_cache.shape)}; only the last axis may differ"
        )
    _check_indices("page_table", tensors.page_table, "sequences", "most pages")
    _check_indices("key_lengths", tensors.key_lengths, "sequences")
    _check_indices(starts_name, tensors.starts, "sequences + 1")
    if (table := tensors.page_table) is not None and len(table) != len(tensors.key_lengths):
        raise UnsupportedInput(
            f"page_table has {len(table)} rows, but key_lengths has {len(tensors.key_lengths)}"
        )


def check_counts(tensors: PagedTensors, tokens: int, starts_name: str) -> int:
    """Returns the number of sequences."""
    sequences, (pages, slots) = tensors.key_lengths.shape[0], tensors.k_cache.shape[:2]
    if tensors.starts is not None:
        if (entries := tensors.starts.shape[0]) != sequences + 1:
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


def scaling(name: str, tensors: PagedTensors, number: Any) -> Scaling:
    """Checks the scale of that name, which is among the tensors or is `number`."""
    if (tensor := getattr(tensors, name)) is not None:
        heads = kv_heads(tensors)
        if tensor.dtype != torch.float32 or (tensor.numel() != 1 and tensor.shape != (heads,)):
            raise UnsupportedInput(
                f"{name} is {tensor.dtype} of shape {list(tensor.shape)}; "
                f"accepted: float32, with one element or of shape [{heads}]"
            )
        return Scaling(per_head=tensor.numel() > 1)
    if number is None:
        return Scaling()
    if not isinstance(number, numbers.Real) or not 1e-30 <= float(number) <= 1e30:
        raise UnsupportedInput(
            f"{name} is {number!r}; accepted: a number from 1e-30 to 1e30, a tensor or None"
        )
    return Scaling(float(number))


def kv_heads(tensors: PagedTensors) -> int:
    return 1 if tensors.v_cache is None else tensors.k_cache.shape[2]


def readable(tensors: PagedTensors) -> PagedTensors | None:
    """With a copy of each input that kernels cannot read as it lies, or None if there is none."""
    rows = (x if x is None else layout.readable_rows(x) for x in (tensors.q, tensors.k, tensors.v))
    indices = map(
        layout.readable_indices, (tensors.page_table, tensors.key_lengths, tensors.starts)
    )
    copies = PagedTensors._make((*tensors[:_FIXED], *indices, *rows, tensors.alibi_slopes))
    return None if all(a is b for a, b in zip(copies, tensors, strict=True)) else copies


def _check_rows(name: str, cache: torch.Tensor) -> None:
    if cache.numel() == 0:
        raise UnsupportedInput(f"{name} has shape {list(cache.shape)}; accepted: no axis of size 0")
    # A cache is too large to copy at each call.
    if not layout.has_aligned_rows(cache, 16 // cache.element_size()):
        raise UnsupportedInput(
            f"{name} has shape {list(cache.shape)} and strides {cache.stride()}; accepted: rows "
            "that are contiguous, and start and end on multiples of 16 bytes"
        )


def _check_indices(name: str, indices: torch.Tensor | None, *axes: str) -> None:
    if indices is not None:
        checks.check_axes(name, indices, *axes)
        if indices.dtype not in (torch.int32, torch.int64):
            raise UnsupportedInput(f"{name} is {indices.dtype}; accepted: int32 or int64")
