"""What the choice of a kernel and its tiles needs to know about a GPU."""

from __future__ import annotations

from typing import NamedTuple

import torch

from vortex_kernels.jit import target

LOWEST_CAPABILITY = 80
OLDEST = "sm_80 (A100, RTX 30 series) or newer"
# As in vortex::kMostSharedBytes. Any other GPU gets the tiles of the RTX cards, the smallest.
_SHARED_KIB = {80: 163, 90: 227, 100: 227}
_LEAST_SHARED_KIB = 99
_RESERVED_BYTES = 1024  # Each thread block takes so much more of an SM's shared memory.


class Gpu(NamedTuple):
    arch: str
    multiprocessors: int

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").rstrip("af"))

    @property
    def is_supported(self) -> bool:
        return self.capability >= LOWEST_CAPABILITY

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_fp8_mma(self) -> bool:
        """Whether `mma.sync` takes FP8. On sm_90 and sm_100, the compiler only emulates that."""
        return self.capability == 89 or self.capability // 10 == 12

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block can have."""
        return 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    def blocks_that_fit(self, shared_bytes: int) -> int:
        return (self.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


H100 = Gpu("sm_90a", 132)


def describe(device: torch.device) -> Gpu:
    return Gpu(target.device_arch(device.index), target.multiprocessors(device.index))
