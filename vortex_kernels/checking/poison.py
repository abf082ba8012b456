"""Fills fresh memory with a known byte, so that what is never written can be told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vortex_kernels import torch_private

# The first is NaN in every float type. A right result can equal either, but not both.
POISONS = (0xFF, 0x55)
_ALLOCATORS = {
    f"aten::{name}"
    for name in (
        *("empty", "empty_like", "empty_strided", "empty_permuted"),
        *("new_empty", "new_empty_strided"),
    )
}


class _Poisoning(torch_private.TorchDispatchMode):
    """It sits below Python, so it also sees a C++ extension's `torch::empty`."""

    supports_higher_order_operators = True

    def __init__(self, byte: int) -> None:
        super().__init__()
        self._byte = byte

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports it, which takes seconds. `poisoned` keeps it out."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.name().partition(".")[0] in _ALLOCATORS and result.layout == torch.strided:
            result.untyped_storage().fill_(self._byte)
        return result


@contextlib.contextmanager
def poisoned(byte: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Compiled code allocates past the dispatcher, so it is run as it was written.
        if torch_private.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Poisoning(byte))
        yield


def holds(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    """For each element, in order, whether it is made of that byte alone."""
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    return (flat.view(torch.uint8).view(-1, tensor.element_size()) == byte).all(1)
