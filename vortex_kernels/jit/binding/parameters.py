"""Checks Python arguments against a C++ signature, and encodes them as 64-bit words.

The description and the encoding are the Python half of vortex/bind.cuh. `encode` runs at every
call, so what can be worked out beforehand is.
"""

from __future__ import annotations

import ctypes
import enum
import math
import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput


class _Kind(enum.IntEnum):
    UNSUPPORTED = 0
    SCALAR = 1
    POINTER = 2
    VIEW = 3
    OPTIONAL_VIEW = 4


class _Description(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("kind", ctypes.c_int),
        ("element_bytes", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("writable", ctypes.c_int),
    )


class Parameter:
    """One parameter. This class itself stands for a type that Python cannot pass."""

    takes_tensor = False
    writable = False

    size = 8  # of what `encode` returns

    def __init__(self, name: str) -> None:
        self.name = name

    def encode(self, value: Any) -> bytes:
        """Checks `value`, and returns all of it except a tensor's address."""
        raise self._unsupported()

    def schema_type(self, alias: str) -> str:
        """Its type in a torch operator's schema. `alias` marks a tensor that is written."""
        raise self._unsupported()

    def _unsupported(self) -> UnsupportedInput:
        return UnsupportedInput(
            f"parameter {self.name} has a C++ type that Python cannot pass; accepted: numbers, "
            "bool, and pointers to or vortex::View of a type that torch has"
        )


class _Switch(Parameter):
    def encode(self, value: Any) -> bytes:
        if not isinstance(value, bool):
            raise UnsupportedInput(f"{self.name} is {value!r}; accepted: True or False")
        return struct.pack("q", value)

    def schema_type(self, alias: str) -> str:
        return "bool"


class _Integer(Parameter):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__(name)
        self._lowest, self._highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        self._pack = struct.Struct("q" if self._lowest else "Q").pack

    def encode(self, value: Any) -> bytes:
        is_integer = type(value) is int or isinstance(value, numbers.Integral)
        if is_integer and self._lowest <= int(value) <= self._highest:
            return self._pack(value)
        raise UnsupportedInput(
            f"{self.name} is {value!r}; accepted: an integer from {self._lowest} to {self._highest}"
        )

    def schema_type(self, alias: str) -> str:
        return "SymInt"


class _Real(Parameter):
    _pack = struct.Struct("d").pack

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__(name)
        self._dtype, self._largest = dtype, torch.finfo(dtype).max

    def encode(self, value: Any) -> bytes:
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise UnsupportedInput(f"{self.name} is {value!r}; accepted: a number")
        size: Any = abs(value)
        if self._largest < size < math.inf:
            raise UnsupportedInput(f"{self.name} is {value}, which overflows {self._dtype}")
        return self._pack(value)

    def schema_type(self, alias: str) -> str:
        return "float"


class _Tensor(Parameter):
    """`dtype` is None for `void` and `vortex::Bytes<N>`, which take any dtype (of N bytes)."""

    takes_tensor = True

    def __init__(self, name: str, dtype: torch.dtype | None, description: _Description) -> None:
        super().__init__(name)
        self.writable = bool(description.writable)
        self._dtype = dtype
        self._element_bytes = description.element_bytes
        self._is_pointer = description.kind == _Kind.POINTER
        self._is_optional = description.kind == _Kind.OPTIONAL_VIEW
        self._rank = description.rank
        self._pack = struct.Struct(f"{2 * self._rank}q").pack
        self.size = 0 if self._is_pointer else 16 * self._rank

    def encode(self, value: Any) -> bytes:
        if type(value) is not torch.Tensor:
            if value is None and self._is_optional:
                return bytes(16 * self._rank)
            self._check_class(value)
        if value.dtype is not self._dtype:
            self._check_other_dtype(value)
        if value.layout is not torch.strided or value.is_nested or value.is_neg():
            raise self._not_plain()
        if not self._is_pointer:
            if value.dim() != self._rank:
                raise UnsupportedInput(
                    f"{self.name} has {value.dim()} axes; accepted: {self._rank}"
                )
            return self._pack(*value.shape, *value.stride())
        if not value.is_contiguous():
            raise UnsupportedInput(
                f"{self.name} has shape {tuple(value.shape)} and strides {value.stride()}; a "
                "pointer takes a contiguous tensor, and a vortex::View takes any strides"
            )
        return b""

    def schema_type(self, alias: str) -> str:
        return "Tensor" + f"({alias}!)" * self.writable + "?" * self._is_optional

    def _check_class(self, value: object) -> None:
        kind = type(value)
        if not issubclass(kind, torch.Tensor):
            raise UnsupportedInput(f"{self.name} is a {kind.__name__}; accepted: a tensor")
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedInput(
                f"{self.name} is a {kind.__name__}, whose memory only torch can read; "
                "accepted: a plain tensor. To trace a kernel, call its custom_op()."
            )

    def _check_other_dtype(self, value: torch.Tensor) -> None:
        if self._dtype is not None:
            raise UnsupportedInput(f"{self.name} is {value.dtype}; accepted: {self._dtype}")
        if self._element_bytes not in (0, value.element_size()):
            raise UnsupportedInput(
                f"{self.name} is {value.dtype}; accepted: a dtype of {self._element_bytes} bytes"
            )
        if value.is_conj():
            raise self._not_plain()

    def _not_plain(self) -> UnsupportedInput:
        return UnsupportedInput(
            f"{self.name} is sparse, nested, or a lazily negated or conjugated view; "
            "accepted: a plain strided tensor"
        )


def describe(ask: Callable[[Any], int], names: Sequence[str]) -> list[Parameter]:
    """The parameters that a library's `vortex_describe_N` reports."""
    descriptions = (_Description * ask(None))()
    ask(descriptions)
    if len(names) < len(descriptions):  # A macro hid some of them.
        names = [f"#{i + 1}" for i in range(len(descriptions))]
    return list(map(_parameter, names, descriptions))


def _parameter(name: str, description: _Description) -> Parameter:
    dtype = getattr(torch, description.dtype.decode()) if description.dtype else None
    if description.kind >= _Kind.POINTER:
        return _Tensor(name, dtype, description)
    if dtype is None or description.kind == _Kind.UNSUPPORTED:
        return Parameter(name)
    if dtype == torch.bool:
        return _Switch(name)
    return _Real(name, dtype) if dtype.is_floating_point else _Integer(name, dtype)
