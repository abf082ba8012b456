"""How far one tensor lies from another, and whether that is within the tolerances."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput

_ELEMENTS_AT_ONCE = 2**26
# KernelBench's, but for float64.
_TOLERANCE_BY_BYTES = {8: 1e-7, 4: 1e-4, 2: 1e-2, 1: 1e-2}


class Distance(NamedTuple):
    largest: float
    relative_l2: float
    outside: int  # The number of elements past their tolerance.
    allowed_l2: float  # The most that `relative_l2` may be.

    @property
    def is_close(self) -> bool:
        return not self.outside and self.relative_l2 <= self.allowed_l2

    def is_within(self, factor: float, other: Distance) -> bool:
        """Returns whether neither error is more than `factor` times the other's."""
        pairs = zip(self[:2], other[:2], strict=True)
        return all(math.isfinite(own) and own <= factor * theirs for own, theirs in pairs)


@dataclass(frozen=True)
class Tolerances:
    """What the user asked for. None stands for the default of the dtype."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise UnsupportedInput(
                    f"{name} is {value!r}; accepted: a number from 0 up, or None"
                )

    def measure(self, actual: torch.Tensor, expected: torch.Tensor) -> Distance:
        """Returns the distance of two of one shape. NaN and infinity agree only with themselves."""
        if expected.numel() == 0:
            return Distance(0, 0, 0, 0)
        worst, errors, peaks, norms = zip(
            *(_sums(*x) for x in _chunks(actual, expected)), strict=True
        )
        largest, error, peak, whole = (
            max(worst),
            math.hypot(*errors),
            max(peaks),
            math.hypot(*norms),
        )
        rtol, atol = self._for_elements(actual, expected, peak)
        outside = 0 if largest <= atol else int(self.outside(actual, expected, peak).sum())
        # An `atol` of the user's own may allow any error in the norm.
        allowed = max(rtol, usual(actual, expected)) if self.atol is None else math.inf
        return Distance(largest, error / whole if whole else error and math.inf, outside, allowed)

    def outside(
        self, actual: torch.Tensor, expected: torch.Tensor, peak: float | None = None
    ) -> torch.Tensor:
        """Returns which elements are past their tolerance. `peak` is the largest expected."""
        if peak is None:
            peak = max(_sums(*pair)[2] for pair in _chunks(actual, expected))
        rtol, atol = self._for_elements(actual, expected, peak)
        each = (
            _errors(x, y) > atol + rtol * _finite(y).abs() for x, y in _chunks(actual, expected)
        )
        return torch.cat(list(each)).view(expected.shape)

    def _for_elements(self, x: torch.Tensor, y: torch.Tensor, peak: float) -> tuple[float, float]:
        """Returns rtol and atol. A fixed default for atol would let zeros pass for small values."""
        steps = [torch.finfo(each.dtype).eps for each in (x, y) if each.is_floating_point()]
        rtol = max([usual(x, y), *steps]) if self.rtol is None else self.rtol
        return rtol, usual(x, y) * peak if self.atol is None else self.atol


def usual(*tensors: torch.Tensor) -> float:
    """Returns the default tolerance of the coarsest of their dtypes. That of integers is 0."""
    inexact = [x.dtype for x in tensors if x.is_floating_point() or x.is_complex()]
    return max((_TOLERANCE_BY_BYTES[x.itemsize // (1 + x.is_complex)] for x in inexact), default=0)


def _chunks(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields flat pieces of both, in a dtype that holds their differences."""
    both = actual, expected.to(actual.device)
    if any(x.is_complex() for x in both):
        dtype = torch.complex128
    elif not usual(*both):
        dtype = torch.int64
    else:
        narrow = all(x.is_floating_point() and x.itemsize <= 4 for x in both)
        dtype = torch.float32 if narrow else torch.float64
    for pair in zip(*(x.reshape(-1).split(_ELEMENTS_AT_ONCE) for x in both), strict=True):
        yield tuple(x.to(dtype) for x in pair)


def _sums(got: torch.Tensor, wanted: torch.Tensor) -> list[float]:
    """Returns the largest error and the errors' norm, and the same of the finite `wanted`."""

    def norms(*tensors: torch.Tensor) -> list[float]:
        each = [torch.linalg.vector_norm(x, order) for x in tensors for order in (math.inf, 2)]
        return torch.stack(each).tolist()

    if got.dtype != torch.int64:  # This is quick, and right unless a square leaves the range.
        found = norms(got - wanted, wanted)
        if all(x == 0 or 1e-15 < x < math.inf for x in found):
            return found
    return norms(_errors(got, wanted).double(), _finite(wanted).abs().double())


def _errors(got: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    if got.dtype == torch.int64:  # Past 2^53, they can differ by less than float64 shows.
        return (got.double() - wanted.double()).abs().maximum(got != wanted)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.double() if values.dtype == torch.int64 else values.nan_to_num(0, 0, 0)
