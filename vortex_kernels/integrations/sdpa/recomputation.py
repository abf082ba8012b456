"""Lets a checkpointed layer run again inside the block that its first run was in.

`backward()` may come after that block has closed, or run on another thread. With other kernels the
layer would then draw another dropout mask, and its gradients would be wrong. Every checkpoint,
torch's or not, starts in one of two ways, and the override wraps both.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from vortex_kernels import torch_private
from vortex_kernels.integrations.sdpa import scopes

_Overriding = Callable[[], AbstractContextManager[None]]
_OURS = "vortex_kernels."  # Our own functions run no layer, and their host time matters.


def replacements(overriding: _Overriding) -> list[tuple[type, str, Callable[..., None]]]:
    """Returns the classes, names and new methods to set. `overriding` puts `sdpa` in place."""
    save, start = FunctionCtx.save_for_backward, saved_tensors_hooks.__init__

    @functools.wraps(save)
    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        """A reentrant checkpoint is an autograd.Function, whose backward pass runs the layer."""
        save(ctx, *tensors)
        kind = type(ctx)
        if hasattr(kind, "apply") and not torch_private.function_of(kind).__module__.startswith(
            _OURS
        ):
            node = weakref.ref(ctx)  # A cycle would keep the saved tensors until a collection.
            ctx.apply = _in_this_block(lambda *x: kind.apply(node(), *x), overriding)

    @functools.wraps(start)
    def start_hooks(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
        """Any other checkpoint runs the layer when a saved tensor is unpacked."""
        if not is_dynamo_compiling() and isinstance(unpack_hook, types.FunctionType):
            unpack_hook = _in_this_block(unpack_hook, overriding)
        start(hooks, pack_hook, unpack_hook)

    return [
        (FunctionCtx, "save_for_backward", save_for_backward),
        (saved_tensors_hooks, "__init__", start_hooks),
    ]


def _in_this_block(function: Callable[..., Any], overriding: _Overriding) -> Callable[..., Any]:
    if (settings := scopes.innermost()) is None:
        return function
    reports = tuple(scopes.reports())

    @functools.wraps(function)
    def again(*arguments: Any) -> Any:
        with overriding(), scopes.resumed(settings, reports):
            return function(*arguments)

    return again
