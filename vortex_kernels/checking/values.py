"""Makes values that a function has not seen from the given inputs, and keeps their structure.

Each float is multiplied by a factor from 1/2 to 1 that depends on its value alone. So zeros stay
zeros, signs and bounds hold, and equal values stay equal. Offsets and indices are left alone.
"""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Iterable
from typing import NamedTuple

import torch

from vortex_kernels.checking.workspace import Change, Copy

_SAMPLE = 64  # Structure is judged on so many rows of a tensor.
_WIDER = 8.0
_draws = itertools.count()  # No two in a process are alike.


class Structure(NamedTuple):
    """What a function may rely on in one input."""

    whole_numbers: bool  # It may hold indices, offsets, labels or a mask.
    rigid: bool  # It is sorted, symmetric or one number, so all its values get one factor.
    norm: tuple[int, int] | None  # The order of a norm that is 1, and the axis that it is along.
    peak: float
    centre: float  # The mean, where all values have one sign, and otherwise 0.

    @classmethod
    def of(cls, x: torch.Tensor) -> Structure:
        rows = x[(slice(2),) * (x.dim() - 2)]
        rows = (rows[..., :_SAMPLE, :] if x.dim() > 1 else rows.reshape(-1))[..., : _SAMPLE**3]
        rows = torch.real(rows).double().nan_to_num(0, 0, 0).cpu()
        rises = rows.shape[-1] > 2 and bool((rows.diff() >= 0).all())
        corner = rows[..., :_SAMPLE].abs()
        symmetric = x.dim() > 1 and x.shape[-1] == x.shape[-2] and corner.allclose(corner.mT, 1e-2)
        return cls(
            whole_numbers=rows.equal(rows.round()),
            rigid=rises or symmetric or x.numel() == 1 or x.is_complex(),
            norm=_unit_norm(x) if x.is_floating_point() else None,
            peak=float(rows.abs().max()) or 1,
            centre=float(rows.mean()) if rows.min() >= 0 or rows.max() <= 0 else 0,
        )


class Values:
    """Draws changes to the inputs that a function reads."""

    def __init__(self, copies: Iterable[Copy]) -> None:
        known = {x: Structure.of(x.original) for x in copies if x.tensor.numel() and not x.spoiled}
        floats = {x: own for x, own in known.items() if not own.whole_numbers}
        self._floats = {x: own for x, own in floats.items() if x.tensor.numel() > 1} or floats
        # One input's indices may have to fit another's, so they only move where nothing else can.
        self._rolled = [] if floats else [x for x, own in known.items() if not own.rigid]

    def unseen(self) -> Change:
        """Returns a new change that keeps each input's structure."""
        chance = random.Random(next(_draws))
        depth, phase, shift = chance.uniform(0.1, 0.25), chance.uniform(0, 6), chance.random()
        rolled = {copy: functools.partial(_rolled, shift) for copy in self._rolled}
        shrunk = {
            x: functools.partial(_shrunk, own, depth, phase) for x, own in self._floats.items()
        }
        return {**rolled, **shrunk}

    def wider(self) -> Change:
        """Returns a change to larger values of both signs, for each input that may take them."""
        free = {x: own for x, own in self._floats.items() if not own.norm and x.tensor.numel() > 1}
        return {x: functools.partial(_wider, own) for x, own in free.items()}


def _unit_norm(x: torch.Tensor) -> tuple[int, int] | None:
    margin = max(1e-4, 2 * torch.finfo(x.dtype).eps)
    for axis in reversed([axis for axis, size in enumerate(x.shape) if size > 1]):
        lines = x.movedim(axis, -1)[(slice(3),) * (x.dim() - 1)].double()
        norms = torch.stack([torch.linalg.vector_norm(lines, order, -1) for order in (1, 2)])
        for order, error in enumerate((norms - 1).abs().reshape(2, -1).amax(1).tolist(), 1):
            if error <= margin:
                return order, axis
    return None


def _shrunk(own: Structure, depth: float, phase: float, x: torch.Tensor) -> torch.Tensor:
    x = x.float() if x.itemsize == 1 or (own.norm and x.itemsize == 2) else x
    if own.rigid:
        return x if own.norm else x * (1 - depth * (1.5 + math.sin(phase) / 2))
    waves = (x * (20 / own.peak)).add_(phase).sin_().nan_to_num_()
    x = waves.sub_(1).mul_(depth).add_(1).mul_(x)
    return torch.nn.functional.normalize(x, *own.norm) if own.norm else x


def _rolled(share: float, x: torch.Tensor) -> torch.Tensor:
    axis = next((axis for axis, size in enumerate(x.shape) if size > 1), 0)
    return x.roll(1 + int(share * (x.shape[axis] - 1)), axis)


def _wider(own: Structure, x: torch.Tensor) -> torch.Tensor:
    x = x.float() if x.itemsize == 1 else x
    return (x - own.centre).mul_(_WIDER).masked_fill_(x == 0, 0)
