"""Checks that every operation makes on its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput

_CAST = (torch.bfloat16, torch.float16, torch.float32)


def is_plain(value: object) -> bool:
    """Whether it is None or an ordinary tensor. Tracing stands its own classes in for those."""
    if value is None or type(value) is torch.Tensor or type(value) is torch.nn.Parameter:
        return True
    return type(value).__name__ in ("FakeTensor", "FunctionalTensor")


def autocast(value: Any) -> Any:
    """Returns an argument as autocast would hand it to one of torch's attention functions."""
    if value is None or not is_plain(value) or value.dtype not in _CAST:
        return value
    kind = value.device.type
    enabled = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return value.to(torch.get_autocast_dtype(kind)) if enabled else value


def check_tensors(tensors: Mapping[str, object]) -> None:
    """All are plain strided tensors, on one CPU or CUDA device."""
    first: tuple[str, torch.device] | None = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise UnsupportedInput(f"{name} is a {type(tensor).__name__}; accepted: a tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedInput(f"{name} is sparse or nested; accepted: a strided tensor")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedInput(
                f"{name} is a {type(tensor).__name__}, whose memory only torch can read; "
                "accepted: a plain tensor"
            )
        if not torch.compiler.is_dynamo_compiling() and torch_private.is_transformed(tensor):
            raise UnsupportedInput(
                f"{name} comes from vmap or another torch.func transform; accepted: a plain "
                "tensor. Fold the mapped axis into the batch, or call vortex_kernels.sdpa."
            )
        if tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedInput(f"{name} is on {tensor.device}; accepted: CUDA or the CPU")
        # The compiler cannot trace these two questions.
        eager = tensor.is_cuda and not torch.compiler.is_dynamo_compiling()
        if eager and (tensor.is_neg() or tensor.is_conj()):
            raise UnsupportedInput(
                f"{name} is a lazily negated or conjugated view; accepted: a plain strided tensor"
            )
        first = first or (name, tensor.device)
        if tensor.device != first[1]:
            raise UnsupportedInput(f"{name} is on {tensor.device}, but {first[0]} is on {first[1]}")


def check_same_dtype(tensors: Mapping[str, torch.Tensor]) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.dtype != first.dtype:
            raise UnsupportedInput(f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}")


def check_axes(name: str, tensor: torch.Tensor, *axes: str) -> None:
    if tensor.dim() != len(axes):
        raise UnsupportedInput(
            f"{name} has shape {list(tensor.shape)}; accepted: [{', '.join(axes)}]"
        )


def check_indices(name: str, indices: torch.Tensor | None, *axes: str) -> None:
    if indices is not None:
        check_axes(name, indices, *axes)
        if indices.dtype not in (torch.int32, torch.int64):
            raise UnsupportedInput(f"{name} is {indices.dtype}; accepted: int32 or int64")


def check_tokens(name: str, tensor: torch.Tensor | None, q: torch.Tensor, of: str = "q") -> None:
    if tensor is not None and len(tensor) != len(q):
        raise UnsupportedInput(f"{name} has {len(tensor)} tokens, but {of} has {len(q)}")


def require(holds: torch.Tensor, message: str) -> None:
    """Checks that all of a tensor is true. On CUDA, and in a graph, that reads nothing back."""
    if holds.is_cuda or torch.compiler.is_compiling():
        torch_private.assert_async(holds.all(), message)
    elif not holds.all():
        raise UnsupportedInput(message)


def check_rank(name: str, value: object, axes: tuple[str, ...]) -> None:
    """A quick check of what must be a tensor, and is about to be viewed in another shape."""
    if not isinstance(value, torch.Tensor):
        check_tensors({name: value})
    elif value.dim() != len(axes):
        check_axes(name, value, *axes)


def check_shared_rope(k_rope: torch.Tensor, tokens: int) -> None:
    if k_rope.shape[:2] != (tokens, 1):
        raise UnsupportedInput(
            f"k_rope has shape {list(k_rope.shape)}; accepted: [{tokens}, 1, rope]"
        )


def refuse_tangents(tensors: Mapping[str, object]) -> None:
    if not torch_private.has_tangents():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedInput(f"{name} has a tangent; accepted: no forward-mode gradient")


def refuse_gradients(tensors: Mapping[str, object]) -> None:
    """A result with no gradient function would silently cut the graph."""
    refuse_tangents(tensors)
    if not torch.is_grad_enabled():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            raise UnsupportedInput(
                f"{name} requires a gradient, and this operation has no backward pass; "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )
