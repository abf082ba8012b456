"""One entry point of a loaded library, and its launches."""

from __future__ import annotations

import ctypes
import itertools
import numbers
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import parameters
from vortex_kernels.jit.build.bindings import EntryPoint
from vortex_kernels.jit.build.job import Job

if TYPE_CHECKING:
    from vortex_kernels.jit.binding.custom_op import CustomOp

Dims = int | Sequence[int]

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_WARP = 32
_THREW = -(2**31)  # As in vortex/bind.cuh.
# The device, the grid, the block and the shared bytes.
_HEAD = struct.Struct("8q")


def raw_stream(device: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


class _Fit(ctypes.Structure):
    """As in vortex/bind.cuh."""

    _fields_ = [(n, ctypes.c_int) for n in ("max_threads", "max_shared_bytes", "resident_blocks")]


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
            raise self._function._failure(status, self._fixed)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function._unpickle_launch, (self._device, self._fixed)

    def _with_views(self, views: Mapping[int, torch.Tensor]) -> Launch:
        """For other shapes and strides of the tensors at these positions, on the same device."""
        fixed = bytearray(self._fixed)
        for index, tensor in views.items():
            start, end = self._function._offsets[index : index + 2]
            fixed[start:end] = self._function._encoders[index](tensor)
        return Launch(self._function, self._device, bytes(fixed))


class Function:
    """A kernel or a host entry point of a module."""

    def __init__(
        self, module: object, library: ctypes.CDLL, name: str, entry: EntryPoint, job: Job
    ) -> None:
        self.name = name
        self._module = module
        self._library = library
        self._index = index = entry["index"]
        self._is_kernel = entry["is_kernel"]
        self._job = job
        self._arch = job.arch
        self._call: Callable[[bytes, bytes], int] = library[f"vortex_call_{index}"]
        self._parameters = parameters.describe(
            library[f"vortex_describe_{index}"], entry["parameter_names"]
        )
        self._encoders = [parameter.encode for parameter in self._parameters]
        self._tensors = [i for i, p in enumerate(self._parameters) if p.takes_tensor]
        self._written = [i for i in self._tensors if self._parameters[i].writable]
        self._pack_addresses = struct.Struct(f"{1 + len(self._tensors)}Q").pack
        self._latest_call: bytes | None = None
        sizes = (parameter.size for parameter in self._parameters)
        self._offsets = list(itertools.accumulate(sizes, initial=_HEAD.size))

    def __call__(
        self,
        *arguments: Any,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
    ) -> None:
        """Runs on the tensors' GPU and its current stream, without waiting for the result."""
        if torch.compiler.is_compiling():  # It cannot trace ctypes.
            return torch.compiler.disable(self._run)(arguments, grid, block, shared_bytes)
        return self._run(arguments, grid, block, shared_bytes)

    def prepare(
        self,
        *arguments: Any,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
    ) -> Launch:
        """Checks a call once, for code that repeats it on tensors of the same layout."""
        device, fixed, _ = self._encode(arguments, grid, block, shared_bytes)
        return Launch(self, device, fixed)

    def occupancy(
        self, block: Dims, shared_bytes: int = 0, device: torch.device | str | int | None = None
    ) -> float:
        """The share of an SM's warps that this launch can keep resident, from 0 to 1."""
        if not self._is_kernel:
            raise UnsupportedInput(f"{self.name} is a host function; only a kernel has occupancy")
        *_, x, y, z, _ = self._geometry(1, block, shared_bytes)
        if not target.has_gpu():
            raise UnsupportedInput("occupancy needs a CUDA GPU, and there is none")
        index = target.device_index(device)
        self._check_arch(index)
        blocks = self._checked_fit(index, x * y * z, shared_bytes).resident_blocks
        threads = torch.cuda.get_device_properties(index).max_threads_per_multi_processor
        return blocks * -(-x * y * z // _WARP) * _WARP / threads

    def custom_op(self) -> CustomOp:
        """The same call as a torch operator, which `torch.compile` keeps in its graph."""
        from vortex_kernels.jit.binding.custom_op import register  # It imports this file.

        return register(self)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self._parameters)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self.name)

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def _unpickle_launch(self, device: int, fixed: bytes) -> Launch:
        """Saved launches name this method."""
        if device >= 0:
            self._check_arch(target.device_index(device))
        return Launch(self, device, fixed)

    def _run(
        self, arguments: Sequence[Any], grid: Dims | None, block: Dims | None, shared_bytes: int
    ) -> None:
        device, fixed, addresses = self._encode(arguments, grid, block, shared_bytes)
        stream = raw_stream(device) if device >= 0 else 0
        if status := self._call(fixed, self._pack_addresses(stream, *addresses)):
            raise self._failure(status, fixed)
        self._latest_call = fixed
        for index in self._written:  # Autograd must learn that a saved tensor has changed.
            if arguments[index] is not None:
                torch._C._increment_version((arguments[index],))

    def _encode(
        self, arguments: Sequence[Any], grid: Dims | None, block: Dims | None, shared_bytes: int
    ) -> tuple[int, bytes, list[int]]:
        """The device (-1 where there is no GPU), the fixed words, and the tensors' addresses."""
        if len(arguments) != len(self._encoders):
            raise UnsupportedInput(
                f"{self!r} takes {len(self._encoders)} arguments, but {len(arguments)} came"
            )
        geometry = self._geometry(grid, block, shared_bytes)
        words = b""
        for encode, value in zip(self._encoders, arguments):  # noqa: B905 (a keyword is slow)
            words += encode(value)
        device, addresses = -1, []
        for index in self._tensors:
            if (tensor := arguments[index]) is None:
                addresses.append(0)
                continue
            if device < 0:
                device = tensor.get_device()
            if not tensor.is_cuda or tensor.get_device() != device:
                raise self._wrong_device(index, arguments)
            addresses.append(tensor.data_ptr())
        if device < 0 and target.has_gpu():
            device = torch.cuda.current_device()
        if device >= 0:
            self._check_arch(device)
        return device, _HEAD.pack(device, *geometry) + words, addresses

    def _geometry(self, grid: Dims | None, block: Dims | None, shared_bytes: int) -> Sequence[int]:
        if not self._is_kernel:
            if grid is not None or block is not None or shared_bytes:
                raise UnsupportedInput(
                    f"{self.name} is a host function; it takes no grid, block or shared_bytes"
                )
            return [0] * 7
        if not _is_between(shared_bytes, 0, 2**31 - 1):
            raise UnsupportedInput(f"shared_bytes is {shared_bytes!r}; accepted: a size in bytes")
        blocks = _dims("grid", grid, 0, _MAX_GRID)
        x, y, z = _dims("block", block, 1, _MAX_BLOCK)
        if x * y * z > _MAX_THREADS:
            raise UnsupportedInput(f"block is {block!r}; accepted: at most 1024 threads in all")
        return (*blocks, x, y, z, shared_bytes)

    def _wrong_device(self, index: int, arguments: Sequence[Any]) -> UnsupportedInput:
        said = f"{self._parameters[index].name} is on {arguments[index].device}"
        if not arguments[index].is_cuda:
            return UnsupportedInput(f"{said}; accepted: CUDA")
        first = next(i for i in self._tensors if arguments[i] is not None)
        return UnsupportedInput(
            f"{said}, but {self._parameters[first].name} is on {arguments[first].device}"
        )

    def _check_arch(self, device: int) -> None:
        if target.device_arch(device) != self._arch:
            raise UnsupportedInput(
                f"{self.name} was compiled for {self._arch}, but cuda:{device} is "
                f"{target.device_arch(device)}; pass device= to specialize()"
            )

    def _failure(self, status: int, fixed: bytes) -> Exception:
        """CUDA refuses a launch that is past a limit, but does not say which."""
        if status == _THREW:
            return RuntimeError(f"{self.name} threw {self._error_text(status)}")
        device, *_, x, y, z, shared_bytes = _HEAD.unpack_from(fixed)
        if self._is_kernel and device >= 0:
            try:
                self._checked_fit(device, x * y * z, shared_bytes)
            except UnsupportedInput as error:
                return error
            except RuntimeError:
                pass
        return self._cuda_error(status)

    def _cuda_error(self, status: int) -> RuntimeError:
        text = self._error_text(status)
        return RuntimeError(f"{self.name} failed with CUDA error {status}: {text}")

    def _error_text(self, status: int) -> str:
        ask = self._library["vortex_error_text"]
        ask.restype = ctypes.c_char_p
        return ask(status).decode(errors="replace")

    def _fit(self, device: int, threads: int, shared_bytes: int) -> _Fit:
        fit, ask = _Fit(), self._library[f"vortex_fit_{self._index}"]
        if status := ask(device, int(threads), int(shared_bytes), ctypes.byref(fit)):
            raise self._cuda_error(status)
        return fit

    def _checked_fit(self, device: int, threads: int, shared_bytes: int) -> _Fit:
        fit = self._fit(device, threads, shared_bytes)
        if threads > fit.max_threads:
            raise UnsupportedInput(
                f"block has {threads} threads; accepted for {self.name}: up to {fit.max_threads}, "
                "by its registers or its __launch_bounds__"
            )
        if shared_bytes > fit.max_shared_bytes:
            raise UnsupportedInput(
                f"shared_bytes is {shared_bytes:,}; accepted for {self.name} on cuda:{device}: "
                f"up to {fit.max_shared_bytes:,}"
            )
        return fit

    def _describe_occupancy(self, device: int) -> str:
        """At the latest call's block and shared memory, or else at a typical block."""
        if self._latest_call:
            device, *_, x, y, z, shared_bytes = _HEAD.unpack_from(self._latest_call)
            threads = x * y * z
        else:
            threads, shared_bytes = min(256, self._fit(device, 1, 0).max_threads), 0
        shared = f" and {shared_bytes:,} shared bytes" if shared_bytes else ""
        return f"{self.occupancy(threads, shared_bytes, device):.0%} at {threads} threads{shared}"


def _is_between(value: Any, lowest: int, highest: int) -> bool:
    is_integer = type(value) is int or isinstance(value, numbers.Integral)  # The second is slow.
    return is_integer and lowest <= value <= highest


def _dims(name: str, value: Any, lowest: int, limits: tuple[int, int, int]) -> Sequence[int]:
    if type(value) is int and lowest <= value <= limits[0]:
        return value, 1, 1
    given = value if isinstance(value, (tuple, list)) else [value]
    if not 1 <= len(given) <= 3 or not all(map(_is_between, given, [lowest] * 3, limits)):
        raise UnsupportedInput(
            f"{name} is {value!r}; accepted: one to three integers from {lowest} to {limits}"
        )
    return (*given, 1, 1)[:3]
