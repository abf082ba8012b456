"""Memory layouts: what the kernel can read in place, and how results are arranged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors
from vortex_kernels.ops.buffers import empty_in_order

WIDEST_ON_CHIP = 256  # Past this head dim, the wide kernels take over.
_TMA_STRIDE_LIMIT = 2**39  # It counts elements. kernels_cu/launcher/signature.cuh has it too.


def empty_output(q: torch.Tensor, value_dim: int) -> torch.Tensor:
    return empty_in_order(q, (*q.shape[:-1], value_dim))


def batched(tensor: torch.Tensor, axes: int = 4) -> torch.Tensor:
    """Returns packed `[tokens, heads, ...]` as a batch of one. A batch stays as it is."""
    return tensor if tensor.dim() == axes else tensor.transpose(0, 1)[None]


def four_axes(mask: torch.Tensor) -> torch.Tensor:
    return mask[(None,) * (4 - mask.dim())]


def panel_columns(columns: int) -> int:
    """Returns the width of a row's panels in shared memory, as vortex::SwizzledTile has it."""
    return 32 if columns <= 32 or columns % 64 == 32 else 64


def padded_width(columns: int) -> int:
    """Returns the width rounded up to the runs of eight in which kernels read rows."""
    return columns + -columns % 8


def has_aligned_rows(tensor: torch.Tensor, elements: int) -> bool:
    """Whether the last axis is contiguous, and can be read `elements` at a time."""
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return (
        (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
        and tensor.shape[-1] % elements == 0
        and tensor.data_ptr() % min(16, elements * tensor.element_size()) == 0
        and all(size == 1 or stride % elements == 0 for size, stride in outer)
    )


def without_broadcast(tensor: torch.Tensor, axes: int | None = None) -> torch.Tensor:
    """Returns a view in which each expanded axis, among the first `axes`, has size 1."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride()[:axes])]


def compact_mask(mask: torch.Tensor) -> torch.Tensor:
    """Returns the mask on four axes, of size 1 wherever it is broadcast."""
    return without_broadcast(four_axes(mask))


def part_of(mask: torch.Tensor | None, part: Sequence[slice]) -> torch.Tensor | None:
    """Returns a part of the mask on four axes, whole along those that broadcast."""
    if mask is None:
        return None
    mask = four_axes(mask)
    return mask[tuple(slice(None) if n == 1 else s for n, s in zip(mask.shape, part, strict=False))]


def widened(sizes: Sizes) -> Sizes:
    """Returns the sizes with the head dims that `readable` gives its copies."""
    head_dim, value_dim = padded_width(sizes.head_dim), padded_width(sizes.value_dim)
    return sizes._replace(head_dim=head_dim, value_dim=value_dim)


def readable(tensors: Tensors, precision: str = "exact") -> Tensors:
    """Returns the inputs, with a copy in place of each that the kernel cannot read as it lies."""
    if tensors.k_rope is not None and not _parts_fill_panels(tensors):
        tensors = tensors.with_whole_keys()
    if precision == "int8" and tensors.q.dtype == torch.float32:
        tensors = tensors._replace(q=_bf16(tensors.q), k=_bf16(tensors.k), v=_bf16(tensors.v))
    mask = tensors.mask
    if mask is not None and mask.numel() == 0:
        mask = None  # There is no score to hide.
    if mask is not None and not has_aligned_rows(compact_mask(mask), 1):
        mask = compact_mask(mask).contiguous()
    new_mask = tensors.new_mask
    if new_mask is not None and not has_aligned_rows(new_mask, 1):
        new_mask = new_mask.contiguous()
    return tensors._replace(
        new_mask=new_mask,
        q=readable_rows(tensors.q),
        k=readable_rows(tensors.k),
        v=readable_rows(tensors.v),
        mask=mask,
        query_starts=readable_indices(tensors.query_starts),
        key_starts=readable_indices(tensors.key_starts),
        k_rope=readable_rows(tensors.k_rope),
        page_table=readable_indices(tensors.page_table),
        key_lengths=readable_indices(tensors.key_lengths),
        indices=readable_indices(tensors.indices),
        counts=readable_indices(tensors.counts),
        extra_cache=readable_rows(tensors.extra_cache),
        extra_indices=readable_indices(tensors.extra_indices),
    )


def any_copied(originals: Sequence[Any], copies: Sequence[Any]) -> bool:
    return any(a is not b for a, b in zip(originals, copies, strict=True))


def _parts_fill_panels(tensors: Tensors) -> bool:
    """Whether the two parts of K can lie side by side in a tile. The wide kernels take one."""
    nope_dim, rope_dim = tensors.k.shape[-1], tensors.rope_dim
    padded = padded_width(nope_dim + rope_dim)
    wide = tensors.q.dtype == torch.float32 or max(padded, tensors.v.shape[-1]) > WIDEST_ON_CHIP
    return not wide and nope_dim > 0 and rope_dim > 0 and nope_dim % panel_columns(padded) == 0


def _bf16(tensor: torch.Tensor) -> torch.Tensor:
    return without_broadcast(tensor).bfloat16().expand(tensor.shape)


def fits_tma(tensor: torch.Tensor) -> bool:
    return has_aligned_rows(tensor, 8) and max(tensor.stride()) < _TMA_STRIDE_LIMIT


def readable_rows(tensor: torch.Tensor | None) -> Any:
    if tensor is None or fits_tma(tensor):
        return tensor
    source = without_broadcast(tensor, -1)
    width = tensor.shape[-1]
    allocate = source.new_zeros if width % 8 else source.new_empty
    copy = allocate((*source.shape[:-1], padded_width(width)))
    copy[..., :width] = source
    return copy.expand(*tensor.shape[:-1], -1)


def readable_indices(indices: torch.Tensor | None) -> torch.Tensor | None:
    if indices is None or (indices.dtype == torch.int32 and has_aligned_rows(indices, 1)):
        return indices
    # Clamped, so that an index past 32 bits cannot wrap round into a valid one.
    return indices.clamp(-1, 2**31 - 1).to(torch.int32).contiguous()
