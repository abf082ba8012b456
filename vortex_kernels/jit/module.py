"""A loaded library, its entry points, and their launches."""

from __future__ import annotations

import ctypes
import numbers
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.parameters import Kind, Parameter
from vortex_kernels.jit.scan import EntryPoint

Dims = int | Sequence[int]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)


def raw_stream(device: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


class _Description(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("kind", ctypes.c_int),
        ("element_bytes", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("writable", ctypes.c_int),
    )


class Launch:
    """A checked call with everything fixed but the stream and the tensors' addresses.

    Call it with one `data_ptr()` for each tensor parameter, and 0 for an absent one. It checks
    nothing: the tensors must have the device, dtypes, shapes and strides that it was prepared for.
    """

    __slots__ = ("_call", "_device", "_fixed", "_function", "_pack")

    def __init__(self, function: Function, device: int, fixed: bytes) -> None:
        self._function = function
        self._call = function._call
        self._pack = function._pack_addresses
        self._device = device
        self._fixed = fixed

    def __call__(self, *addresses: int) -> None:
        stream = raw_stream(self._device) if self._device >= 0 else 0
        if status := self._call(self._fixed, self._pack(stream, *addresses)):
            raise RuntimeError(self._function._failure(status))


class Function:
    """A kernel or a host entry point of a module."""

    def __init__(self, library: ctypes.CDLL, index: int, entry: EntryPoint, arch: str) -> None:
        self.name = entry.name
        self._is_kernel = entry.is_kernel
        self._arch = arch
        self._call: Callable[[bytes, bytes], int] = library[f"vortex_call_{index}"]
        self._error_text = library["vortex_error_text"]
        self._error_text.restype = ctypes.c_char_p
        describe = library[f"vortex_describe_{index}"]
        descriptions = (_Description * describe(None))()
        describe(descriptions)
        names = entry.parameter_names
        self._parameters = [
            Parameter(
                name=names[i] if len(names) >= len(descriptions) else f"#{i + 1}",
                kind=Kind(d.kind),
                dtype=getattr(torch, d.dtype.decode()) if d.dtype else None,
                element_bytes=d.element_bytes,
                rank=d.rank,
                writable=bool(d.writable),
            )
            for i, d in enumerate(descriptions)
        ]
        tensors = sum(parameter.takes_tensor for parameter in self._parameters)
        self._pack_addresses = struct.Struct(f"{1 + tensors}Q").pack

    def __call__(
        self,
        *arguments: object,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Runs on the tensors' GPU and its current stream, without waiting for the result."""
        launch = self.prepare(*arguments, grid=grid, block=block, shared_bytes=shared_bytes)
        addresses = []
        for parameter, value in zip(self._parameters, arguments, strict=True):
            if isinstance(value, torch.Tensor):
                addresses.append(value.data_ptr())
                if parameter.writable:  # Autograd must learn that a saved tensor has changed.
                    torch.autograd.graph.increment_version(value)
            elif parameter.takes_tensor:
                addresses.append(0)
        launch(*addresses)

    def prepare(
        self,
        *arguments: object,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
    ) -> Launch:
        """Checks a call once, for code that repeats it on tensors of the same layout."""
        if len(arguments) != len(self._parameters):
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise UnsupportedInput(
                f"{self.name}({names}) takes {len(self._parameters)} arguments, "
                f"but {len(arguments)} came"
            )
        geometry = self._geometry(grid, block, shared_bytes)
        words = [p.encode(value) for p, value in zip(self._parameters, arguments, strict=True)]
        device = self._device(arguments)
        return Launch(self, device, b"".join([struct.pack("8q", device, *geometry), *words]))

    def _geometry(self, grid: Dims | None, block: Dims | None, shared_bytes: int) -> list[int]:
        if not self._is_kernel:
            if grid is not None or block is not None or shared_bytes:
                raise UnsupportedInput(
                    f"{self.name} is a host function; it takes no grid, block or shared_bytes"
                )
            return [0] * 7
        if not isinstance(shared_bytes, int) or not 0 <= shared_bytes < 2**31:
            raise UnsupportedInput(f"shared_bytes is {shared_bytes!r}; accepted: a size in bytes")
        blocks = _dims("grid", grid, 0, _MAX_GRID)
        threads = _dims("block", block, 1, _MAX_BLOCK)
        if threads[0] * threads[1] * threads[2] > 1024:
            raise UnsupportedInput(f"block is {block!r}; accepted: at most 1024 threads in all")
        return [*blocks, *threads, shared_bytes]

    def _device(self, arguments: Sequence[object]) -> int:
        """The one GPU that the tensors are on, or -1 for a host function with no GPU to use."""
        first, device = "", -1
        for parameter, value in zip(self._parameters, arguments, strict=True):
            if not isinstance(value, torch.Tensor):
                continue
            if not value.is_cuda:
                raise UnsupportedInput(f"{parameter.name} is on {value.device}; accepted: CUDA")
            if not first:
                first, device = parameter.name, value.get_device()
            elif value.get_device() != device:
                raise UnsupportedInput(
                    f"{parameter.name} is on {value.device}, but {first} is on cuda:{device}"
                )
        if not first and target.has_gpu():
            device = torch.cuda.current_device()
        if device >= 0 and target.device_arch(device) != self._arch:
            raise UnsupportedInput(
                f"{self.name} was compiled for {self._arch}, but cuda:{device} is "
                f"{target.device_arch(device)}; pass device= to specialize()"
            )
        return device

    def _failure(self, status: int) -> str:
        return f"{self.name} failed with CUDA error {status}: {self._error_text(status).decode()}"


class Module:
    """One specialisation of a template. Its entry points are its attributes."""

    def __init__(self, path: Path, entry_points: Sequence[EntryPoint], arch: str) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise CompileError(
                f"could not load {error}. If the cache is on a noexec file system, "
                "set VORTEX_CACHE_DIR to another folder."
            ) from error
        self._path = path
        self._functions = {
            entry.name: Function(library, index, entry, arch)
            for index, entry in enumerate(entry_points)
            if hasattr(library, f"vortex_call_{index}")  # Absent where an #if left it out.
        }

    def __getattr__(self, name: str) -> Function:
        functions: dict[str, Function] = vars(self).get("_functions", {})
        if name not in functions:
            raise AttributeError(
                f"no entry point is named {name}; this module has: {', '.join(functions) or 'none'}"
                " (C++ templates, overloads and functions in headers are not entry points)"
            )
        return functions[name]

    def __dir__(self) -> list[str]:
        return list(self._functions)

    def __repr__(self) -> str:
        return f"<vortex_kernels module {self._path}: {', '.join(self._functions)}>"


def _dims(name: str, value: object, lowest: int, limits: tuple[int, int, int]) -> list[int]:
    given: list[Any] = list(value) if isinstance(value, Sequence) else [value]
    if not 1 <= len(given) <= 3 or not all(
        isinstance(size, numbers.Integral) and lowest <= int(size) <= limit
        for size, limit in zip(given, limits, strict=False)
    ):
        raise UnsupportedInput(
            f"{name} is {value!r}; accepted: one to three integers from {lowest} to {limits}"
        )
    return [*map(int, given), 1, 1][:3]
