"""Holds what a reference computed, and judges other functions by it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels.checking import activity, memory, weights
from vortex_kernels.checking.distance import Distance, Tolerances, usual
from vortex_kernels.checking.outcome import Outcome, in_words, mismatch, tensors_in
from vortex_kernels.checking.places import where
from vortex_kernels.checking.values import Values
from vortex_kernels.checking.workspace import UNCHANGED, Change, Copy, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.torch_private import pytree

Function = Callable[..., Any]

_LATE = "it returns before its work is done: {} is never joined"
_UNSTEADY = "the result differs between calls, or depends on memory that was never written"
_FARTHEST_FROM_THE_TRUTH = 0.1  # A reference that is farther off did not really run in float64.
_NOISE_FACTOR = 100  # Rounding noise on a true result of zero varies so much with a sum's order.


class Finding(NamedTuple):
    """How one outcome differs from the reference's. The errors are those of the worst tensor."""

    problems: tuple[str, ...]
    max_error: float
    relative_error: float


@dataclasses.dataclass(frozen=True)
class Verdict:
    finding: Finding
    written: tuple[Copy, ...]  # The inputs that the function writes.
    overruns: bool = False  # It must not be called again, as it would corrupt other memory.
    is_unsettled: bool = False  # Its work may lie outside two events on the current stream.
    on_gpu: activity.Activity | None = None
    doubt: str | None = None  # How it differs on other values, if that may be their fault.

    def with_problems(self, *problems: str) -> Verdict:
        return dataclasses.replace(self, finding=self.finding._replace(problems=problems))


class Referee:
    """Judges functions by a reference, whose result is what it returns and the inputs it writes.

    With `drop_in`, a function must also match its dtypes and devices, and write no other input.
    `state` is that of the modules that the functions call.
    Use it inside `workspace.entered()`.
    """

    def __init__(
        self,
        reference: Function,
        workspace: Workspace,
        tolerances: Tolerances,
        drop_in: bool,
        state: weights.State | None = None,
    ) -> None:
        self.reference, self.workspace, self.tolerances = reference, workspace, tolerances
        self._drop_in = drop_in
        self._excused: dict[str, Distance] = {}  # Errors that float64 has laid on the reference.
        self.state, self._is_stateful = state or weights.State(reference), False
        result, self.written = workspace.run_watched(reference)
        self._expected = self.snapshot(result)
        self._only_its_inputs = not drop_in and all(  # torch's `out=` returns what it wrote.
            any(x is copy.tensor for copy in self.written) for x in tensors_in(result).values()
        )
        del result
        if all(torch.real(x).float().isnan().all() for x in self._expected.values()):
            raise UnsupportedInput(
                "the reference gives nothing to check against: it returns or writes no number "
                "other than NaN"
            )
        if self.state.may_change():
            with self.state.watching():
                repeats = self._repeats(self.run(reference), self._expected)
            if self.state.names and not repeats:
                self._is_stateful = True
                self._expected = self.run(reference)
        self._spoil_stale_results()
        self.values = Values(workspace.copies)

    def snapshot(self, result: Any) -> Outcome:
        """Returns copies of what a call has returned and written, taken on the current stream."""
        return {name: x.detach().clone() for name, x in self._live(result).items()}

    def run(self, function: Function, change: Change = UNCHANGED) -> Outcome:
        """Returns a function's outcome as it was when the function returned."""
        self.put_back()
        return self.workspace.run(lambda *x: self.snapshot(function(*x)), change)

    def put_back(self) -> None:
        """Restores the modules' state, if the reference's result depends on that."""
        if self._is_stateful:
            self.state.restore()

    def judge_once(self, function: Function, byte: int = memory.POISONS[0]) -> Verdict:
        """Runs a function once, with guards around what it allocates and garbage inside that."""
        try:
            return self._judge_guarded(function, memory.Allocations(byte))
        except RuntimeError as error:
            if "not resizable" not in str(error):
                raise
        return self._judge_guarded(function, memory.Allocations(byte, guards=False))

    def judge(self, function: Function, first: Verdict | None = None) -> Verdict:
        """Runs a function on two kinds of garbage, as it is, and on values that it has not seen.

        `first` is what `judge_once` has said of it, if that has been called.
        """
        self._excused = {}
        verdict = first or self.judge_once(function)
        if not verdict.overruns:
            second = self.judge_once(function, memory.POISONS[1])
            verdict = second if second.overruns or not verdict.finding.problems else verdict
        if verdict.overruns:
            return verdict
        on_garbage, (plain, is_late) = verdict.finding, self._judge_plain(function)
        on_gpu = None
        if self.workspace.gpu is not None:
            on_gpu = self.workspace.run(lambda *x: activity.watch(lambda: function(*x)))
        strays = on_gpu.starts_early or on_gpu.is_unjoined if on_gpu else self.workspace.gpu
        unsettled = is_late or bool(strays)
        verdict = dataclasses.replace(verdict, is_unsettled=unsettled, on_gpu=on_gpu)
        changed = [f"{x.name} was changed" for x in verdict.written if x not in self.written]
        changed *= self._drop_in
        if is_late or (on_gpu and on_gpu.is_unjoined):
            what = "a stream" if on_gpu and on_gpu.is_unjoined else "a thread or a stream"
            return verdict.with_problems(_LATE.format(what), *changed)
        if on_garbage.problems and (unwritten := self._unwritten(function)):
            return verdict.with_problems(*unwritten, *changed)
        worst = plain if plain.problems or not on_garbage.problems else on_garbage
        unsteady = [_UNSTEADY] * (bool(plain.problems) != bool(on_garbage.problems))
        verdict = dataclasses.replace(verdict, finding=worst)
        if worst.problems or changed or not self._first_unseen:
            return verdict.with_problems(*changed, *worst.problems, *unsteady)
        change, expected = self._first_unseen
        found = self.compare(self.run(function, change), expected, change)
        return self.explain(verdict, function, found, change) if found.problems else verdict

    def unseen(self) -> Change:
        """Returns a change to new values, or none if the reference does not take those."""
        return self.values.unseen() if self._first_unseen else {}

    def explain(
        self, verdict: Verdict, function: Function, found: Finding, change: Change
    ) -> Verdict:
        """Returns the verdict on a function that was right at first, and then gave `found`."""
        again = self.run(function, change)
        repeated = self.compare(again, self.run(self.reference, change), change)
        if change and repeated.problems and not self.compare(again, self._expected).problems:
            return verdict.with_problems("it returns an earlier result when its inputs change")
        is_blank = not any(x.float().nan_to_num().any() for x in map(torch.real, again.values()))
        if not repeated.problems or is_blank or self.compare(self.run(function), self._expected)[0]:
            return verdict.with_problems(f"it is right at first, but in a later call {found[0][0]}")
        return dataclasses.replace(verdict, doubt=found.problems[0])

    def compare(self, outcome: Outcome, expected: Outcome, change: Change = UNCHANGED) -> Finding:
        """Returns how an outcome differs. `change` gives the inputs of both, for float64."""
        if self._only_its_inputs:
            expected = {copy.name: expected[copy.name] for copy in self.written}
            outcome = {name: outcome[name] for name in expected}
        problems, errors = [], [(0.0, 0.0)]
        truth = functools.cache(lambda: self._in_float64(change))
        for name in {**expected, **outcome}:
            if sentence := mismatch(name, outcome.get(name), expected.get(name), self._drop_in):
                problems.append(sentence)
                errors.append((math.inf, math.inf))
                continue
            got, wanted = outcome[name], expected[name]
            found = self.tolerances.measure(got, wanted)
            errors.append(found[:2])
            if found.is_close or (
                name in self._excused and found.is_within(2, self._excused[name])
            ):
                continue
            if math.isfinite(found.largest) and self._is_near(got, wanted, truth().get(name)):
                self._excused[name] = found
            else:
                problems.append(in_words(name, got, wanted, found, self.tolerances))
        return Finding(tuple(problems), *map(max, zip(*errors, strict=True)))

    def _live(self, result: Any) -> Outcome:
        return tensors_in(result) | {copy.name: copy.tensor for copy in self.written}

    def _repeats(self, outcome: Outcome, first: Outcome) -> bool:
        return all(
            not mismatch(name, outcome.get(name), x, True)
            and self.tolerances.measure(outcome[name], x).largest == 0
            for name, x in first.items()
        )

    def _judge_guarded(self, function: Function, allocations: memory.Allocations) -> Verdict:
        self.put_back()
        result, written = self.workspace.run_watched(allocations.around(function))
        plain = {name: x for name, x in self._live(result).items() if x.layout == torch.strided}
        names = {
            x.untyped_storage().data_ptr(): name
            for name, x in plain.items()
            if type(x) is torch.Tensor
        }
        damage = allocations.damage(names) + self.workspace.damage()
        found = self.compare(self.snapshot(result), self._expected)
        verdict = Verdict(found, tuple(written), bool(damage))
        return verdict.with_problems(*damage, *found.problems)

    def _judge_plain(self, function: Function) -> tuple[Finding, bool]:
        """Returns how a plain call differs, and whether its outcome changes after its return."""

        def call(*arguments: Any) -> tuple[Outcome, bool]:
            with self.workspace.settling():
                outcome = self.snapshot(result := function(*arguments))
            live = {name: x for name, x in self._live(result).items() if type(x) is torch.Tensor}
            return outcome, not self._repeats(outcome, live)

        self.put_back()
        outcome, is_late = self.workspace.run(call)
        return self.compare(outcome, self._expected), is_late

    def _unwritten(self, function: Function) -> list[str]:
        first, second = (
            {
                name: memory.holds(x, byte)
                for name, x in self.run(memory.Allocations(byte, False).around(function)).items()
            }
            for byte in memory.POISONS
        )
        both = {
            k: x & second[k] for k, x in first.items() if k in second and x.shape == second[k].shape
        }
        return [
            f"{name} is unwritten in {count:,} of {marks.numel():,} elements{where(marks)}"
            for name, marks in both.items()
            if (count := int(marks.sum()))
        ]

    @functools.cached_property
    def _first_unseen(self) -> tuple[Change, Outcome] | None:
        """A change to new values with the reference's outcome, unless that refuses them."""
        if change := self.values.unseen():
            with contextlib.suppress(RuntimeError, ValueError, AssertionError, IndexError):
                return change, self.run(self.reference, change)
        return None

    def _in_float64(self, change: Change) -> Outcome:
        """Returns the reference's outcome in float64, or nothing if it cannot run so."""

        def widely(*arguments: Any) -> Outcome:
            wide = {id(copy.tensor): weights.widened(copy.tensor) for copy in self.workspace.copies}
            with weights.in_float64(weights.of(self.state.model)):
                result = self.reference(*pytree.tree_map(lambda x: wide.get(id(x), x), arguments))
                return tensors_in(result) | {
                    x.name: wide[id(x.tensor)].clone() for x in self.written
                }

        self.put_back()
        with contextlib.suppress(Exception):
            return self.workspace.run(widely, change)
        return {}

    def _is_near(self, got: torch.Tensor, wanted: torch.Tensor, truth: torch.Tensor | None) -> bool:
        """Returns whether float64 shows that the reference's own rounding explains a difference."""
        if truth is None or truth.shape != wanted.shape:
            return False
        ours, theirs = (self.tolerances.measure(x, truth) for x in (got, wanted))
        if theirs.relative_l2 <= _FARTHEST_FROM_THE_TRUTH:
            as_near = (
                self.tolerances == Tolerances() and usual(wanted) and ours.is_within(2, theirs)
            )
            return ours.is_close or bool(as_near)
        is_noise = self.tolerances == Tolerances() and theirs.relative_l2 > _NOISE_FACTOR**2
        return is_noise and ours.largest <= min(usual(wanted), _NOISE_FACTOR * theirs.largest)

    def _spoil_stale_results(self) -> None:
        """Spoils an output buffer that holds the answer, which would pass an idle kernel."""
        for copy in self.workspace.copies:
            if (copy in self.written or not self._drop_in) and any(
                copy.original.shape == wanted.shape
                and not self.tolerances.measure(copy.original, wanted).outside
                for wanted in self._expected.values()
            ):
                copy.spoiled, unread = True, False
                with contextlib.suppress(Exception):
                    unread = not self.compare(self.run(self.reference), self._expected).problems
                copy.spoiled = unread
