"""One entry point of a loaded library, and its launches."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import custom_op, keywords, launcher, parameters
from vortex_kernels.jit.binding.parameters import NativeParameter, Refusal
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.build.text.bindings import EntryPoint

Dims = int | Sequence[int]

HEAD_WORDS = 8  # the device, the grid, the block, and the shared bytes with the extras
_WARP = 32
_THREW = -(2**31)  # As in vortex/bind.cuh.


class _Fit(ctypes.Structure):
    """As in vortex/bind.cuh."""

    _fields_ = [(n, ctypes.c_int) for n in ("max_threads", "max_shared_bytes", "resident_blocks")]


class _NativeFunction(ctypes.Structure):
    """As in kernels_cu/launcher/checked_call.cuh."""

    _fields_ = (
        ("call", ctypes.c_void_p),
        ("is_kernel", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("parameters", ctypes.POINTER(NativeParameter)),
        ("fixed_words", ctypes.c_int64),
        ("devices", ctypes.c_uint64),
        ("latest", ctypes.c_int64 * HEAD_WORDS),
    )


class Launch:
    """A checked call with everything fixed but the stream and the tensors' addresses.

    Call it with one `data_ptr()` for each tensor parameter, and 0 for an absent one. It checks
    nothing: the tensors must have the device, dtypes, shapes and strides that it was prepared for.
    """

    def __init__(self, function: Function, fixed: bytes) -> None:
        self._function, self._fixed = function, fixed
        self._head = struct.unpack_from(f"{HEAD_WORDS}q", fixed)
        tensors = sum(parameter.takes_tensor for parameter in function._parameters)
        self._pack = struct.Struct(f"{1 + tensors}Q").pack

    def __call__(self, *addresses: int) -> None:
        stream = torch_private.raw_stream(self._head[0]) if self._head[0] >= 0 else 0
        if status := self._function._call(self._fixed, self._pack(stream, *addresses)):
            raise self._function._failure(status, self._head)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function._unpickle_launch, (self._fixed,)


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
        self._call = library[f"vortex_call_{index}"]
        self._parameters = found = parameters.describe(
            library[f"vortex_describe_{index}"], entry["parameter_names"]
        )
        gpus = range(torch.cuda.device_count() if target.has_gpu() else 0)
        self._native = _NativeFunction(
            call=ctypes.cast(self._call, ctypes.c_void_p),
            is_kernel=self._is_kernel,
            count=len(found),
            parameters=(NativeParameter * len(found))(*(each.native() for each in found)),
            fixed_words=HEAD_WORDS + sum(each.fixed_words for each in found),
            devices=sum(1 << gpu for gpu in gpus if target.device_arch(gpu) == job.arch),
        )
        self._address = ctypes.addressof(self._native)
        self._packs = any(each.needs_packing for each in found)
        self._operator: custom_op.CustomOp | None = None

    def __call__(
        self,
        /,
        *arguments: Any,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
        **named: Any,
    ) -> None:
        """Runs on the tensors' GPU and its current stream, without waiting for the result.

        Arguments may be given by their names. A kernel also takes `cluster`, the blocks in each
        cluster, and `cooperative=True`, which lets its whole grid synchronise.
        """
        if is_dynamo_compiling():  # It cannot trace the launcher.
            again = torch.compiler.disable(self.__call__)
            return again(*arguments, grid=grid, block=block, shared_bytes=shared_bytes, **named)
        extras = 0
        if named or self._packs:
            arguments, extras = self._for_the_launcher(arguments, named, grid)
        if refusal := launcher.call(
            self._address, arguments, grid, block, shared_bytes, False, extras
        ):
            raise self._error(*refusal, arguments, grid, block, shared_bytes)

    def prepare(
        self,
        /,
        *arguments: Any,
        grid: Dims | None = None,
        block: Dims | None = None,
        shared_bytes: int = 0,
        **named: Any,
    ) -> Launch:
        """Checks a call once, for code that repeats it on tensors of the same layout."""
        arguments, extras = self._for_the_launcher(arguments, named, grid)
        result = launcher.call(self._address, arguments, grid, block, shared_bytes, True, extras)
        if isinstance(result, bytes):
            return Launch(self, result)
        raise self._error(*result, arguments, grid, block, shared_bytes)

    def occupancy(
        self, block: Dims, shared_bytes: int = 0, device: torch.device | str | int | None = None
    ) -> float:
        """The share of an SM's warps that this launch can keep resident, from 0 to 1."""
        if not self._is_kernel:
            raise UnsupportedInput(f"{self.name} is a host function; only a kernel has occupancy")
        # The launcher checks the geometry first. Whatever it says of the stand-ins is ignored.
        stand_ins = (None,) * len(self._parameters)
        result = launcher.call(self._address, stand_ins, 1, block, shared_bytes, True, 0)
        if isinstance(result, tuple) and result[0] <= Refusal.THREADS:
            raise self._error(result[0], 0, stand_ins, 1, block, shared_bytes)
        if not target.has_gpu():
            raise UnsupportedInput("occupancy needs a CUDA GPU, and there is none")
        index = target.device_index(device)
        self._check_arch(index)
        threads = math.prod(block) if isinstance(block, Sequence) else block
        blocks = self._checked_fit(index, threads, shared_bytes).resident_blocks
        most = torch.cuda.get_device_properties(index).max_threads_per_multi_processor
        return blocks * -(-threads // _WARP) * _WARP / most

    def custom_op(self) -> custom_op.CustomOp:
        """The same call as a torch operator, which `torch.compile` keeps in its graph."""
        self._operator = self._operator or custom_op.CustomOp(self)
        return self._operator

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(parameter.name for parameter in self._parameters)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self.name)

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def _for_the_launcher(
        self, arguments: Sequence[Any], named: dict[str, Any], grid: Dims | None
    ) -> tuple[tuple[Any, ...], int]:
        arguments, cluster, cooperative = keywords.in_order(self, arguments, named)
        if len(arguments) == len(self._parameters):
            arguments = tuple(map(parameters.Parameter.packed, self._parameters, arguments))
        return arguments, keywords.extras(cluster, cooperative, grid, self._job.arch)

    def _unpickle_launch(self, fixed: bytes) -> Launch:
        """Saved launches name this method."""
        launch = Launch(self, fixed)
        if launch._head[0] >= 0:
            self._check_arch(target.device_index(launch._head[0]))
        return launch

    def _error(self, refusal: int, detail: int, *call: Any) -> Exception:
        """Puts into words what the launcher has returned for a call."""
        arguments, grid, block, shared_bytes = call
        dims = "accepted: one to three integers from"
        match refusal := Refusal(refusal):
            case Refusal.COUNT:
                text = (
                    f"{self!r} takes {len(self._parameters)} arguments, but {len(arguments)} came"
                )
            case Refusal.GEOMETRY:
                text = f"{self.name} is a host function; it takes no grid, block or shared_bytes"
            case Refusal.SHARED_BYTES:
                text = f"shared_bytes is {shared_bytes!r}; accepted: a size in bytes"
            case Refusal.GRID:
                text = f"grid is {grid!r}; {dims} 0 to {(2**31 - 1, 65535, 65535)}"
            case Refusal.BLOCK:
                text = f"block is {block!r}; {dims} 1 to {(1024, 1024, 64)}"
            case Refusal.THREADS:
                text = f"block is {block!r}; accepted: at most 1024 threads in all"
            case Refusal.DEVICE:
                text = self._wrong_device(detail, arguments)
            case Refusal.ARCH:
                text = self._wrong_arch(detail)
            case Refusal.FAILED:
                return self._failure(detail, self._native.latest)
            case _:
                return self._parameters[detail].error(refusal, arguments[detail])
        return UnsupportedInput(text)

    def _wrong_device(self, index: int, arguments: Sequence[Any]) -> str:
        said = f"{self._parameters[index].name} is on {arguments[index].device}"
        if not arguments[index].is_cuda:
            return f"{said}; accepted: CUDA"
        first = next(i for i, each in enumerate(arguments) if isinstance(each, torch.Tensor))
        return f"{said}, but {self._parameters[first].name} is on {arguments[first].device}"

    def _wrong_arch(self, device: int) -> str:
        return (
            f"{self.name} was compiled for {self._job.arch}, but cuda:{device} is "
            f"{target.device_arch(device)}; pass device= to specialize()"
        )

    def _check_arch(self, device: int) -> None:
        if target.device_arch(device) != self._job.arch:
            raise UnsupportedInput(self._wrong_arch(device))

    def _failure(self, status: int, head: Sequence[int] = ()) -> Exception:
        """CUDA refuses a launch that is past a limit, but does not say which."""
        if self._is_kernel and head[0] >= 0:
            try:
                self._checked_fit(*_launched(head))
            except UnsupportedInput as error:
                return error
            except RuntimeError:
                pass
        return self._status_error(status)

    def _status_error(self, status: int) -> RuntimeError:
        ask = self._library["vortex_error_text"]
        ask.restype = ctypes.c_char_p
        what = "threw" if status == _THREW else f"failed with CUDA error {status}:"
        return RuntimeError(f"{self.name} {what} {ask(status).decode(errors='replace')}")

    def _fit(self, device: int, threads: int, shared_bytes: int) -> _Fit:
        fit, ask = _Fit(), self._library[f"vortex_fit_{self._index}"]
        with torch.cuda.device(device):
            status = ask(device, int(threads), int(shared_bytes), ctypes.byref(fit))
        if status:
            raise self._status_error(status)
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
        latest_device, threads, shared_bytes = _launched(self._native.latest)
        most = self._fit(device, 1, 0)
        if 0 < threads <= most.max_threads and shared_bytes <= most.max_shared_bytes:
            device = latest_device
        else:
            threads, shared_bytes = min(256, most.max_threads), 0
        shared = f" and {shared_bytes:,} shared bytes" if shared_bytes else ""
        return f"{self.occupancy(threads, shared_bytes, device):.0%} at {threads} threads{shared}"


def _launched(head: Sequence[int]) -> tuple[int, int, int]:
    """The device, the threads in a block and the shared bytes."""
    device, *_, x, y, z, extras = head
    return device, x * y * z, extras % 2**32
