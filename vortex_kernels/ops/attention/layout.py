"""Memory layouts: what the kernel can read in place, and how results are arranged."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.ops.attention.inputs import Inputs

_TMA_STRIDE_LIMIT = 2**39  # elements


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Those whose stride says nothing keep their place."""
    telling = [a for a in range(tensor.dim()) if tensor.shape[a] > 1 and tensor.stride(a) > 0]
    by_stride = iter(sorted(telling, key=lambda axis: -tensor.stride()[axis]))
    return [next(by_stride) if axis in telling else axis for axis in range(tensor.dim())]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)


def empty_output(q: torch.Tensor, value_dim: int) -> torch.Tensor:
    shape = (*q.shape[:-1], value_dim)
    strides = dense_strides(shape, memory_order(q))
    return torch.empty_strided(shape, strides, dtype=q.dtype, device=q.device)


def has_aligned_rows(tensor: torch.Tensor, elements: int) -> bool:
    """Whether the last axis is contiguous, and can be read `elements` at a time."""
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return (
        (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
        and tensor.shape[-1] % elements == 0
        and tensor.data_ptr() % (elements * tensor.element_size()) == 0
        and all(size == 1 or stride % elements == 0 for size, stride in outer)
    )


def without_broadcast(tensor: torch.Tensor, axes: int | None = None) -> torch.Tensor:
    """A view in which each expanded axis, among the first `axes`, has size 1."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride()[:axes])]


def compact_mask(mask: torch.Tensor) -> torch.Tensor:
    """The mask on four axes, of size 1 wherever it is broadcast."""
    return without_broadcast(mask[(None,) * (4 - mask.dim())])


def readable(inputs: Inputs) -> Inputs:
    """The same inputs, with a copy in place of each that the kernel cannot read as it lies."""
    q, k, v, mask, sinks, query_starts, key_starts = inputs
    if mask is not None and not has_aligned_rows(compact_mask(mask), 1):
        mask = compact_mask(mask).contiguous()
    return Inputs(
        _rows(q), _rows(k), _rows(v), mask, sinks, _offsets(query_starts), _offsets(key_starts)
    )


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    if has_aligned_rows(tensor, 8) and max(tensor.stride()) < _TMA_STRIDE_LIMIT:
        return tensor
    source = without_broadcast(tensor, -1)
    width = tensor.shape[-1]
    allocate = source.new_zeros if width % 8 else source.new_empty
    copy = allocate((*source.shape[:-1], width + -width % 8))
    copy[..., :width] = source
    return copy.expand(*tensor.shape[:-1], -1)


def _offsets(starts: torch.Tensor | None) -> torch.Tensor | None:
    if starts is None or (starts.dtype == torch.int32 and starts.is_contiguous()):
        return starts
    # Clamped, so that an offset past 32 bits cannot wrap round into a valid one.
    return starts.clamp(-1, 2**31 - 1).to(torch.int32).contiguous()
