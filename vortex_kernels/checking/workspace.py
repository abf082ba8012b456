"""Copies of a call's inputs, which the call may write and which can be put back."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.torch_private import pytree

Inputs = Sequence[Any] | torch.Tensor


@dataclass(eq=False)
class Copy:
    """One input tensor. With `spoiled`, it is restored to garbage and not to the original."""

    name: str
    tensor: torch.Tensor
    original: torch.Tensor
    spoiled: bool = False

    def restore(self) -> None:
        _bytes(self.tensor).copy_(_bytes(self.original))
        if self.spoiled:
            self.tensor.fill_(math.nan if self.tensor.is_floating_point() else 85)


class Workspace:
    """The copies keep their strides and alignment, and those that shared memory still do."""

    def __init__(self, inputs: Inputs) -> None:
        if not isinstance(inputs, torch.Tensor | tuple | list):
            raise UnsupportedInput(
                f"inputs is a {type(inputs).__name__}; accepted: a tuple or a list of arguments"
            )
        self.copies: list[Copy] = []
        self._storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}
        self._given = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        self.arguments = pytree.tree_map_with_path(self._copy, self._given)
        gpus = {copy.tensor.device for copy in self.copies if copy.tensor.is_cuda}
        if len(gpus) > 1:
            raise UnsupportedInput(f"inputs are on {len(gpus)} GPUs; accepted: one")
        if not self.copies and torch.cuda.is_available():
            gpus.add(torch.device("cuda", torch.cuda.current_device()))
        self.gpu = gpus.pop() if gpus else None

    def restore(self, copies: Iterable[Copy] | None = None) -> None:
        # One that is spoiled goes last, because it may share its memory with another.
        for copy in sorted(self.copies if copies is None else copies, key=lambda c: c.spoiled):
            copy.restore()

    def run(self, function: Any) -> tuple[Any, list[Copy]]:
        """Calls it on restored inputs and a fixed seed. Returns its result, and what it wrote."""
        self.restore()
        # A raw pointer leaves no trace in a tensor's version, nor does a write of the same values
        # in its bytes.
        spoiled = any(copy.spoiled for copy in self.copies)
        before = [
            (
                torch_private.version_of(c.tensor),
                _bytes(c.tensor).clone() if spoiled else _bytes(c.original),
            )
            for c in self.copies
        ]
        with torch.random.fork_rng([] if self.gpu is None else [self.gpu]):
            torch.default_generator.manual_seed(0)
            if self.gpu is not None:
                torch.cuda.manual_seed(0)
            result = function(*self.arguments)
        if self.gpu is not None:
            torch.cuda.synchronize()
        return result, [
            copy
            for copy, (version, held) in zip(self.copies, before, strict=True)
            if torch_private.version_of(copy.tensor) != version
            or not torch.equal(_bytes(copy.tensor), held)
        ]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """On the inputs' GPU, and with no gradients."""
        with torch.cuda.device(self.gpu.index if self.gpu else -1), torch.no_grad():
            yield

    def describe(self) -> str:
        """Shapes, strides, dtypes and plain values: what the speed of a call depends on."""
        return ", ".join(map(_describe, pytree.tree_leaves(self._given)))

    def _copy(self, path: Any, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        name = f"inputs{pytree.keystr(path)}"
        if (
            value.layout != torch.strided
            or value.is_nested
            or value.is_quantized
            or value.device.type not in ("cpu", "cuda")
            or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            raise UnsupportedInput(f"{name} is not a plain strided tensor on the CPU or a GPU")
        value = value.detach().resolve_conj().resolve_neg()
        storage = value.untyped_storage()
        if (key := (value.device, storage.data_ptr())) not in self._storages:
            self._storages[key] = storage.clone()
        with torch.inference_mode(False):  # An inference tensor has no version.
            tensor = torch.empty(0, dtype=value.dtype, device=value.device)
            tensor.set_(self._storages[key], value.storage_offset(), value.shape, value.stride())
        self.copies.append(Copy(name, tensor, value))
        return tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory that it is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    plain = value is None or isinstance(value, int | float | str | torch.dtype)
    return repr(value) if plain else type(value).__name__
