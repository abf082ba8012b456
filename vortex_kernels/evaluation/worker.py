"""What one answer's own process does: loads the files as KernelBench does, builds and judges."""

from __future__ import annotations

import contextlib
import math
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels.checking.comparison import compare
from vortex_kernels.checking.outcome import tensors_in
from vortex_kernels.errors import CompileError
from vortex_kernels.evaluation.results import Result, Status
from vortex_kernels.jit.extension import override_load_inline

_SEED = 42  # KernelBench's.
_BUILD_FAILED = re.compile(r"Error building extension|CompilationError")  # torch's, and Triton's.
_LONGEST_MESSAGE = 4000


class Task(NamedTuple):
    problem: str
    answer: str
    backward: bool
    strict: bool
    rtol: float | None
    atol: float | None
    torch_loader: bool

    def result(self, status: Status, *problems: str, **others: Any) -> Result:
        return Result(self.problem, self.answer, status, problems, **others)


def build(task: Task, wait_for_turn: Callable[[], object]) -> Result | None:
    """Makes the answer's model, which compiles its extensions. Returns a result if that fails."""
    wait_for_turn()
    try:
        with _models(task):
            return None
    except BaseException as error:
        return _failure(task, error)


def judge(task: Task, wait_for_turn: Callable[[], object]) -> Result:
    """Returns the verdict. The models and the context are made during the turn before."""
    try:
        with _models(task) as (problem, model, answer):
            if _device() == "cuda":
                torch.cuda.synchronize()
            wait_for_turn()
            return _judge(task, problem, model, answer)
    except BaseException as error:
        return _failure(task, error)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def _models(task: Task) -> Iterator[tuple[dict[str, Any], Any, Any]]:
    """Yields the problem's names, its model and the answer's, on the CPU."""
    sys.path[:0] = [str(Path(path).parent) for path in (task.answer, task.problem)]
    sys.dont_write_bytecode = True
    with contextlib.nullcontext() if task.torch_loader else override_load_inline():
        problem = _names(task.problem, "problem", {}, "Model", "get_inputs", "get_init_inputs")
        # An answer may use the problem's names, but cannot change them.
        answer = _names(task.answer, "answer", problem, "ModelNew")
        models = []
        for kind in problem["Model"], answer["ModelNew"]:
            torch.manual_seed(_SEED)
            arguments = problem["get_init_inputs"]()
            torch.manual_seed(_SEED)
            models.append(kind(*arguments))
        yield problem, models[0], models[1]


def _names(path: str, role: str, known: dict[str, Any], *needed: str) -> dict[str, Any]:
    module = sys.modules[f"kernelbench_{role}"] = types.ModuleType(f"kernelbench_{role}")
    names = vars(module)
    names |= {name: x for name, x in known.items() if not name.startswith("__")}
    names["__file__"] = path
    names.pop("ModelNew", None)  # A problem's file may hold an answer of its own.
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), names)
    if missing := [name for name in needed if name not in names]:
        raise NameError(f"the {role} defines no {' or '.join(missing)}")
    return names


def _judge(task: Task, problem: dict[str, Any], model: Any, answer: Any) -> Result:
    def draw() -> list[Any]:
        with torch.device(
            _device()
        ):  # Inputs can take gigabytes, and the CPU seconds to draw them.
            inputs = problem["get_inputs"]()
        return [x.to(_device()) if isinstance(x, torch.Tensor) else x for x in inputs]

    model, answer = model.to(_device()), answer.to(_device())
    options: Any = {name: getattr(task, name) for name in ("rtol", "atol", "backward", "strict")}
    found = compare(model, answer, draw, **options)
    timed = not math.isnan(found.speedup)
    return task.result(
        "correct" if found.ok else "wrong",
        *found.problems,
        cautions=found.cautions,
        speedup=found.speedup if found.ok else None,
        model_ms=found.model_time.median if timed else None,
        answer_ms=found.model_new_time.median if timed else None,
        kernels=found.kernels,
        allclose=_passes_allclose(model, answer, draw()) if timed else None,
    )


@torch.no_grad()
def _passes_allclose(model: Any, answer: Any, inputs: list[Any]) -> bool:
    theirs, ours = (list(tensors_in(each(*inputs)).values()) for each in (model, answer))
    if [(x.shape, x.dtype, x.device) for x in theirs] != [
        (x.shape, x.dtype, x.device) for x in ours
    ]:
        return False
    pairs = [(x, y, 1e-4 if x.itemsize > 2 else 1e-2) for x, y in zip(theirs, ours, strict=True)]
    return all(torch.allclose(x, y, tolerance, tolerance) for x, y, tolerance in pairs)


def _failure(task: Task, error: BaseException) -> Result:
    text = f"{type(error).__name__}: {error}"
    does_not_build = isinstance(error, CompileError | SyntaxError) or _BUILD_FAILED.search(text)
    own = [x for x in traceback.extract_tb(error.__traceback__) if x.filename in task[:2]]
    if own and not does_not_build:
        whose = "answer" if own[-1].filename == task.answer else "problem"
        text = f"line {own[-1].lineno} of the {whose} raised {text}"
    return task.result("compile_error" if does_not_build else "crashed", text[:_LONGEST_MESSAGE])
