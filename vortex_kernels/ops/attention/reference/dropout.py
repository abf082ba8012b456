"""The weights that dropout keeps, bit for bit as in kernels_cu/attention/common/dropout.cuh."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_WORD = 2**32 - 1
_LEVELS = 2**16  # Each weight's random number has so many values.


def new_seed(device: torch.device) -> torch.Tensor:
    """Returns a seed from torch's generator. It is on the device, so a graph draws it anew."""
    return torch.randint(2**62, (1,), device=device)


def threshold(dropout_p: float) -> int:
    """Returns what a weight's random number, as a word's upper half, must reach to be kept."""
    return min(round(dropout_p * _LEVELS), _LEVELS - 1) * _LEVELS


def scale(dropout_p: float) -> float:
    """Returns what the weights that are kept are multiplied by."""
    return 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def draw(
    like: torch.Tensor, seed: torch.Tensor | None, dropout_p: float, first: tuple[int, int, int]
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns dropout for `[B, H, queries, keys]`, from the `first` sequence, query and key."""
    if seed is None:
        return lambda weights: weights
    sequence, head, query, key = (
        torch.arange(start, start + count, device=like.device).view(-1, *[1] * (3 - axis))
        for axis, (start, count) in enumerate(
            zip((first[0], 0, *first[1:]), like.shape, strict=True)
        )
    )
    offset, secret = _philox((seed >> 32) ^ sequence, head, seed & _WORD)
    words = _philox(((query & ~8) + offset) & _WORD, key & ~8, secret)
    word = torch.where((query & 8) > 0, words[1], words[0])
    kept = torch.where((key & 8) > 0, (word << 16) & _WORD, word) >= threshold(dropout_p)
    return lambda weights: weights.where(kept, 0) * scale(dropout_p)


def _philox(first: Any, second: Any, key: Any) -> tuple[torch.Tensor, torch.Tensor]:
    for round_ in range(7):
        product = first * 0xD256D193  # It may wrap round into the sign, with the same bits.
        first = ((product >> 32) ^ (key + round_ * 0x9E3779B9) ^ second) & _WORD
        second = product & _WORD
    return first, second
