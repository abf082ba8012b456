"""Checks Python arguments against a C++ signature, and encodes them as 64-bit words.

The description and the encoding are the Python half of vortex/bind.cuh.
"""

from __future__ import annotations

import enum
import math
import numbers
import struct
from dataclasses import dataclass

import torch

from vortex_kernels.errors import UnsupportedInput


class Kind(enum.IntEnum):
    UNSUPPORTED = 0
    SCALAR = 1
    POINTER = 2
    VIEW = 3
    OPTIONAL_VIEW = 4


@dataclass(frozen=True)
class Parameter:
    """One parameter, as the compiler described it.

    `dtype` is None for `void` and `vortex::Bytes<N>`, which take any dtype (of N bytes).
    """

    name: str
    kind: Kind
    dtype: torch.dtype | None
    element_bytes: int
    rank: int
    writable: bool

    @property
    def takes_tensor(self) -> bool:
        return self.kind >= Kind.POINTER

    def encode(self, value: object) -> bytes:
        """Checks `value`, and returns all of it except a tensor's address."""
        if self.kind == Kind.UNSUPPORTED:
            raise UnsupportedInput(
                f"parameter {self.name} has a C++ type that Python cannot pass; accepted: numbers, "
                "bool, and pointers to or vortex::View of a type that torch has"
            )
        if self.kind == Kind.SCALAR:
            return self._encode_scalar(value)
        if value is None and self.kind == Kind.OPTIONAL_VIEW:
            return bytes(16 * self.rank)
        tensor = self._checked_tensor(value)
        if self.kind == Kind.POINTER:
            if not tensor.is_contiguous():
                raise UnsupportedInput(
                    f"{self.name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}; a "
                    "pointer takes a contiguous tensor, and a vortex::View takes any strides"
                )
            return b""
        if tensor.dim() != self.rank:
            raise UnsupportedInput(f"{self.name} has {tensor.dim()} axes; accepted: {self.rank}")
        return struct.pack(f"{2 * self.rank}q", *tensor.shape, *tensor.stride())

    def _checked_tensor(self, value: object) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise UnsupportedInput(f"{self.name} is a {type(value).__name__}; accepted: a tensor")
        if self.dtype not in (None, value.dtype):
            raise UnsupportedInput(f"{self.name} is {value.dtype}; accepted: {self.dtype}")
        if self.element_bytes not in (0, value.element_size()):
            raise UnsupportedInput(
                f"{self.name} is {value.dtype}; accepted: a dtype of {self.element_bytes} bytes"
            )
        if value.layout != torch.strided or value.is_nested or value.is_neg() or value.is_conj():
            raise UnsupportedInput(
                f"{self.name} is sparse, nested, or a lazily negated or conjugated view; "
                "accepted: a plain strided tensor"
            )
        return value

    def _encode_scalar(self, value: object) -> bytes:
        assert self.dtype is not None
        if self.dtype == torch.bool:
            if not isinstance(value, bool):
                raise UnsupportedInput(f"{self.name} is {value!r}; accepted: True or False")
            return struct.pack("q", value)
        if self.dtype.is_floating_point:
            if not isinstance(value, numbers.Real):
                raise UnsupportedInput(f"{self.name} is {value!r}; accepted: a number")
            size = abs(value)
            if size != math.inf and torch.finfo(self.dtype).max < size:  # type: ignore[operator]
                raise UnsupportedInput(f"{self.name} is {value}, which overflows {self.dtype}")
            return struct.pack("d", value)
        limits = torch.iinfo(self.dtype)
        if not isinstance(value, numbers.Integral) or not limits.min <= int(value) <= limits.max:
            raise UnsupportedInput(
                f"{self.name} is {value!r}; accepted: an integer from {limits.min} to {limits.max}"
            )
        return struct.pack("Q", int(value) % 2**64)
