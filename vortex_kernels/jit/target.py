"""Which GPU architecture to compile for."""

from __future__ import annotations

import functools
import os
import re

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput

DEFAULT_ARCH = "sm_90a"


def checked_arch(arch: object, given_as: str = "arch") -> str:
    if not isinstance(arch, str) or not re.fullmatch(r"sm_[0-9]{2,3}[af]?", arch):
        raise UnsupportedInput(f"{given_as} is {arch!r}; accepted: a name such as sm_90a or sm_80")
    return arch


@functools.cache
def device_arch(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    # wgmma and setmaxnreg exist only in Hopper's architecture-specific target.
    return "sm_90a" if (major, minor) == (9, 0) else f"sm_{major}{minor}"


@functools.cache
def multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured on the device's current stream."""
    if torch_private.current_device() == device.index:  # Switching takes microseconds.
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()


@functools.cache
def has_gpu() -> bool:
    return torch.cuda.is_available()


def require_gpu(command: str) -> None:
    if not torch.cuda.is_available():
        raise UnsupportedInput(
            f"{command} needs a CUDA GPU, and there is none; see `vortex-kernels info`"
        )


def device_index(device: torch.device | str | int | None) -> int:
    """Returns the index of `device`, which must be a GPU here, or else of the current one."""
    if device is None:
        return torch.cuda.current_device()
    kind, index = "cuda", device
    if isinstance(device, str | torch.device):
        try:
            parsed = torch.device(device)
            kind, index = parsed.type, parsed.index
        except RuntimeError:
            kind = "unknown"
    if kind != "cuda" or (index or 0) not in range(torch.cuda.device_count()):
        raise UnsupportedInput(f"device is {device}; accepted: a CUDA GPU of this machine")
    return torch.cuda.current_device() if index is None else int(index)  # type: ignore[arg-type]


def current_arch(device: torch.device | str | int | None = None) -> str:
    """The architecture of `device` or the current GPU; with no GPU, VORTEX_ARCH or sm_90a."""
    if device is not None or has_gpu():
        return device_arch(device_index(device))
    return checked_arch(os.environ.get("VORTEX_ARCH") or DEFAULT_ARCH, "VORTEX_ARCH")
