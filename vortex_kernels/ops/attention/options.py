"""Attention's keyword options: as the caller gave them, and once checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.flex.program import Variant

Causal = bool | Literal["bottom_right", "top_left"]
Precision = Literal["exact", "int8", "auto"]
KernelName = Literal["portable"] | None
Window = Sequence[int | None] | None

# Every kernel takes any value of these, or is chosen by it in some other way.
_NOT_FEATURES = (
    "scale",
    "precision",
    "in_operator",
    "host_bound",
    "wait",
    "deterministic",
    "may_bake",
)
# The kernel holds these in fp32, and divides by them.
_SMALLEST, _LARGEST = 1e-30, 1e30


@dataclass(frozen=True)
class Options:
    """Query i sees keys from `i + d - left` to `i + d + right`, where None is unbounded.

    d is 0 with `top_left`, and otherwise the number of keys less the number of queries.
    """

    scale: float
    left: int | None = None
    right: int | None = None
    top_left: bool = False
    softcap: float | None = None
    dropout_p: float = 0.0
    return_lse: bool = False
    static: bool = False
    precision: str = "exact"
    portable: bool = False
    variant: Variant | None = None
    deterministic: bool | None = None  # of the backward pass. None follows torch's setting.
    # torch.compile may run an operator in a CUDA graph's memory pool, where nothing may be kept.
    in_operator: bool = False
    host_bound: bool = False  # The GPU waits for the CPU, so a launch costs more than it seems to.
    may_bake: bool = False  # It becomes `static` where selection/baking.py says so.
    wait: bool = True  # for the compiler. Otherwise PyTorch serves until the kernel is built.

    @cached_property
    def features(self) -> set[str]:
        """The options that are in use. Code that does not declare one must not be given it."""
        used = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return set(used).difference(_NOT_FEATURES)

    def refuse_all_but(self, features: set[str], taker: str) -> None:
        if others := self.features - features:
            raise UnsupportedInput(f"{taker} does not take {', '.join(sorted(others))}")

    def diagonal(self, query_len: int, key_len: int) -> int:
        """The key that lines up with the first query."""
        return 0 if self.top_left else key_len - query_len

    def band(self, query_len: int, key_len: int) -> range:
        """The keys that causality and the window show to at least one query."""
        diagonal = self.diagonal(query_len, key_len)
        begin = 0 if self.left is None else max(0, diagonal - self.left)
        end = key_len if self.right is None else min(key_len, query_len + diagonal + self.right)
        return range(begin, max(begin, end))


def parse(
    head_dim: int,
    *,
    causal: Any = False,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    dropout_p: Any = 0.0,
    precision: Any = "exact",
    return_lse: Any = False,
    static: Any = False,
    kernel: Any = None,
    deterministic: Any = None,
    **circumstances: Any,
) -> Options:
    if not (isinstance(causal, bool) or causal in ("top_left", "bottom_right")):
        raise UnsupportedInput(
            f"causal is {causal!r}; accepted: False, True or 'bottom_right', and 'top_left'"
        )
    check_precision(precision)
    if kernel not in (None, "portable"):
        raise UnsupportedInput(f"kernel is {kernel!r}; accepted: None or 'portable'")
    check_switches(return_lse=return_lse, static=static)
    if not isinstance(deterministic, bool | None):
        raise UnsupportedInput(f"deterministic is {deterministic!r}; accepted: True, False or None")
    if scale is not None and not _is_between(scale, -_LARGEST, _LARGEST):
        raise UnsupportedInput(f"scale is {scale!r}; accepted: a number within ±1e30, or None")
    if softcap is not None and not _is_between(softcap, _SMALLEST, _LARGEST):
        raise UnsupportedInput(
            f"softcap is {softcap!r}; accepted: a number from 1e-30 to 1e30, or None for no cap"
        )
    if not _is_between(dropout_p, 0, 1):
        raise UnsupportedInput(f"dropout_p is {dropout_p!r}; accepted: a number from 0 to 1")
    if dropout_p and precision == "int8":
        raise UnsupportedInput(f"dropout_p is {dropout_p!r}; accepted in 8 bits: 0")
    left, right = _window(window)
    return Options(
        scale=1 / math.sqrt(head_dim) if scale is None else float(scale),
        left=left,
        right=0 if causal else right,
        top_left=causal == "top_left",
        softcap=None if softcap is None else float(softcap),
        dropout_p=float(dropout_p),
        return_lse=return_lse,
        static=static,
        precision="exact" if dropout_p else precision,
        portable=kernel == "portable",
        deterministic=deterministic,
        **circumstances,
    )


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UnsupportedInput(f"{name} is {value!r}; accepted: True or False")


def check_precision(precision: object) -> None:
    if precision not in ("exact", "int8", "auto"):
        raise UnsupportedInput(f"precision is {precision!r}; accepted: 'exact', 'int8' or 'auto'")


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low <= float(value) <= high


def _window(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not (
        isinstance(window, tuple | list)
        and len(window) == 2
        and all(n is None or (isinstance(n, numbers.Integral) and int(n) >= 0) for n in window)
    ):
        raise UnsupportedInput(
            f"window is {window!r}; accepted: (left, right), each a count of keys from 0 up, "
            "or None for no bound"
        )
    left, right = (None if n is None else int(n) for n in window)
    return left, right
