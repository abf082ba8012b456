"""Allocates what kernels write."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Buffer:
    """A tensor that each call allocates afresh: contiguous, or in the memory order of `like`."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        like: torch.Tensor | None = None,
    ) -> None:
        self._shape, self._dtype, self._device = tuple(shape), dtype, device
        order = range(len(shape)) if like is None else memory_order(like)
        self._strides = _dense_strides(shape, order)

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(
            self._shape, self._strides, dtype=self._dtype, device=self._device
        )


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Those whose stride says nothing keep their place."""
    telling = [a for a in range(tensor.dim()) if tensor.shape[a] > 1 and tensor.stride(a) > 0]
    by_stride = iter(sorted(telling, key=lambda axis: -tensor.stride()[axis]))
    return [next(by_stride) if axis in telling else axis for axis in range(tensor.dim())]


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)
