"""Attention's keyword options: as the caller gave them, and once checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.variants.program import Variant

Causal = bool | Literal["bottom_right", "top_left"]
Precision = Literal["exact", "int8", "auto"]
KernelName = Literal["portable"] | None
Window = Sequence[int | None] | None

# Every kernel takes any value of these options, or is chosen by it in some other way.
_NOT_FEATURES = ("scale", "precision", "in_operator", "host_bound", "batch_invariant")
# Kernels hold scales and caps in fp32, and divide by them.
SMALLEST, LARGEST = 1e-30, 1e30


@dataclass(frozen=True)
class Options:
    """A `Request` that has been checked.

    Query i sees keys from `i + d - left` to `i + d + right`, where None is unbounded. d is 0 with
    `top_left`, and otherwise the number of keys less the number of queries.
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
    in_operator: bool = False
    host_bound: bool = False
    batch_invariant: bool = False

    @cached_property
    def features(self) -> set[str]:
        """The options that are in use. Code that does not declare one must not be given it."""
        used = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return set(used).difference(_NOT_FEATURES)

    def refuse_all_but(self, features: set[str], taker: str) -> None:
        if others := self.features - features:
            raise UnsupportedInput(f"{taker} does not take {', '.join(sorted(others))}")

    def diagonal(self, query_len: int, key_len: int) -> int:
        """Returns the key that lines up with the first query."""
        return 0 if self.top_left else key_len - query_len

    def band(self, query_len: int, key_len: int) -> range:
        """Returns the keys that causality and the window show to at least one query."""
        diagonal = self.diagonal(query_len, key_len)
        begin = 0 if self.left is None else max(0, diagonal - self.left)
        end = key_len if self.right is None else min(key_len, query_len + diagonal + self.right)
        return range(begin, max(begin, end))


class Request(NamedTuple):
    """A call's options, as the caller gave them. The first ten are keywords of `attention`."""

    causal: Causal = False
    scale: float | None = None
    window: Window = None
    softcap: float | None = None
    precision: str = "exact"
    return_lse: bool = False
    static: bool = False
    kernel: KernelName = None
    dropout_p: float = 0.0
    deterministic: bool | None = None  # None follows torch's setting.
    wait: bool = True  # With False, PyTorch serves until the kernel is built.
    host_bound: bool = False  # The GPU waits for the CPU, so a launch costs more than it seems to.
    may_bake: bool = False  # The call becomes `static` where selection/baking.py says so.
    # torch.compile may run an operator in a CUDA graph's memory pool, where nothing may be kept.
    in_operator: bool = False
    counted: bool = False  # An operator tells its listeners which kernel the call takes.
    batch_invariant: bool = False  # A query's bits depend on no other. Keys are packed or paged.
    variant: Variant | None = None

    def check(self, head_dim: int) -> Options:
        """Returns the options in the kernels' terms, or raises `UnsupportedInput`."""
        causal, scale, softcap, dropout_p = self.causal, self.scale, self.softcap, self.dropout_p
        if not (isinstance(causal, bool) or causal in ("top_left", "bottom_right")):
            _refuse("causal", causal, "False, True or 'bottom_right', and 'top_left'")
        check_precision(self.precision)
        if self.kernel not in (None, "portable"):
            _refuse("kernel", self.kernel, "None or 'portable'")
        check_switches(return_lse=self.return_lse, static=self.static)
        check_switches(wait=self.wait, batch_invariant=self.batch_invariant)
        if self.batch_invariant and not self.wait:
            _refuse("wait", False, "True with batch_invariant, as PyTorch would give other bits")
        if not isinstance(self.deterministic, bool | None):
            _refuse("deterministic", self.deterministic, "True, False or None")
        if scale is not None and not is_between(scale, -LARGEST, LARGEST):
            _refuse("scale", scale, "a number within ±1e30, or None")
        if softcap is not None and not is_between(softcap, SMALLEST, LARGEST):
            _refuse("softcap", softcap, "a number from 1e-30 to 1e30, or None for no cap")
        if not is_between(dropout_p, 0, 1):
            _refuse("dropout_p", dropout_p, "a number from 0 to 1")
        if dropout_p and self.precision == "int8":
            raise UnsupportedInput(f"dropout_p is {dropout_p!r}; accepted in 8 bits: 0")
        left, right = _window(self.window)
        return Options(
            scale=1 / math.sqrt(head_dim) if scale is None else float(scale),
            left=left,
            right=0 if causal else right,
            top_left=causal == "top_left",
            softcap=None if softcap is None else float(softcap),
            dropout_p=float(dropout_p),
            return_lse=self.return_lse,
            static=self.static,
            precision="exact" if dropout_p else self.precision,
            portable=self.kernel == "portable",
            variant=self.variant,
            in_operator=self.in_operator,
            host_bound=self.host_bound,
            batch_invariant=self.batch_invariant,
        )


def check_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            _refuse(name, value, "True or False")


def check_precision(precision: object) -> None:
    if precision not in ("exact", "int8", "auto"):
        _refuse("precision", precision, "'exact', 'int8' or 'auto'")


def precision_with_gradient(precision: Any) -> Any:
    """Returns the precision to run where a gradient is needed."""
    if precision == "int8":
        raise UnsupportedInput(
            "precision is 'int8', which has no gradient, and an input requires one; "
            "accepted: 'exact' or 'auto', or a call under torch.no_grad()"
        )
    return "exact" if precision == "auto" else precision


def is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low <= float(value) <= high


def is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


def _refuse(name: str, value: object, accepted: str) -> None:
    raise UnsupportedInput(f"{name} is {value!r}; accepted: {accepted}")


def _window(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not (is_pair and all(n is None or is_count(n) for n in window)):
        accepted = "(left, right), each a count of keys from 0 up, or None for no bound"
        _refuse("window", window, accepted)
    left, right = (None if n is None else int(n) for n in window)
    return left, right
