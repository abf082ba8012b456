"""What a probe may be asked for, and what a GPU can run."""

from __future__ import annotations

import enum
import numbers

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target

Device = torch.device | str | int | None

# A step takes about a microsecond at most, and blocks share the SMs, so these keep a launch to
# seconds.
MAX_BLOCKS = 65_536
MAX_STEPS = 10_000_000
MAX_STEPS_IN_ALL = 1_000_000_000


class Feature(enum.Enum):
    """A name, and the first and last compute capability that have it."""

    MBARRIER = "mbarrier", 80
    INT8_MMA = "INT8 mma.sync m16n8k32", 80
    BF16 = "bf16", 80
    FP8 = "FP8", 89
    WGMMA = "wgmma", 90, 90

    def __init__(self, label: str, first: int, last: int | None = None) -> None:
        self._label, self._first, self._last = label, first, last

    def missing_on(self, arch: str) -> str | None:
        """Why `arch` cannot run it, or None if it can."""
        if self._last is not None:
            needed = f"sm_{self._last}a"
            return None if arch == needed else f"{arch} has no {self._label}, which needs {needed}"
        if capability(arch) >= self._first:
            return None
        return f"{arch} has no {self._label}, which needs sm_{self._first} or later"

    def require(self, device: torch.device) -> None:
        if reason := self.missing_on(target.device_arch(device.index)):
            raise UnsupportedInput(f"this probe cannot run on {device}: {reason}")


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def emulates_fp8_mma(arch: str) -> bool:
    """From the machine code of nvcc 13.0, in which sm_89 and sm_120 have a native instruction."""
    return 90 <= capability(arch) < 120


def checked_integer(name: str, value: object, least: int, most: int, why: str = "") -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= (number := int(value)) <= most:  # type: ignore[call-overload]
        raise UnsupportedInput(
            f"{name} is {value!r}; accepted: an integer from {least:,} to {most:,}{why}"
        )
    return number


def checked_work(
    blocks: object, name: str, steps: object, least: int = 1, weight: int = 1
) -> tuple[int, int]:
    """`weight` is how many times the usual work a step does."""
    count = checked_integer("blocks", blocks, 1, MAX_BLOCKS)
    most = min(MAX_STEPS, MAX_STEPS_IN_ALL // count) // weight
    why = f" with blocks={count}, so that the probe ends within seconds"
    return count, checked_integer(name, steps, least, most, why)


def gpu(device: Device) -> torch.device:
    """`device`, or the current GPU, with its index."""
    if device is None and not target.has_gpu():
        raise UnsupportedInput(
            "this probe needs a CUDA GPU, and there is none; "
            "probes.report() shows what the compiler knows without one"
        )
    return torch.device("cuda", target.device_index(device))


def shared_memory_limit(device: torch.device) -> int:
    """The most dynamic shared memory that one block can have."""
    properties = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
