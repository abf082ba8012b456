"""Holds what a reference computed, and judges other functions by it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.checking import poison
from vortex_kernels.checking.distance import distance
from vortex_kernels.checking.workspace import Copy, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.torch_private import pytree

_Named = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The errors are those of the worst tensor. `written` holds the inputs that were written."""

    problems: tuple[str, ...]
    max_error: float
    relative_error: float
    written: tuple[Copy, ...]


class Referee:
    """The reference's result is what it returns, and the inputs that it writes.

    With `drop_in`, a function must also match its dtypes and devices, and write no other input.
    Use it inside `workspace.entered()`.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        workspace: Workspace,
        rtol: float | None,
        atol: float | None,
        drop_in: bool,
    ) -> None:
        for name, value in (("rtol", rtol), ("atol", atol)):
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise UnsupportedInput(
                    f"{name} is {value!r}; accepted: a number from 0 up, or None"
                )
        self._workspace, self._tolerances, self._drop_in = workspace, (rtol, atol), drop_in
        result, self.written = workspace.run(reference)
        self._expected = self._outcome(result)
        self._returns_its_inputs = all(
            any(value is copy.tensor for copy in self.written) for value in _values(result).values()
        )
        if all(x.double().isnan().all() for x in map(torch.real, self._expected.values())):
            raise UnsupportedInput(
                "the reference gives nothing to check against: it returns or writes no number "
                "other than NaN"
            )
        self._spoil_stale_results(reference)

    def judge(self, function: Callable[..., Any]) -> Verdict:
        """Runs it three times: as it is, and with two kinds of garbage in what it allocates."""
        result, written = self._workspace.run(function)
        plain = self._judge_one(self._outcome(result), written)
        verdicts = []
        untouched: dict[str, list[torch.Tensor]] = {}
        for byte in poison.POISONS:
            outcome = self._outcome(self._workspace.run(_on_poison(function, byte))[0])
            verdicts.append(self._judge_one(outcome, written))
            for name, tensor in outcome.items():
                untouched.setdefault(name, []).append(poison.holds(tensor, byte))
        worst = max([plain, *verdicts], key=lambda verdict: len(verdict.problems))
        if unwritten := [
            f"{name} is unwritten in {count:,} of {len(masks[0]):,} elements"
            for name, masks in untouched.items()
            if masks[0].shape == masks[-1].shape and (count := int((masks[0] & masks[-1]).sum()))
        ]:
            changed = self._changed_inputs(written)
            return dataclasses.replace(verdicts[0], problems=(*unwritten, *changed))
        if worst is not plain:
            cause = "the result differs between calls, or depends on memory that was never written"
            return dataclasses.replace(worst, problems=(*worst.problems, cause))
        return plain

    def _outcome(self, result: Any) -> _Named:
        named = _values(result) | {copy.name: copy.tensor for copy in self.written}
        return {name: value.clone() for name, value in named.items()}

    def _judge_one(self, outcome: _Named, written: list[Copy]) -> Verdict:
        expected = self._expected
        # torch's out= returns what it wrote, where a kernel returns nothing.
        if self._returns_its_inputs and not self._drop_in:
            expected = {copy.name: expected[copy.name] for copy in self.written}
            outcome = {name: outcome[name] for name in expected}
        problems, errors = self._changed_inputs(written), [(0.0, 0.0)]
        for name in {**expected, **outcome}:
            if mismatch := self._mismatch(name, outcome.get(name), expected.get(name)):
                problems.append(mismatch)
                errors.append((math.inf, math.inf))
                continue
            found = distance(outcome[name], expected[name], *self._tolerances)
            errors.append(found[:2])
            if found.outside:
                problems.append(
                    f"{name} is wrong in {found.outside:,} of {expected[name].numel():,} elements, "
                    f"by up to {found.largest:.3g}"
                )
        largest, relative = map(max, zip(*errors, strict=True))
        return Verdict(tuple(problems), largest, relative, tuple(written))

    def _mismatch(self, name: str, got: torch.Tensor | None, wanted: torch.Tensor | None) -> str:
        if got is None:
            return f"{name} is not returned, but the reference returns it"
        if wanted is None:
            return f"{name} is returned, but the reference does not return it"
        for aspect in ("shape", "dtype", "device") if self._drop_in else ("shape",):
            if getattr(got, aspect) != getattr(wanted, aspect):
                return f"{name} has {aspect} {getattr(got, aspect)}, not {getattr(wanted, aspect)}"
        return ""

    def _changed_inputs(self, written: list[Copy]) -> list[str]:
        if not self._drop_in:
            return []
        return [f"{copy.name} was changed" for copy in written if copy not in self.written]

    def _spoil_stale_results(self, reference: Callable[..., Any]) -> None:
        """An output buffer that already holds the answer would pass a kernel that does nothing."""
        for copy in self._workspace.copies:
            if (copy in self.written or not self._drop_in) and any(
                copy.original.shape == wanted.shape
                and not distance(copy.original, wanted, *self._tolerances).outside
                for wanted in self._expected.values()
            ):
                copy.spoiled, unread = True, False
                with contextlib.suppress(Exception):
                    result, written = self._workspace.run(reference)
                    unread = not self._judge_one(self._outcome(result), written).problems
                copy.spoiled = unread


def _on_poison(function: Callable[..., Any], byte: int) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with poison.poisoned(byte):
            return function(*arguments)

    return run


def _values(result: Any, name: str = "output") -> _Named:
    """The tensors and numbers in a result. A list and a tuple are alike."""
    named = {}
    for path, leaf in pytree.tree_leaves_with_path(result):
        own = f"{name}{pytree.keystr(path)}"
        if isinstance(leaf, torch.Tensor):
            named[own] = leaf
        elif isinstance(leaf, int | float):
            named[own] = torch.tensor(leaf)
        elif dataclasses.is_dataclass(leaf):
            for field in dataclasses.fields(leaf):
                named |= _values(getattr(leaf, field.name), f"{own}.{field.name}")
    return named
