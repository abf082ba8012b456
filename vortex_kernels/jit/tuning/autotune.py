"""Tunes a user's template over a space of constants."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from vortex_kernels.checking import Referee, Tolerances, Workspace
from vortex_kernels.checking.workspace import Inputs
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import batch, target
from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.template import Template
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning
from vortex_kernels.jit.tuning.search import BrokenContext, Candidate, search, try_out

Space = Mapping[str, Constant | Iterable[Constant]] | Iterable[Mapping[str, Constant]]

_MAX_CANDIDATES = 4096


def autotune(
    template: Template,
    space: Space,
    run: Callable[..., Any],
    inputs: Inputs,
    *,
    reference: Callable[..., Any] | None,
    key: object = None,
    rtol: float | None = None,
    atol: float | None = None,
    force: bool = False,
) -> Tuning:
    """Finds the constants under which `run(module, *inputs)` is right and fastest.

    The winner is remembered for this GPU model, source, space and key. A later call checks it
    against `reference`, and returns it without timing anything.

    Args:
        template: What to specialise.
        space: The values of each constant, of which all combinations are tried; or a list with a
            dictionary for each candidate.
        run: Launches one candidate, whose constants are in `module.constants`.
        inputs: `run` is given copies, which are restored before each call.
        reference: `reference(*inputs)` returns or writes what `run` should. None checks nothing.
        key: Names the problem, by its `repr`. Defaults to the inputs' shapes, strides and dtypes,
            and the values of those that are numbers or strings.
        rtol: As for `compare`.
        atol: As for `compare`.
        force: Measure again, even if a winner is remembered.
    """
    if not isinstance(template, Template):
        raise UnsupportedInput(f"template is a {type(template).__name__}; accepted: a vk.Template")
    for name, function in (("run", run), ("reference", run if reference is None else reference)):
        if not callable(function):
            raise UnsupportedInput(f"{name} is a {type(function).__name__}; accepted: a function")
    points = _points(space)
    workspace = Workspace(inputs)
    problem = workspace.describe() if key is None else repr(key)
    identity = json.dumps([template._fingerprint(), sorted(points), problem])
    filed_as = hashlib.sha256(identity.encode()).hexdigest()[:32]
    gpu, arch = records.gpu_model(workspace.gpu), target.current_arch(workspace.gpu)

    def candidate(constants: Mapping[str, Constant]) -> Candidate:
        return Candidate(
            constants,
            [batch.Request(template, arch, constants)],
            lambda: functools.partial(run, template._module(workspace.gpu, constants, warn=False)),
        )

    with workspace.entered():
        referee = None
        if reference is not None:
            referee = Referee(reference, workspace, Tolerances(rtol, atol), drop_in=False)
        tuning = None if force else records.recall(gpu, filed_as)
        if (
            tuning is None
            or prelude(tuning.constants) not in points
            or (referee and not _still_agrees(candidate(tuning.constants), workspace, referee))
        ):
            trials = search(list(map(candidate, points.values())), workspace, referee)
            tuning = Tuning(template.name, problem, gpu, trials[0].constants, trials, bool(referee))
            records.remember(filed_as, tuning)
    module = template._module(workspace.gpu, tuning.constants, warn=False)
    return dataclasses.replace(tuning, module=module, checked=tuning.checked or bool(referee))


def _still_agrees(candidate: Candidate, workspace: Workspace, referee: Referee) -> bool:
    """`run` is not part of the key, and may have been edited."""
    function = candidate.load()
    try:
        try_out(candidate, function, workspace, referee)
    except BrokenContext:
        raise
    except Exception:
        return False
    return True


def _points(space: Any) -> dict[str, dict[str, Constant]]:
    """Each distinct candidate, under its declarations."""
    if isinstance(space, Mapping):
        axes = [_values(values) for values in space.values()]
        _check_count(math.prod(map(len, axes)))
        listed = [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]
    else:
        listed = _values(space)
        _check_count(len(listed))
    for point in listed:
        if not isinstance(point, Mapping) or not all(isinstance(name, str) for name in point):
            raise UnsupportedInput(
                f"space holds {point!r}; accepted: a dictionary from names to lists of values, "
                "or a list of dictionaries from names to values"
            )
    return {prelude(point): dict(point) for point in listed}


def _values(given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(itertools.islice(given, _MAX_CANDIDATES + 1))


def _check_count(count: int) -> None:
    if not 0 < count <= _MAX_CANDIDATES:
        size = "no candidate" if count == 0 else "too many candidates"
        raise UnsupportedInput(f"space has {size}; accepted: from 1 to {_MAX_CANDIDATES}")
