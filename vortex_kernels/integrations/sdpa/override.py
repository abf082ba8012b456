"""Puts `sdpa` in the place of torch's function, for the length of a `with` block.

A TorchFunctionMode would also catch names that were imported earlier, but it slows every torch call
in the block, misses `nn.MultiheadAttention`, and is off while a checkpointed layer runs again.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.backends import mha
from torch.nn.modules import activation

from vortex_kernels import torch_private, tracing
from vortex_kernels.integrations.sdpa import api, recomputation, scopes
from vortex_kernels.ops.attention.api.backend import Precision, check_precision, check_switches

_fast_path_is_enabled = mha.get_fastpath_enabled


@contextlib.contextmanager
def override_sdpa(
    precision: Precision = "exact", *, wait: bool = True, all_threads: bool = False
) -> Iterator[scopes.Report]:
    """Sends this thread's calls of `F.scaled_dot_product_attention` to `sdpa`.

    Blocks nest, and the innermost one's settings hold. Each yields a report of how many calls took
    which kernel, and why.

    Args:
        precision: As for `attention`.
        wait: With False, torch serves a call whose kernel is not built yet, while it is built in
            the background. See `wait_for_builds`.
        all_threads: Also send the calls of threads that have no block of their own.
    """
    check_precision(precision)
    check_switches(wait=wait, all_threads=all_threads)
    with _patch.applied(), scopes.entered(scopes.Settings(precision, wait), all_threads) as report:
        yield report


def _in_place_of(replaced: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """What `F` holds during a block. Other code may wrap it, and keep it after the block."""

    def scaled_dot_product_attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
        # Within a function that dynamo took whole, our kernel would stay in the graph, unguarded.
        if scopes.innermost() is None or tracing.is_run_by_dynamo():
            return replaced(*arguments, **keywords)
        if replaced is not torch_private.sdpa:
            return scopes.call_wrapper(replaced, *arguments, **keywords)
        return api.sdpa(*arguments, **keywords)

    # torch's `context_parallel` files its wrapper under the name of the function that it wraps.
    scaled_dot_product_attention.__qualname__ = scaled_dot_product_attention.__name__
    scaled_dot_product_attention.replaced = replaced  # type: ignore[attr-defined]
    return scaled_dot_product_attention


# One function for the usual case, so that dynamo, TorchScript and pickle can all know it.
scaled_dot_product_attention = _in_place_of(torch_private.sdpa)


def _functions_for_modules() -> types.ModuleType:
    """`F` as `nn.MultiheadAttention` sees it, with a copy of its function for dynamo to enter."""
    original = F.multi_head_attention_forward
    functions = types.ModuleType(F.__name__)
    vars(functions).update(vars(F))
    vars(functions)[original.__name__] = types.FunctionType(
        original.__code__, original.__globals__, argdefs=original.__defaults__
    )
    return functions


def _may_take_the_fast_path() -> bool:
    """Stands in for torch's switch. That path of its attention modules calls no Python function."""
    if not torch.jit.is_scripting():
        return _fast_path_is_enabled() and (scopes.innermost() is None or _has_nested_input())
    return True


def _has_nested_input() -> bool:
    """Returns whether the module that asks holds a nested tensor, which no other path takes."""
    if torch.compiler.is_dynamo_compiling():
        return False
    variables = sys._getframe(2).f_locals.values()
    return any(isinstance(x, torch.Tensor) and x.is_nested for x in variables)


class _Patch:
    """torch is changed for all threads while any has a block open. The last one out restores it."""

    def __init__(self) -> None:
        self._blocks = 0
        self._undo = contextlib.ExitStack()
        self._functions = _functions_for_modules()
        self._for_checkpoints = recomputation.replacements(self.applied)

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
        held = F.scaled_dot_product_attention
        if held is torch_private.sdpa:
            # torch makes these tables once, from whatever `F` holds at the time.
            torch.overrides.get_overridable_functions()
            torch.overrides.get_testing_overrides()
            torch_private.register_script_builtin(
                scaled_dot_product_attention, "aten::scaled_dot_product_attention"
            )
        ours = scaled_dot_product_attention if held is torch_private.sdpa else _in_place_of(held)
        self._replace(F, "scaled_dot_product_attention", ours)
        self._replace(activation, "F", self._functions)
        self._replace(mha, "get_fastpath_enabled", _may_take_the_fast_path)
        for replacement in self._for_checkpoints:
            self._replace(*replacement)

    def _replace(self, module: object, name: str, value: object) -> None:
        original = getattr(module, name)
        setattr(module, name, value)

        @self._undo.callback
        def restore() -> None:
            if getattr(module, name) is value:  # Otherwise someone has put in their own since.
                setattr(module, name, original)


_patch = _Patch()
