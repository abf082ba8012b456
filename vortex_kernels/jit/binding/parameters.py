"""The parameters of an entry point: what the launcher checks, and how a refusal is worded.

vortex/bind_parameters.cuh describes each one, and launcher/checked_call.cuh makes the checks.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput

# These two are in the order of the launcher's.
Kind = enum.IntEnum(
    "Kind",
    "UNSUPPORTED SWITCH INTEGER REAL VECTOR STRUCT POINTER DENSE VIEW OPTIONAL_VIEW",
    start=0,
)
Refusal = enum.IntEnum(
    "Refusal",
    "COUNT GEOMETRY SHARED_BYTES GRID BLOCK THREADS DEVICE ARCH FAILED "
    "VALUE OVERFLOW CLASS DTYPE NOT_PLAIN RANK NOT_CONTIGUOUS NOT_DENSE OTHER_ORDER "
    "PART_VECTOR MISALIGNED",
)
# In the order of vortex/bind_parameters.cuh, where a scalar's dtype tells its kind.
_DESCRIBED = "UNSUPPORTED", None, "POINTER", "VIEW", "OPTIONAL_VIEW", "DENSE", "VECTOR", "STRUCT"
_FACTS = "element_bytes", "rank", "writable", "lanes", "alignment"
_LANE_CODES = {
    torch.int8: "b",
    torch.int16: "h",
    torch.int32: "i",
    torch.int64: "q",
    torch.float32: "f",
    torch.uint8: "B",
    torch.uint16: "H",
    torch.uint32: "I",
    torch.uint64: "Q",
    torch.float64: "d",
}


class _Description(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("kind", *_FACTS)),
    )


class NativeParameter(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int64),
        ("dtype", ctypes.py_object),
        *((name, ctypes.c_int64) for name in (*_FACTS, "lowest")),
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
    lanes: int
    alignment: int

    @property
    def takes_tensor(self) -> bool:
        return self.kind >= Kind.POINTER

    @property
    def fixed_words(self) -> int:
        """A value, or a view's sizes and strides."""
        return 2 * self.rank if self.takes_tensor else max(1, -(-self.element_bytes // 8))

    @property
    def needs_packing(self) -> bool:
        return self.kind in (Kind.VECTOR, Kind.STRUCT)

    def packed(self, value: Any) -> Any:
        """The bytes of a vector or a struct. Any other argument is returned as it is."""
        if not self.needs_packing:
            return value
        data = b""
        if isinstance(value, ctypes.Structure | ctypes.Union | ctypes.Array):
            data = bytes(value)
        elif self.kind == Kind.VECTOR and isinstance(value, tuple | list):
            with contextlib.suppress(struct.error, OverflowError):
                data = struct.pack(f"={self.lanes}{_LANE_CODES[self.dtype]}", *value)
        if len(data) != self.element_bytes:
            raise self.error(Refusal.VALUE, value)
        return data

    def native(self) -> NativeParameter:
        limits = NativeParameter(*self[1:])
        if self.kind == Kind.INTEGER:
            limits.lowest, limits.highest = torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max
        if self.kind == Kind.REAL:
            limits.largest = torch.finfo(self.dtype).max
        return limits

    def schema_type(self, alias: str, optional_pointers: bool) -> str:
        """Its type in a torch operator's schema. `alias` marks a tensor that is written."""
        if self.kind == Kind.UNSUPPORTED:
            raise self.error(Refusal.VALUE, None)
        if self.kind == Kind.STRUCT:
            raise UnsupportedInput(
                f"parameter {self.name} is a struct, which a torch operator cannot take; "
                "pass its fields one by one"
            )
        if self.takes_tensor:
            optional = self.kind == Kind.OPTIONAL_VIEW or (optional_pointers and not self.rank)
            return "Tensor" + f"({alias}!)" * self.writable + "?" * optional
        if self.kind == Kind.SWITCH:
            return "bool"
        number = "float" if self.dtype.is_floating_point else "SymInt"
        return number + "[]" * (self.kind == Kind.VECTOR)

    def error(self, refusal: Refusal, value: Any) -> UnsupportedInput:
        if self.kind == Kind.UNSUPPORTED:
            return UnsupportedInput(
                f"parameter {self.name} has a C++ type that Python cannot pass; accepted: numbers, "
                "bool, enums, vectors such as int3, plain structs, and pointers to or vortex::View "
                "of a type that torch has"
            )
        return UnsupportedInput(f"{self.name} {self._complaint(refusal, value)}")

    def _complaint(self, refusal: Refusal, value: Any) -> str:
        match refusal:
            case Refusal.VALUE if self.kind == Kind.INTEGER:
                limits = torch.iinfo(self.dtype)
                return f"is {value!r}; accepted: an integer from {limits.min} to {limits.max}"
            case Refusal.VALUE if self.kind == Kind.VECTOR:
                return f"is {value!r}; accepted: {self.lanes} numbers that fit {self.dtype}"
            case Refusal.VALUE if self.kind == Kind.STRUCT:
                size = f" of {ctypes.sizeof(value)} bytes" if hasattr(value, "_fields_") else ""
                return (
                    f"is a {type(value).__name__}{size}; accepted: a ctypes.Structure of "
                    f"{self.element_bytes} bytes"
                )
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
                    "takes a contiguous tensor, a vortex::Dense any order of axes, and a "
                    "vortex::View any strides"
                )
            case Refusal.NOT_DENSE:
                return (
                    f"has shape {tuple(value.shape)} and strides {value.stride()}; accepted: a "
                    "tensor with no gaps or overlaps"
                )
            case Refusal.OTHER_ORDER:
                return (
                    f"has strides {value.stride()}, unlike an earlier vortex::Dense argument of "
                    "its shape; accepted: the same order in memory, as torch.empty_like gives"
                )
            case Refusal.PART_VECTOR:
                return f"has {value.numel()} elements; accepted: a multiple of {self.lanes}"
            case Refusal.MISALIGNED:
                return (
                    f"starts {value.data_ptr() % self.alignment} bytes past a multiple of "
                    f"{self.alignment}, which its vector type needs; pass a clone()"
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
    dtype: Any = getattr(torch, given.dtype.decode()) if given.dtype else None
    if not (kind := _DESCRIBED[given.kind]):
        kind = "SWITCH" if dtype == torch.bool else "REAL" if dtype.is_floating_point else "INTEGER"
    return Parameter(name, Kind[kind], dtype, *(getattr(given, fact) for fact in _FACTS))
