"""Guarded copies of a call's inputs, which the call may write and which can be put back."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.checking.memory import Guarded
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.torch_private import pytree

Inputs = Sequence[Any] | torch.Tensor

_GUARD_BYTE = 0x7B  # It makes a huge finite number in every float type, and is neither poison.
_THREAD_SECONDS = 1.0  # A thread that lives longer than this is taken to be an idle worker.


@dataclass(eq=False)
class Copy:
    """One input tensor. With `spoiled`, it is restored to garbage and not to the original."""

    name: str
    tensor: torch.Tensor
    original: torch.Tensor
    needs_gradient: bool
    spoiled: bool = False


# For some copies, what makes other values of the original's.
Change = Mapping[Copy, Callable[[torch.Tensor], torch.Tensor]]
UNCHANGED: Change = {}


class Workspace:
    """Copies of inputs that keep their strides and alignment. Those that shared memory still do."""

    def __init__(self, inputs: Inputs) -> None:
        if not isinstance(inputs, torch.Tensor | tuple | list):
            raise UnsupportedInput(
                f"inputs is a {type(inputs).__name__}; accepted: a tuple or a list of arguments"
            )
        self.copies: list[Copy] = []
        self._storages: dict[object, tuple[torch.UntypedStorage, Guarded, str]] = {}
        self._given = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        self.arguments = pytree.tree_map_with_path(
            lambda path, value: self.add(f"inputs{pytree.keystr(path)}", value), self._given
        )
        gpus = {copy.tensor.device for copy in self.copies if copy.tensor.is_cuda}
        if len(gpus) > 1:
            raise UnsupportedInput(f"inputs are on {len(gpus)} GPUs; accepted: one")
        if not self.copies and torch.cuda.is_available():
            gpus.add(torch.device("cuda", torch.cuda.current_device()))
        self.gpu = gpus.pop() if gpus else None

    def add(self, name: str, value: Any) -> Any:
        """Returns a copy of a tensor, which is then kept as the others are. Other values pass."""
        if not isinstance(value, torch.Tensor):
            return value
        if (
            value.layout != torch.strided
            or value.is_nested
            or value.is_quantized
            or value.device.type not in ("cpu", "cuda")
            or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            raise UnsupportedInput(f"{name} is not a plain strided tensor on the CPU or a GPU")
        original = value.detach().resolve_conj().resolve_neg()
        storage = original.untyped_storage()
        if (key := (value.device, storage.data_ptr())) not in self._storages:
            guard = Guarded(storage.nbytes(), original, _GUARD_BYTE)
            # An empty tensor may be an `out`, which torch resizes.
            own = guard.storage().copy_(storage) if guard.size else storage.clone()
            self._storages[key] = own, guard, name
        with torch.inference_mode(False):  # An inference tensor has no version.
            tensor = torch.empty(0, dtype=value.dtype, device=value.device)
            tensor.set_(self._storages[key][0], value.storage_offset(), value.shape, value.stride())
        self.copies.append(Copy(name, tensor, original, value.requires_grad))
        return tensor

    def restore(self, copies: Iterable[Copy] | None = None, change: Change = UNCHANGED) -> None:
        """Puts back those copies, or all of them, and then makes the change."""
        copies = self.copies if copies is None else list(copies)
        for copy in copies:
            if copy not in change:
                _bytes(copy.tensor).copy_(_bytes(copy.original))
        for copy, values_of in change.items():
            own = tuple(slice(None) if step else slice(1) for step in copy.tensor.stride())
            copy.tensor[own].copy_(values_of(copy.original[own]))
        for copy in copies:  # These go last, because they may share their memory with another.
            if copy.spoiled:
                copy.tensor.fill_(math.nan if copy.tensor.is_floating_point() else 85)

    def run(self, function: Callable[..., Any], change: Change = UNCHANGED) -> Any:
        """Returns the result of a call on restored inputs and a fixed seed, once it is complete."""
        self.restore(change=change)
        self.seed()
        self.synchronize()
        result = function(*self.arguments)
        self.synchronize()
        return result

    def run_watched(self, function: Callable[..., Any]) -> tuple[Any, list[Copy]]:
        """Does what `run` does, and also returns the inputs that the function wrote."""
        # A raw pointer leaves no trace in a tensor's version, nor does a write of the same values
        # in its bytes.
        spoiled, before = any(copy.spoiled for copy in self.copies), {}

        def noted(*arguments: Any) -> Any:
            for copy in self.copies:
                held = _bytes(copy.tensor).clone() if spoiled else _bytes(copy.original)
                before[copy] = torch_private.version_of(copy.tensor), held
            self.synchronize()
            return function(*arguments)

        return self.run(noted), [
            copy
            for copy, (version, held) in before.items()
            if torch_private.version_of(copy.tensor) != version
            or not torch.equal(_bytes(copy.tensor), held)
        ]

    def damage(self) -> list[str]:
        """Returns a sentence for each write outside an input since the last time."""
        return [x for _, guard, name in self._storages.values() for x in guard.damage(name)]

    def seed(self) -> None:
        torch.default_generator.manual_seed(0)
        if self.gpu is not None:
            torch.cuda.manual_seed(0)

    def synchronize(self) -> None:
        if torch.cuda.is_initialized():  # Work on CPU inputs may still use a GPU.
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Waits at its end for the threads that the block has started, and for every stream."""
        before = set(threading.enumerate())
        yield
        deadline = time.monotonic() + _THREAD_SECONDS
        for thread in set(threading.enumerate()) - before:
            with contextlib.suppress(RuntimeError):  # It was not started by Python.
                thread.join(max(0, deadline - time.monotonic()))
        self.synchronize()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Works on the inputs' GPU with no gradients, and keeps torch's generators as they are."""
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[self.gpu.index]] if self.gpu else []
        states = [generator.get_state() for generator in generators]
        try:
            with torch.cuda.device(self.gpu.index if self.gpu else -1), torch.no_grad():
                yield
        finally:
            with contextlib.suppress(RuntimeError):  # After a fault, this would hide that error.
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)

    def describe(self) -> str:
        """Returns the shapes, strides, dtypes and plain values, which a call's speed depends on."""
        return ", ".join(map(_describe, pytree.tree_leaves(self._given)))


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns all of the memory that the tensor is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    plain = value is None or isinstance(value, int | float | str | torch.dtype)
    return repr(value) if plain else type(value).__name__
