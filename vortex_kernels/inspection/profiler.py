"""`profile`, which reads each kernel's counters with Nsight Compute, or else only its time."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vortex_kernels import timing
from vortex_kernels.checking.activity import short_name
from vortex_kernels.inspection import launch
from vortex_kernels.tables import Displayed, Table

_PEAK = "avg.pct_of_peak_sustained"
_METRICS = {
    "nanoseconds": "gpu__time_duration.sum",
    "memory": f"gpu__dram_throughput.{_PEAK}_elapsed",
    "tensor_cores": f"sm__pipe_tensor_cycles_active.{_PEAK}_elapsed",
    "occupancy": f"sm__warps_active.{_PEAK}_active",
    "issue": f"sm__issue_active.{_PEAK}_elapsed",
    "l1": f"l1tex__throughput.{_PEAK}_elapsed",
    "l2": f"lts__throughput.{_PEAK}_elapsed",
    "busy": f"sm__cycles_active.{_PEAK}_elapsed",
}
_OPTIONS = (
    *("--target-processes=application-only", "--profile-from-start=off", "--clock-control=none"),
    *("--csv", "--page=raw", "--print-units=base", f"--metrics={','.join(_METRICS.values())}"),
)
_BOUNDS = {
    "memory": "The memory's bandwidth bounds it, so only moving fewer bytes will help.",
    "tensor_cores": "The tensor cores bound it.",
    "issue": "Issuing instructions bounds it, so make each do more or run fewer.",
    "l1": "L1 and shared memory bound it: look for scattered accesses and bank conflicts.",
    "l2": "L2 bounds it, so reuse more in shared memory, and make accesses contiguous.",
}
_NEAR_ITS_PEAK, _LOW_OCCUPANCY, _TOO_SHORT_MS = 0.6, 0.3, 0.008
_NO_NCU = "Nsight Compute (ncu) was not found. Install it with `conda install nsight-compute`."
_NO_RIGHTS = (
    "The driver keeps the GPU's counters for administrators. Run as root, give a container "
    "--cap-add=SYS_ADMIN, or load the driver with NVreg_RestrictProfilingToAdminUsers=0."
)


class KernelProfile(NamedTuple):
    """All the launches of one kernel in a call. Shares are from 0 to 1, or None if not measured."""

    name: str
    launches: int
    ms: float
    memory: float | None = None  # Its share of the memory's peak bandwidth.
    tensor_cores: float | None = None  # The share of its time in which they work.
    occupancy: float | None = None  # Its share of the warps that an SM can hold.
    bound: str = ""


@dataclass(frozen=True, repr=False)
class Profile(Displayed):
    """What `profile` found. The `kernels` that take longest come first."""

    kernels: tuple[KernelProfile, ...]
    missing: str | None  # Why there are no counters, and the remedy.
    error: str | None  # The exception, the crash or the time limit that ended the call.

    def _parts(self) -> list[str | Table]:
        rows = [
            (x.name, x.launches, timing.duration(x.ms), *map(_percent, x[3:6]), x.bound)
            for x in self.kernels
        ]
        header = "kernel", "launches", "time", "memory", "tensor cores", "occupancy", ""
        parts: list[str | Table] = [Table(header, "<>>>>><", rows) if rows else "No kernel ran."]
        if self.missing:
            parts.append(
                f"The shares of the peaks are missing, and occupancy is a guess. {self.missing}"
            )
        return [f"The call failed: {self.error}"] if self.error else parts


def profile(function: Callable[..., Any], *inputs: Any, timeout: float = 600.0) -> Profile:
    """Measures each kernel of `function(*inputs)` in a child process, after one call to warm up.

    It uses Nsight Compute, on cold caches. Where that is missing or may not read the GPU's
    counters, it gives the kernels' times and says why there is no more.

    Args:
        timeout: The seconds after which the child is ended.
    """
    with launch.packed("profile", function, inputs, timeout) as folder:
        missing = _NO_NCU
        if program := launch.find_tool("ncu"):
            (log := folder / "log").touch()
            command = [program, *_OPTIONS, f"--log-file={str(log).replace('%', '%%')}"]
            ending = launch.run(command, folder, "marked", timeout)
            text = log.read_text("utf-8", "replace")
            if ending.timed_out or not (refusal := re.search(r"==ERROR== (.*)", text)):
                return Profile(() if ending.error else from_counters(text), None, ending.error)
            has_rights = "ERR_NVGPUCTRPERM" not in text
            missing = f"Nsight Compute says: {refusal[1]}" if has_rights else _NO_RIGHTS
        ending = launch.run([], folder, "traced", timeout)
        return Profile(
            () if ending.error else from_trace(folder / "trace.json"), missing, ending.error
        )


def from_counters(log: str) -> tuple[KernelProfile, ...]:
    """Returns the kernels in Nsight Compute's CSV."""
    table = csv.DictReader(line for line in log.splitlines() if line.startswith('"'))
    return _by_kernel(
        (row["Kernel Name"], {k: _number(row.get(metric)) for k, metric in _METRICS.items()})
        for row in table
        if row["Kernel Name"]  # One row holds the units.
    )


def from_trace(path: Path) -> tuple[KernelProfile, ...]:
    """Returns the kernels in a trace of torch's profiler."""
    events = [x for x in json.loads(path.read_bytes())["traceEvents"] if x.get("cat") == "kernel"]
    guess = "est. achieved occupancy %"
    return _by_kernel(
        (x["name"], {"nanoseconds": 1e3 * x["dur"], "occupancy": x["args"].get(guess) or None})
        for x in events
    )


def _by_kernel(launches: Iterable[tuple[str, dict[str, Any]]]) -> tuple[KernelProfile, ...]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, numbers in launches:
        groups.setdefault(name, []).append(numbers)
    found = (_summed(short_name(name), group) for name, group in groups.items())
    return tuple(sorted(found, key=lambda kernel: -kernel.ms))


def _summed(name: str, launches: Sequence[dict[str, Any]]) -> KernelProfile:
    """Returns the profile of a kernel's launches, with each share weighted by their times."""
    total = sum(each["nanoseconds"] for each in launches)
    shares = {
        key: sum(each[key] * each["nanoseconds"] for each in launches) / (100 * total or 1)
        for key in _METRICS.keys() - {"nanoseconds"}
        if all(each.get(key) is not None for each in launches)
    }
    bound = _bound(shares, total / 1e6 / len(launches)) if "memory" in shares else ""
    memory, tensor_cores, occupancy = map(shares.get, ("memory", "tensor_cores", "occupancy"))
    return KernelProfile(name, len(launches), total / 1e6, memory, tensor_cores, occupancy, bound)


def _bound(shares: dict[str, float], ms: float) -> str:
    """Returns one sentence on what keeps a kernel from being faster."""
    near = [unit for unit in _BOUNDS if shares.get(unit, 0) >= _NEAR_ITS_PEAK]
    if near:  # What passes through memory or the tensor cores keeps the others busy too.
        first = [unit for unit in near if unit in ("memory", "tensor_cores")]
        return _BOUNDS[max(first or near, key=shares.__getitem__)]
    if ms < _TOO_SHORT_MS:
        return "It is so short that starting it is most of its time."
    if shares.get("busy", 1) < _NEAR_ITS_PEAK:
        return f"The SMs are idle for {1 - shares['busy']:.0%} of its time, so launch more blocks."
    if shares.get("occupancy", 1) < _LOW_OCCUPANCY:
        return "It waits, with too few warps on each SM to hide that."
    return "It waits for loads or barriers, with no unit near its peak: keep more loads in flight."


def _number(text: str | None) -> float | None:
    return float(text.replace(",", "")) if text and text[0].isdigit() else None


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
