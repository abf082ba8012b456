"""Says in words where in a tensor the wrong elements are."""

from __future__ import annotations

import torch


def where(wrong: torch.Tensor) -> str:
    """Returns words such as ", in the last 3 rows" for a boolean tensor with some True in it."""
    if wrong.numel() == 1:
        return ""
    patterns, room = [], 1
    for axis, size in enumerate(wrong.shape):
        others = [other for other in range(wrong.dim()) if other != axis]
        hit = (wrong.any(others) if others else wrong).nonzero()[:, 0]
        pattern = _pattern(hit, size, *_nouns(axis, wrong.dim())) if len(hit) < size else None
        patterns += [pattern] if pattern else []
        room *= len(hit) if pattern else size
    if patterns:
        return f", in {' and '.join(patterns)}"
    if 2 * int(wrong.sum()) > room:
        return ", everywhere"
    first = torch.unravel_index(wrong.reshape(-1).view(torch.uint8).argmax(), wrong.shape)
    return f", scattered from {[int(index) for index in first]} on"


def _nouns(axis: int, rank: int) -> tuple[str, str, str]:
    """Returns the names of one and of several places along an axis, and what follows them."""
    if rank == 1:
        return "element", "elements", ""
    by_end = {1: ("column", "columns", ""), 2: ("row", "rows", "")}
    return by_end.get(rank - axis, ("index", "indices", f" of axis {axis}"))


def _pattern(hit: torch.Tensor, size: int, one: str, many: str, of: str) -> str | None:
    first, last, count = int(hit[0]), int(hit[-1]), len(hit)
    if count == 1:
        return f"the last {one}{of}" if last == size - 1 else f"{one} {first}{of}"
    if last - first + 1 == count:
        if last == size - 1 or first == 0:
            return f"the {'last' if first else 'first'} {count:,} {many}{of}"
        return f"{many} {first} to {last}{of}"
    steps = hit.diff()
    if count > 3 and bool((steps == steps[0]).all()):
        return f"{many} {first}, {int(hit[1])}, {int(hit[2])} and so on{of}"
    return None
