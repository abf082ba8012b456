"""Allocates what kernels write."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.jit.binding.steps import dense_strides


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] = ()
) -> torch.Tensor:
    strides = dense_strides([max(1, size) for size in shape], order)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def empty_in_order(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """With the dtype, the device and the memory order of `like`."""
    return empty(shape, like.dtype, like.device, memory_order(like))


def laid_out(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns the result with the strides of `torch.empty_like`, as compiled code was promised."""
    promised = torch.empty_like(like)
    found = result.stride(), result.dtype, result.storage_offset()
    return result if found == (promised.stride(), like.dtype, 0) else promised.copy_(result)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from outermost to innermost. Those whose stride says nothing keep their place."""
    telling = [a for a in range(tensor.dim()) if tensor.shape[a] > 1 and tensor.stride(a) > 0]
    by_stride = iter(sorted(telling, key=lambda axis: -tensor.stride()[axis]))
    return tuple(next(by_stride) if axis in telling else axis for axis in range(tensor.dim()))
