"""Puts `sdpa` in the place of torch's function, for the length of a `with` block.

A TorchFunctionMode would also catch names that were imported earlier, but it slows every torch call
in the block, misses `nn.MultiheadAttention`, and is off while a checkpointed layer runs again.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules import activation

from vortex_kernels.integrations.sdpa import api, scopes
from vortex_kernels.ops.attention.options import check_precision
from vortex_kernels.ops.attention.versus_torch import torch_sdpa


@contextlib.contextmanager
def override_sdpa(precision: str = "exact") -> Iterator[scopes.Report]:
    """Sends this thread's calls of `F.scaled_dot_product_attention` to `sdpa`.

    Blocks nest, and the innermost sets the precision: "exact", "int8" or "auto". Each yields a
    report of how many calls took which kernel, and why.
    """
    check_precision(precision)
    with _patch.applied(), scopes.entered(precision) as report:
        yield report


def _overridden(*arguments: Any, **keywords: Any) -> torch.Tensor:
    if scopes.precision() is None:
        return _patch.replaced(*arguments, **keywords)
    if _is_hidden_from_dynamo():
        return torch_sdpa(*arguments, **keywords)
    return api.sdpa(*arguments, **keywords)


def _is_hidden_from_dynamo() -> bool:
    """Within a function that dynamo took whole, our kernel would stay in the graph, unguarded."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    return torch._guards.TracingContext.try_get() is not None


def _functions_for_modules() -> types.ModuleType:
    """`F` as `nn.MultiheadAttention` sees it, with a copy of its function for dynamo to enter."""
    original = F.multi_head_attention_forward
    functions = types.ModuleType(F.__name__)
    vars(functions).update(vars(F))
    vars(functions)[original.__name__] = types.FunctionType(
        original.__code__, original.__globals__, argdefs=original.__defaults__
    )
    return functions


class _Patch:
    """torch is changed for all threads while any has a block open. The last one out restores it."""

    def __init__(self) -> None:
        self.replaced = torch_sdpa
        self._blocks = 0
        self._undo = contextlib.ExitStack()
        self._functions = _functions_for_modules()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with scopes.lock:
            if self._blocks == 0:
                self._apply()
            self._blocks += 1
        try:
            yield
        finally:
            with scopes.lock:
                self._blocks -= 1
                if self._blocks == 0:
                    self._undo.close()

    def _apply(self) -> None:
        if F.scaled_dot_product_attention is not _overridden:
            self.replaced = F.scaled_dot_product_attention
        changes = (
            (F, "scaled_dot_product_attention", _overridden),
            (activation, "F", self._functions),
        )
        for module, name, value in changes:
            self._undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        # The fast path of torch's attention modules is C++, and calls no Python function.
        mha = torch.backends.mha
        self._undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)


_patch = _Patch()
