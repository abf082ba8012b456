"""Decoding meets a new key length at every step. Calls that differ only in that share a plan."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from vortex_kernels.ops.attention.inputs import Inputs
from vortex_kernels.ops.attention.layout import TMA_STRIDE_LIMIT
from vortex_kernels.ops.plans import NO_SIGNATURE, signature

KEYS_TO_A_CLASS = 256  # One query's tiles are chosen for a multiple of this.


def family(inputs: Inputs) -> Hashable:
    """The signatures, less the exact key length. None unless it is one query on several keys."""
    q, k, v, mask, sinks, *packing = inputs
    try:
        if q.dim() != 4 or q.shape[2] != 1 or any(x is not None for x in packing):
            return None
        if (keys := k.shape[2]) < 2:
            return None
        return (
            keys // KEYS_TO_A_CLASS,
            (keys - 1).bit_length(),  # Measurements against torch are filed by this.
            signature(q),
            None if sinks is None else signature(sinks),
            _less_its_length(k, -2, keys),
            _less_its_length(v, -2, keys),
            None if mask is None else _less_its_length(mask, -1, keys),
        )
    except (*NO_SIGNATURE, IndexError):
        return None


def _less_its_length(tensor: torch.Tensor, axis: int, keys: int) -> Hashable:
    """Of the strides, it keeps what decides whether the tensor can be read as it lies."""
    shape, strides = list(tensor.shape), tensor.stride()
    if shape[axis] != keys:
        raise IndexError(axis)
    shape[axis] = 0
    run = 1 if axis == -1 else 8  # A mask is read one element at a time.
    outer = [(step == 0, step % run, step < TMA_STRIDE_LIMIT) for step in strides[:-1]]
    kind, _, _, *rest = signature(tensor)
    return kind, *shape, *outer, strides[-1], *rest
