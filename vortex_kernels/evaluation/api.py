"""`evaluate`, which starts the server and collects what it reports."""

from __future__ import annotations

import contextlib
import json
import numbers
import os
import subprocess
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.checking import Tolerances
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.evaluation.pairing import StrPath, pairs
from vortex_kernels.evaluation.results import Evaluation, Result
from vortex_kernels.evaluation.worker import Task
from vortex_kernels.jit.cache import lookup


def evaluate(
    problem: StrPath,
    answers: StrPath | Sequence[StrPath],
    *,
    timeout: float = 300.0,
    memory: float | None = None,
    output: StrPath | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    backward: bool = False,
    strict: bool = False,
    torch_loader: bool = False,
) -> Evaluation:
    """Judges KernelBench answers with `compare`. It runs their code, and is no sandbox.

    The answers are built side by side, and then run one at a time, each in a process of its own.
    After an interrupt, it returns the results that it has.

    Args:
        problem: A file with `Model`, `get_inputs` and `get_init_inputs`, or a folder of them.
        answers: Files with `ModelNew`, or folders of them.
        timeout: The seconds that one answer has for its build, and again for its run.
        memory: The GiB of host memory that one answer may take. Defaults to half the machine's.
        output: A JSON file, which is written anew after each answer.
        torch_loader: Build with torch's own `load_inline`, which takes many times as long.

    The other options are those of `compare`.
    """
    from tqdm import tqdm

    Tolerances(rtol, atol)
    if memory is None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**31
    for name, value in (("timeout", timeout), ("memory", memory)):
        if not (isinstance(value, numbers.Real) and float(value) > 0):
            raise UnsupportedInput(f"{name} is {value!r}; accepted: a number above 0")
    found = pairs(problem, [answers] if isinstance(answers, str | os.PathLike) else answers)
    tasks = [Task(str(x), str(y), backward, strict, rtol, atol, torch_loader) for x, y in found]
    read = [path for pair in found for path in pair]
    file = None if output is None else _checked_output(output, read)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    results: dict[str, Result] = {}

    def so_far() -> Evaluation:
        judged = tuple(results[x.answer] for x in tasks if x.answer in results)
        return Evaluation(judged, tuple(x.answer for x in tasks if x.answer not in results), device)

    work = {"tasks": tasks, "seconds": float(timeout), "bytes": float(memory) * 2**30}
    with (
        contextlib.suppress(KeyboardInterrupt),
        tqdm(desc="built", total=len(tasks), unit="answer", leave=False) as built,
        tqdm(desc="judged", total=len(tasks), unit="answer", leave=False) as judged,
        contextlib.closing(_events(work)) as events,
    ):
        for event in events:
            built.update("built" in event)
            if event["result"]:
                results[event["result"]["answer"]] = Result.from_json(event["result"])
                judged.update()
                if file:
                    _write(file, so_far())
    return so_far()


def _events(work: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
    """Yields what the server reports. Closing its input ends it, and all of the answers."""
    with subprocess.Popen(
        [sys.executable, "-m", "vortex_kernels.evaluation.server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # torch then looks for a GPU without starting CUDA.
        env=lookup.environment(PYTORCH_NVML_BASED_CUDA_CHECK="1"),
        start_new_session=True,
        text=True,
    ) as server:
        assert server.stdin and server.stdout
        try:
            print(json.dumps(work), file=server.stdin, flush=True)
            yield from map(json.loads, server.stdout)
        finally:
            server.stdin.close()
            server.wait()
    if server.returncode:
        raise RuntimeError(f"the process that runs the answers ended with {server.returncode}")


def _checked_output(output: StrPath, inputs: list[Path]) -> Path:
    file = Path(output).expanduser().resolve()
    if file.is_dir() or not os.access(file.parent, os.W_OK) or file in map(Path.resolve, inputs):
        raise UnsupportedInput(
            f"output is {file}; accepted: a file to write, and none that is read"
        )
    return file


def _write(file: Path, evaluation: Evaluation) -> None:
    """Replaces the file by one rename, so that it is whole whenever the run ends."""
    staging = file.with_name(f".{file.name}.{os.getpid()}")
    staging.write_text(json.dumps(evaluation.to_json(), indent=2) + "\n", encoding="utf-8")
    staging.replace(file)
