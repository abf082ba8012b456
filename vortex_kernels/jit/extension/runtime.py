"""What the lean headers call in Python. Their side is in kernels_cu/lean/runtime."""

from __future__ import annotations

import builtins
import ctypes
import functools
import operator
import os
import reprlib
import sys
import threading
import types
from collections.abc import Callable, ItemsView, KeysView, Mapping, ValuesView
from pathlib import Path
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import dlpack

_ROOTS = torch_private.NATIVE | {"torch_ops": torch.ops.aten, "runtime": sys.modules[__name__]}
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)
_READ_ONCE = (types.GeneratorType, set, frozenset, KeysView, ValuesView, ItemsView, map, zip)

_turn = threading.RLock()  # See `Turn` in module.cuh.
os.register_at_fork(
    before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release
)


def for_native_code() -> tuple[object, ...]:
    """The members of `Given`, in python.cuh."""
    # Inside torch.compile, these would be traced as if the model had called them.
    for function in globals().values():
        if isinstance(function, types.FunctionType):
            torch_private.never_compile(function)
    return (
        *(dlpack.exchange_table(), resolve, None, True, False),
        *(torch.Tensor, torch.nn.Parameter, int, float),
        *(torch_private.are_function_modes_on, without_overrides),
        *(_turn.acquire, _turn.release),
    )


def resolve(what: str) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """A function and keywords, from text such as "torch.ones dtype device"."""
    path, *keywords = what.split()
    root, _, rest = path.partition(".")
    return operator.attrgetter(rest)(_ROOTS[root]), tuple(map(sys.intern, keywords))


def without_overrides(
    function: Callable[..., Any], positional: tuple[Any, ...], named: Mapping[str, Any] = {}
) -> Any:
    with torch_private.without_overrides():
        return function(*positional, **named)


def dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def device(is_cuda: bool, index: int) -> torch.device:
    kind = "cuda" if is_cuda else "cpu"
    return torch.device(kind) if index == -1 else torch.device(kind, index)


def memory_format(number: int) -> torch.memory_format:
    return _FORMATS[number]


def converted(number: Any, kind: torch.dtype) -> Any:
    """As `Scalar::to` converts it, which is how `fill_` does too."""
    with torch_private.without_overrides():
        return torch.empty((), dtype=kind, device="cpu").fill_(number).item()


def address_of_empty(tensor: torch.Tensor) -> int:
    """Unlike the untyped one, `data_ptr<T>()` of an empty slice points into its storage."""
    if tensor.numel():
        raise RuntimeError(f"this {type(tensor).__name__} has elements, but no memory of its own")
    return tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize


def exception(kind: str, message: bytes) -> Exception:
    if kind == "out_of_range":
        kind = "IndexError" if _torch_translates_out_of_range() else "RuntimeError"
    home = torch if kind == "AcceleratorError" else builtins
    return getattr(home, kind)(message.decode(errors="replace"))


@functools.cache
def _torch_translates_out_of_range() -> bool:
    """Returns whether this torch's own headers turn `std::out_of_range` into an `IndexError`."""
    header = Path(torch.__file__).with_name("include") / "torch/csrc/Exceptions.h"
    return header.is_file() and b"catch (const std::out_of_range" in header.read_bytes()


def message(error: BaseException) -> bytes:
    return str(error).encode(errors="replace")


def refusal(tensor: torch.Tensor) -> Exception:
    layout = "nested" if tensor.is_nested else tensor.layout
    return UnsupportedInput(
        f"the lean headers cannot read a {layout} tensor of {tensor.dtype} on {tensor.device}; "
        "pass lean=False to load_inline"
    )


def wrong_argument(function: str, at: int, value: object) -> Exception:
    shown = "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)
    return incompatible(function, f"Argument {at + 1} is {shown}, which its type cannot hold.")


def incompatible(function: str, why: str) -> Exception:
    return TypeError(f"{function}(): incompatible function arguments. {why}")


# Each function below converts an argument as pybind11 does, or returns None.


def _or_none(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(convert)
    def attempt(value: Any) -> Any:
        try:
            return convert(value)
        except Exception:
            return None

    return attempt


def _has(value: object, *methods: str) -> bool:
    return any(hasattr(type(value), name) for name in methods)


@_or_none
def as_int(value: Any) -> int | None:
    is_number = _has(value, "__index__", "__int__") and not isinstance(value, float)
    return int(value) if is_number else None


@_or_none
def as_float(value: Any) -> float | None:
    return float(value) if _has(value, "__index__", "__float__") else None


@_or_none
def as_bool(value: Any) -> bool | None:
    return bool(value) if _has(value, "__bool__") else None


@_or_none
def as_bytes(value: Any) -> bytes | None:
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | bytearray) else None


@_or_none
def as_sequence(value: Any) -> tuple[Any, ...] | None:
    return tuple(value) if ctypes.pythonapi.PySequence_Check(ctypes.py_object(value)) else None


def as_items(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, (list, tuple, *_READ_ONCE)):
        return tuple(value)
    return None if isinstance(value, str | bytes) else as_sequence(value)


def as_sizes(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, tuple | list) and all(isinstance(x, int | torch.Tensor) for x in value):
        return tuple([x if isinstance(x, int) else int(x.item()) for x in value])
    return None
