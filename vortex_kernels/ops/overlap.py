"""Whether strided tensors share memory.

Comparing address ranges is not enough: two slices of one buffer interleave without touching.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch

_SEARCH_STEPS = 100_000


def extent(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    return (sum(stride * last for stride, last in _axes(tensor)) + 1) * tensor.element_size()


def meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether their extents meet. An exact signature tells this too, so a plan can rely on it."""
    return -extent(b) < b.data_ptr() - a.data_ptr() < extent(a)


def overlaps(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share a byte. True if that is too hard to tell."""
    if a.numel() == 0 or b.numel() == 0:
        return False
    unit = math.gcd(a.element_size(), b.element_size(), b.data_ptr() - a.data_ptr())
    terms = []
    for tensor in (a, b):
        units = tensor.element_size() // unit
        terms += [(1, units - 1), *((stride * units, last) for stride, last in _axes(tensor))]
    # Counting b's indices from its end turns `a + i.sa == b + j.sb` into a sum of positive terms.
    return _has_sum(terms, (b.data_ptr() + extent(b) - a.data_ptr()) // unit - 1)


def overlaps_in_storage(a: torch.Tensor, b: torch.Tensor | None) -> bool:
    """Whether two views of one storage share a byte. This is quick enough to ask at each call."""
    return b is not None and a.untyped_storage() is b.untyped_storage() and overlaps(a, b)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two indices name one element. True if that is too hard to tell."""
    if tensor.numel() == 0:
        return False
    axes = sorted(_axes(tensor), reverse=True)
    for at, (stride, last) in enumerate(axes):
        # The first axis on which they differ takes 1 to `last` steps, and the later ones undo it.
        later = axes[at + 1 :]
        reach = sum(s * n for s, n in later)
        if _has_sum([(stride, last - 1), *((s, 2 * n) for s, n in later)], reach - stride):
            return True
    return False


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride, last index) of each axis that has more than one index."""
    return [
        (s, size - 1) for s, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]


def _has_sum(terms: list[tuple[int, int]], target: int) -> bool:
    """Whether some 0 <= index <= last for each (stride, last) makes sum(stride * index) target."""
    merged: dict[int, int] = defaultdict(int)
    for stride, last in terms:
        merged[stride] += last
    terms = sorted(((s, n) for s, n in merged.items() if s and n), reverse=True)
    steps = 0

    def search(at: int, rest: int) -> bool:
        nonlocal steps
        steps += 1
        if at == len(terms):
            return rest == 0
        if rest % math.gcd(*(s for s, _ in terms[at:])):
            return False
        stride, last = terms[at]
        reach = sum(s * n for s, n in terms[at + 1 :])
        indices = range(max(0, -((reach - rest) // stride)), min(last, rest // stride) + 1)
        return any(steps > _SEARCH_STEPS or search(at + 1, rest - i * stride) for i in indices)

    return search(0, target)
