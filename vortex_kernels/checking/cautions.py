"""Looks for what a function that is right on its inputs would get wrong on others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from vortex_kernels.checking import weights
from vortex_kernels.checking.distance import usual
from vortex_kernels.checking.memory import Watcher
from vortex_kernels.checking.referee import Function, Referee, Verdict
from vortex_kernels.checking.weights import Named
from vortex_kernels.checking.workspace import UNCHANGED, Change

_Item = TypeVar("_Item")

_MOST_TRIED = 8  # So many inputs or weights are tried alone, to name those at fault.
# On a GPU these stop the process when a value is out of their range, or use values as places.
_NEED_A_RANGE = (
    "binary_cross_entropy multinomial bernoulli poisson normal hist assert bucketize searchsorted"
).split()


def about(
    referee: Referee, function: Function, verdict: Verdict, theirs: Named, ours: Named
) -> Iterator[str]:
    """Yields the cautions about a function that is right. The last two are the models' weights."""
    if verdict.doubt:
        yield (
            f"on other values like the given ones, {verdict.doubt}. It may rely on something in "
            "them, so it was timed on the given values alone"
        )
    if verdict.on_gpu and not verdict.on_gpu.has_own_kernel:
        yield "it runs no kernel of its own, only PyTorch's"
    if verdict.on_gpu and verdict.on_gpu.starts_early:
        yield "it starts work on another stream without waiting for its caller's"

    def differs(change: Change = UNCHANGED) -> bool:
        return _differs(referee, function, change)

    watcher = _RangeWatcher()
    referee.workspace.run(watcher.around(referee.reference))
    if watcher.needs_a_range:
        return
    wider = referee.values.wider()
    if names := _at_fault(list(wider), lambda some: differs({x: wider[x] for x in some})):
        inputs = " or ".join(copy.name for copy in names)
        yield f"it is wrong when {inputs} has larger values of both signs"

    # Weights that are drawn at random have been tried already.
    constant = [name for name, x in theirs.items() if x.is_floating_point() and _is_constant(x)]
    constant = [name for name in constant if name.rpartition(".")[2] not in referee.state.names]
    matched = weights.counterparts(theirs, ours)

    def differs_with(names: Sequence[str]) -> bool:
        new = {name: theirs[name] + 0.25 + torch.rand_like(theirs[name]) / 2 for name in names}
        both = [(x, new[name]) for name in names for x in (theirs[name], matched.get(name))]
        with weights.holding([(x, values) for x, values in both if x is not None]):
            return differs()

    if ignored := _at_fault(constant, differs_with):
        yield f"it is wrong when the model's {' or '.join(ignored)} has other values"


def _at_fault(items: list[_Item], fails: Callable[[Sequence[_Item]], bool]) -> list[_Item]:
    """Returns the items that fail alone, or all if they only fail together."""
    if not items or not fails(items):
        return []
    alone = [item for item in items[:_MOST_TRIED] if len(items) == 1 or fails([item])]
    return alone or items


def _differs(referee: Referee, function: Function, change: Change) -> bool:
    """Returns whether the two differ by far more than rounding, where the reference is finite."""
    with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
        expected = referee.run(referee.reference, change)
        if all(x.isfinite().all() for x in expected.values() if x.itemsize > 1):
            found = referee.compare(referee.run(function, change), expected, change)
            far = max(0.01, 5 * usual(*expected.values()))
            return bool(found.problems) and found.relative_error > far
    referee.workspace.synchronize()  # A fault on the GPU must not pass for a refusal.
    return False


def _is_constant(x: torch.Tensor) -> bool:
    return x.numel() > 0 and x.itemsize > 1 and bool(x.min() == x.max())


class _RangeWatcher(Watcher):
    """Notes whether a function needs its floats to lie in some range."""

    needs_a_range = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.name()
        to_integers = name == "aten::_to_copy" and usual(args[0]) and not usual(result)
        self.needs_a_range |= bool(to_integers) or name.removeprefix("aten::").lstrip(
            "_"
        ).startswith(tuple(_NEED_A_RANGE))
        return result
