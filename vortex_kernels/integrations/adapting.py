"""What the adapters for other packages' functions share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks

TOKENS_FIRST = "batch", "tokens", "heads", "dim"


def check_axes(name: str, x: Any, axes: tuple[str, ...]) -> None:
    """A quick check of a tensor that is about to be viewed in another shape."""
    if not isinstance(x, Tensor) or x.dim() != len(axes):
        checks.check_tensors({name: x})
        checks.check_axes(name, x, *axes)


def heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[B, H, S, D]` views of tensors that are `[B, S, H, D]`."""
    check_axes("q", q, TOKENS_FIRST)
    check_axes("k", k, TOKENS_FIRST)
    check_axes("v", v, TOKENS_FIRST)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def switch(name: str, value: Any) -> bool:
    """Those packages also take 0, 1 and None for a boolean."""
    if isinstance(value, Tensor) or value not in (False, True, None):
        raise UnsupportedInput(f"{name} is {value!r}; accepted: True or False")
    return bool(value)


def window_of(window_size: Any) -> tuple[int | None, int | None] | None:
    """FlashAttention's window as ours. There, a side below 0 is unbounded."""
    try:
        left, right = window_size
        if left < 0 and right < 0:
            return None
        return None if left < 0 else left, None if right < 0 else right
    except (TypeError, ValueError):
        raise UnsupportedInput(
            f"window_size is {window_size!r}; accepted: (left, right), with -1 for no bound"
        ) from None


def renamed(error: UnsupportedInput, names: Mapping[str, str]) -> UnsupportedInput:
    """One of our refusals, with the caller's names for the arguments. Quoted values stay."""
    text = re.sub(r"\B'[^']*'|\w+", lambda word: names.get(word[0], word[0]), str(error))
    return UnsupportedInput(text)
