"""Renders Python values as typed C++ declarations. A value is never pasted as text."""

from __future__ import annotations

import contextlib
import ctypes
import math
import re
import struct
from collections.abc import Mapping

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.dtypes import C_TYPES

Constant = int | float | bool | ctypes.c_double | torch.dtype

_NAME = re.compile(r"[A-Z][A-Z0-9_]*")
_WORDS: dict[str, Constant] = {
    "true": True,
    "false": False,
    **{str(dtype).removeprefix("torch."): dtype for dtype in C_TYPES},
}


def label(constants: Mapping[str, Constant]) -> str:
    return ", ".join(f"{name}={value}" for name, value in constants.items())


def from_text(name: str, text: str) -> Constant:
    """Reads a value as it is typed on a command line, or as `str` writes it."""
    if (word := _WORDS.get(text.lower().removeprefix("torch."))) is not None:
        return word
    if double := re.fullmatch(r"c_double\((.*)\)", text):
        with contextlib.suppress(ValueError):
            return ctypes.c_double(float(double[1]))
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    raise UnsupportedInput(
        f"cannot give {name} the value {text!r}; accepted: a number, true, false, or a dtype such "
        "as bfloat16"
    )


def prelude(constants: Mapping[str, Constant]) -> str:
    """The declarations that stand before a template's first line."""
    declarations = [_declare(name, constants[name]) for name in sorted(constants)]
    headers = {C_TYPES[v].header for v in constants.values() if isinstance(v, torch.dtype)}
    includes = [f"#include <{header}>" for header in sorted(filter(None, headers))]
    lines = ["#define VORTEX_JIT 1", "#include <vortex/bind.cuh>", *includes, *declarations]
    return "\n".join(lines) + "\n"


def spelling(value: Constant) -> str:
    """A checked value, as a C++ programmer would write it."""
    if isinstance(value, torch.dtype):
        return C_TYPES[value].name
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, ctypes.c_double):
        return str(value.value)
    return _integer("", int.__index__(value))[1] if isinstance(value, int) else f"{value}f"


def _declare(name: str, value: object) -> str:
    if not _NAME.fullmatch(name):
        raise UnsupportedInput(
            f"{name!r} is neither a known option nor a constant; constants are named in UPPER_CASE"
        )
    if isinstance(value, torch.dtype):
        if value not in C_TYPES:
            accepted = ", ".join(map(str, C_TYPES))
            raise UnsupportedInput(f"constant {name} is {value}; accepted dtypes: {accepted}")
        return f"using {name} = {spelling(value)};"
    if isinstance(value, bool):
        kind, literal = "bool", spelling(value)
    elif isinstance(value, int):
        kind, literal = _integer(name, int.__index__(value))
    elif isinstance(value, float):
        kind, literal = "float", _float(name, value)
    elif isinstance(value, ctypes.c_double):
        kind = "double"
        literal = value.value.hex() if math.isfinite(value.value) else _float(name, value.value)
    else:
        raise UnsupportedInput(
            f"constant {name} is a {type(value).__name__}; accepted: int, float, bool, "
            "torch.dtype, ctypes.c_double"
        )
    return f"[[maybe_unused]] constexpr {kind} {name} = {literal};"


def _integer(name: str, value: int) -> tuple[str, str]:
    if not -(2**63) <= value < 2**63:
        raise UnsupportedInput(
            f"constant {name} has {value.bit_length()} bits; it must fit a signed 64-bit integer"
        )
    if -(2**31) <= value < 2**31:
        return "int", f"{value:d}"
    # C++ reads the lowest value as minus a literal that is itself out of range.
    return "int64_t", "INT64_MIN" if value == -(2**63) else f"{value:d}LL"


def _float(name: str, value: float) -> str:
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "__builtin_huge_valf()" if value > 0 else "-__builtin_huge_valf()"
    try:
        (rounded,) = struct.unpack("<f", struct.pack("<f", value))
    except OverflowError:
        raise UnsupportedInput(f"constant {name} is {value}; it must fit a 32-bit float") from None
    return f"{rounded.hex()}f"
