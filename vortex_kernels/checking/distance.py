"""How far one tensor lies from another."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

_ELEMENTS_AT_ONCE = 2**24
# KernelBench's, but for float64.
_TOLERANCE_BY_BYTES = {8: 1e-7, 4: 1e-4, 2: 1e-2, 1: 1e-2}


class Distance(NamedTuple):
    largest: float
    relative_l2: float
    outside: int  # elements past the tolerance


def distance(
    actual: torch.Tensor, expected: torch.Tensor, rtol: float | None, atol: float | None
) -> Distance:
    """For two of one shape. NaN and infinity agree only with themselves.

    The default `atol` follows the scale of `expected`: a fixed one would let zeros pass for small
    values.
    """
    if actual.is_complex() or expected.is_complex():
        actual, expected = (torch.view_as_real(x + 0j) for x in (actual, expected))
    if expected.numel() == 0:
        return Distance(0, 0, 0)
    chunks = [x.reshape(-1).split(_ELEMENTS_AT_ONCE) for x in (actual, expected.to(actual.device))]
    floats = [x.dtype for x in (actual, expected) if x.is_floating_point()]
    tolerance = max((_TOLERANCE_BY_BYTES[dtype.itemsize] for dtype in floats), default=0)
    if rtol is None:
        rtol = max([tolerance, *(torch.finfo(dtype).eps for dtype in floats)])
    if atol is None:
        atol = tolerance * max(_finite(chunk.double()).abs().max().item() for chunk in chunks[1])

    largest, error_norm, expected_norm, outside = 0.0, 0.0, 0.0, 0
    for got, wanted in zip(*chunks, strict=True):
        # Integers past 2^53 can differ by less than float64 shows.
        unequal = None if floats else got.long() != wanted.long()
        got, wanted = got.double(), wanted.double()
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        error = (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        if unequal is not None:
            error = error.maximum(unequal)
        wanted = _finite(wanted)
        outside += int((error > atol + rtol * wanted.abs()).sum())
        largest = max(largest, error.max().item())
        error_norm = math.hypot(error_norm, error.norm().item())
        expected_norm = math.hypot(expected_norm, wanted.norm().item())
    relative = error_norm / expected_norm if expected_norm else math.inf if error_norm else 0
    return Distance(largest, relative, outside)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)
