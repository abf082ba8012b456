"""What the probes' measurements share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from vortex_kernels.errors import WrongResult
from vortex_kernels.jit import target
from vortex_kernels.probes.limits import Feature
from vortex_kernels.probes.results import Measurement

SAMPLES = 7
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Probe:
    """`measure(name)` runs on the current GPU, and gives measurements whose names start so."""

    name: str
    measure: Callable[[str], Iterator[Measurement]]
    needs: Feature | None = None


def sample(launch: Callable[[], _Result]) -> list[tuple[float, _Result]]:
    """The seconds and the result of each of several launches, which run back to back.

    The first is not counted. It loads the kernel, and keeps the GPU busy while the rest are queued.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    results = []
    for event in events:
        results.append(launch())
        event.record()
    events[-1].synchronize()
    seconds = (start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events))
    return list(zip(seconds, results[1:], strict=True))


def check_equal(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong := int((found != expected.to(found.device)).sum()):
        raise WrongResult(f"{name}: {wrong} of {found.numel()} values are wrong")


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def multiprocessors() -> int:
    return target.multiprocessors(torch.cuda.current_device())


def generator() -> torch.Generator:
    """Leaves the caller's random numbers as they were."""
    return torch.Generator(current_gpu()).manual_seed(0)
