"""Fills fresh memory with a known byte and puts guards around it, so that bad writes show."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vortex_kernels import torch_private

# The first is NaN in every float type. A right result can equal either, but not both.
POISONS = (0xFF, 0x55)
_GUARD_BYTES = 4096  # On each side. It is a multiple of any alignment.
_MOST_HELD_BYTES = 2**30  # Past this, the guards of tensors that are gone are read and let go.
_UNSET = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()
_SET = "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full clone".split()


class Guarded:
    """A `storage` of so many bytes, between two guards that are filled with `byte`."""

    def __init__(self, size: int, like: torch.Tensor, byte: int) -> None:
        with torch.inference_mode(False):
            self._whole = like.new_full([size + 2 * _GUARD_BYTES], byte, dtype=torch.uint8)
        self._byte, self._element_bytes, self.size = byte, like.element_size(), size
        self.address = self._whole.data_ptr() + _GUARD_BYTES

    def storage(self) -> torch.UntypedStorage:
        return self._whole.untyped_storage()[_GUARD_BYTES : _GUARD_BYTES + self.size]

    def damage(self, name: str) -> list[str]:
        """Returns a sentence for each guard that was written, and mends it."""
        guards = self._whole[:_GUARD_BYTES], self._whole[-_GUARD_BYTES:]
        changed = (torch.stack([guards[0].flip(0), guards[1]]) != self._byte).cpu()
        sentences = []
        for side, guard, marks in zip(
            ("before the start", "past the end"), guards, changed, strict=True
        ):
            if marks.any():
                reach = int(marks.nonzero()[-1]) + 1
                bound = "up to" if reach < _GUARD_BYTES else "at least"
                count = math.ceil(reach / self._element_bytes)
                sentences.append(f"it writes {bound} {count:,} elements {side} of {name}")
                guard.fill_(self._byte)
        return sentences


class Watcher(torch_private.TorchDispatchMode):
    """Sees each operator that a function calls, from C++ too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps torch from importing dynamo, which takes seconds. `around` keeps that out."""
        return False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the function, to be run under this watcher."""

        def run(*arguments: Any) -> Any:
            with contextlib.ExitStack() as stack:
                # Compiled code allocates past the dispatcher, so it is run as it was written.
                if torch_private.is_compiler_loaded():
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(self)
                return function(*arguments)

        return run


class Allocations(Watcher):
    """Poisons what a function allocates, and puts `guards` around it."""

    def __init__(self, byte: int, guards: bool = True) -> None:
        super().__init__()
        self._byte, self._guards = byte, guards
        self._held: list[tuple[Guarded, StorageWeakRef, str]] = []
        self._damage: list[str] = []

    def damage(self, names: Mapping[int, str]) -> list[str]:
        """Returns a sentence for each overrun. `names` are those of storages, by their address."""
        held, self._held = self._held, []
        found = [x for guard, _, name in held for x in guard.damage(names.get(guard.address, name))]
        return list(dict.fromkeys(self._damage + found))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.name().removeprefix("aten::").split(".")[0]
        if name not in _UNSET + _SET or "out" in (kwargs or {}) or not _may_be_moved(result):
            return result
        storage = result.untyped_storage()
        if name in _UNSET:
            storage.fill_(self._byte)
        if self._guards:
            self._forget_the_dead()
            guard = Guarded(storage.nbytes(), result, self._byte)
            inside = guard.storage().copy_(storage)
            result.set_(inside, result.storage_offset(), result.shape, result.stride())
            label = f"a tensor of shape {list(result.shape)} that it allocates"
            self._held.append((guard, StorageWeakRef(inside), label))
        if result.is_cuda:  # Another stream may write it next.
            torch.cuda.current_stream(result.device).synchronize()
        return result

    def _forget_the_dead(self) -> None:
        if sum(guard.size for guard, _, _ in self._held[-64:]) > _MOST_HELD_BYTES:
            dead = [each for each in self._held if each[1].expired()]
            self._held = [each for each in self._held if each not in dead]
            self._damage += [x for guard, _, name in dead for x in guard.damage(name)]


def _may_be_moved(x: torch.Tensor) -> bool:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    if x.is_cuda:  # A CUDA graph would replay our own work for ever.
        return x.numel() > 0 and not torch.cuda.is_current_stream_capturing()
    return x.is_cpu and x.numel() > 0 and not (torch.cuda.is_initialized() and x.is_pinned())


def holds(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    """Returns for each element whether it is made of that byte alone."""
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    return (
        (flat.view(torch.uint8).view(-1, tensor.element_size()) == byte).all(1).view(tensor.shape)
    )
