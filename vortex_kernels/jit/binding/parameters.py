"""The parameters of an entry point: what the launcher checks, and how a refusal is worded.

vortex/bind.cuh describes each one, and kernels_cu/launcher/checked_call.cuh makes the checks.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput

# These two are in the order of the launcher's.
Kind = enum.IntEnum("Kind", "UNSUPPORTED SWITCH INTEGER REAL POINTER VIEW OPTIONAL_VIEW", start=0)
Refusal = enum.IntEnum(
    "Refusal",
    "COUNT GEOMETRY SHARED_BYTES GRID BLOCK THREADS DEVICE ARCH FAILED "
    "VALUE OVERFLOW CLASS DTYPE NOT_PLAIN RANK NOT_CONTIGUOUS",
)
_TENSOR_KINDS = {2: Kind.POINTER, 3: Kind.VIEW, 4: Kind.OPTIONAL_VIEW}  # by bind.cuh's numbers
_SCALAR = 1


class _Description(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("kind", "element_bytes", "rank", "writable")),
    )


class NativeParameter(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int64),
        ("dtype", ctypes.py_object),
        *((name, ctypes.c_int64) for name in ("element_bytes", "rank", "writable", "lowest")),
        ("highest", ctypes.c_uint64),
        ("largest", ctypes.c_double),
    )


class Parameter(NamedTuple):
    """`dtype` is None for `void` and `vortex::Bytes<N>`, which take any dtype (of N bytes)."""

    name: str
    kind: Kind
    dtype: Any
    element_bytes: int
    rank: int
    writable: bool

    @property
    def takes_tensor(self) -> bool:
        return self.kind >= Kind.POINTER

    @property
    def fixed_words(self) -> int:
        """A scalar's value, or a view's sizes and strides."""
        return 2 * self.rank if self.takes_tensor else 1

    def native(self) -> NativeParameter:
        limits = NativeParameter(*self[1:])
        if self.kind == Kind.INTEGER:
            limits.lowest, limits.highest = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
        if self.kind == Kind.REAL:
            limits.largest = torch.finfo(self.dtype).max
        return limits

    def schema_type(self, alias: str) -> str:
        """Its type in a torch operator's schema. `alias` marks a tensor that is written."""
        if self.kind == Kind.UNSUPPORTED:
            raise self.error(Refusal.VALUE, None)
        if self.takes_tensor:
            return (
                "Tensor" + f"({alias}!)" * self.writable + "?" * (self.kind == Kind.OPTIONAL_VIEW)
            )
        return {Kind.SWITCH: "bool", Kind.INTEGER: "SymInt", Kind.REAL: "float"}[self.kind]

    def error(self, refusal: Refusal, value: Any) -> UnsupportedInput:
        if self.kind == Kind.UNSUPPORTED:
            return UnsupportedInput(
                f"parameter {self.name} has a C++ type that Python cannot pass; accepted: numbers, "
                "bool, and pointers to or vortex::View of a type that torch has"
            )
        return UnsupportedInput(f"{self.name} {self._complaint(refusal, value)}")

    def _complaint(self, refusal: Refusal, value: Any) -> str:
        match refusal:
            case Refusal.VALUE if self.kind == Kind.INTEGER:
                limits = torch.iinfo(self.dtype)
                return f"is {value!r}; accepted: an integer from {limits.min} to {limits.max}"
            case Refusal.VALUE:
                accepted = "True or False" if self.kind == Kind.SWITCH else "a number"
                return f"is {value!r}; accepted: {accepted}"
            case Refusal.OVERFLOW:
                return f"is {value}, which overflows {self.dtype}"
            case Refusal.CLASS if isinstance(value, torch.Tensor):
                return (
                    f"is a {type(value).__name__}, whose memory only torch can read; "
                    "accepted: a plain tensor. To trace a kernel, call its custom_op()."
                )
            case Refusal.CLASS:
                return f"is a {type(value).__name__}; accepted: a tensor"
            case Refusal.DTYPE:
                accepted = self.dtype or f"a dtype of {self.element_bytes} bytes"
                return f"is {value.dtype}; accepted: {accepted}"
            case Refusal.RANK:
                return f"has {value.dim()} axes; accepted: {self.rank}"
            case Refusal.NOT_CONTIGUOUS:
                return (
                    f"has shape {tuple(value.shape)} and strides {value.stride()}; a pointer "
                    "takes a contiguous tensor, and a vortex::View takes any strides"
                )
            case _ if value.is_meta:
                return "is on meta; accepted: CUDA"
        return (
            "is sparse, nested, or a lazily negated or conjugated view; "
            "accepted: a plain strided tensor"
        )


def describe(ask: Callable[[Any], int], names: Sequence[str]) -> list[Parameter]:
    """The parameters that a library's `vortex_describe_N` reports."""
    descriptions = (_Description * ask(None))()
    ask(descriptions)
    if len(names) < len(descriptions):  # The scanner has misread the list.
        names = [f"#{i + 1}" for i in range(len(descriptions))]
    return list(map(_parameter, names, descriptions))


def _parameter(name: str, given: _Description) -> Parameter:
    dtype = getattr(torch, given.dtype.decode()) if given.dtype else None
    kind = _TENSOR_KINDS.get(given.kind, Kind.UNSUPPORTED)
    if given.kind == _SCALAR and dtype is not None:
        number = Kind.REAL if dtype.is_floating_point else Kind.INTEGER
        kind = Kind.SWITCH if dtype == torch.bool else number
    return Parameter(name, kind, dtype, given.element_bytes, given.rank, bool(given.writable))
