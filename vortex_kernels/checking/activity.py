"""What a call does on the GPU: its kernels, and whether it keeps to its caller's stream."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private

_DELAY_CYCLES = 10**7  # About 5 ms, in which the host gets ahead of the GPU.
_WAITS = re.compile(r"cu.*(Synchronize|WaitEvent|Memcpy$)")


class Activity(NamedTuple):
    kernels: tuple[str, ...]  # In the order of their first launch.
    has_own_kernel: bool  # One of them was not launched by an operator of torch's.
    starts_early: bool  # Another stream did not wait for the work before the call.
    is_unjoined: bool  # The work after the call does not wait for another stream.


def watch(work: Callable[[], object]) -> Activity | None:
    """Runs the work between two marks on the current stream. Returns None if CUPTI is not there."""
    if torch_private.is_profiling():
        return None
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as trace:
        torch_private.spin(_DELAY_CYCLES)
        work()
        torch_private.spin(1)
        torch.cuda.synchronize()
    events: Any = trace.function_events
    on_gpu = [x for x in events if x.device_type.name == "CUDA" and not x.is_user_annotation]
    on_gpu.sort(key=lambda event: event.id)  # The ids count the host's calls.
    if len(on_gpu) < 2 or not all("spin_kernel" in on_gpu[end].name for end in (0, -1)):
        return None
    delay, *own, mark = on_gpu
    on_host = [x for x in events if x.device_type.name == "CPU"]
    torchs = {kernel.name for x in on_host if x.name.startswith("aten::") for kernel in x.kernels}
    kernels = [x.name for x in own if not x.name.startswith(("Memcpy", "Memset"))]

    aside = [x for x in own if x.device_resource_id != mark.device_resource_id]
    early = [x.id for x in aside if x.time_range.start < delay.time_range.end - 100]
    late = any(x.time_range.end > mark.time_range.start + 1 for x in aside)
    # What ran during the delay was over by the mark anyway, so there the host must have waited.
    waits = (x.id for x in on_host if _WAITS.match(x.name))
    unwaited = bool(early) and not any(max(early) < wait < mark.id for wait in waits)
    names = tuple(dict.fromkeys(map(short_name, kernels)))
    return Activity(names, bool(set(kernels) - torchs), bool(early), late or unwaited)


def short_name(kernel: str) -> str:
    """Returns a kernel's name without its result, its template's arguments and its parameters."""
    return re.split(r"[<(]", kernel.replace("(anonymous namespace)::", "").removeprefix("void "))[0]
