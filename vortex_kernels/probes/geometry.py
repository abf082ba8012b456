"""The shape of the pipeline that the probes imitate."""

from __future__ import annotations

from dataclasses import dataclass

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.constants import Constant
from vortex_kernels.probes.limits import checked_integer

_MAX_WARPS = 32
_MAX_SLOTS = 7  # Each takes two of the 15 named barriers that __syncthreads leaves.
_MAX_BYTES = 2**18
_WARPS = ("loader_warps", "score_warps", "consumer_warps")
_SIZES = ("key_bytes", "value_bytes", "score_bytes")


@dataclass(frozen=True)
class Geometry:
    """A block of loader, score and consumer warps, in that order, and the slots that they share.

    A slot holds `key_bytes` of K, `value_bytes` of V, and `score_bytes` for each score thread.
    """

    loader_warps: int = 2
    score_warps: int = 4
    consumer_warps: int = 4
    slots: int = 2
    key_bytes: int = 8192
    value_bytes: int = 8192
    score_bytes: int = 64

    def __post_init__(self) -> None:
        limits = {**dict.fromkeys(_WARPS, _MAX_WARPS - 2), "slots": _MAX_SLOTS}
        for name, most in (limits | dict.fromkeys(_SIZES, _MAX_BYTES)).items():
            value = checked_integer(name, getattr(self, name), 16 if name in _SIZES else 1, most)
            if name in _SIZES and value % 16:
                raise UnsupportedInput(f"{name} is {value}; accepted: a multiple of 16")
            object.__setattr__(self, name, value)  # A NumPy integer becomes an int.
        if self.warps > _MAX_WARPS:
            raise UnsupportedInput(
                f"the roles have {self.warps} warps; accepted: {_MAX_WARPS} in all"
            )

    @property
    def warps(self) -> int:
        return self.loader_warps + self.score_warps + self.consumer_warps

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def score_range(self) -> range:
        """The indices of the score warps."""
        return range(self.loader_warps, self.loader_warps + self.score_warps)

    @property
    def consumer_range(self) -> range:
        """The indices of the consumer warps."""
        return range(self.score_range.stop, self.warps)

    @property
    def slot_bytes(self) -> int:
        return self.key_bytes + self.value_bytes + 32 * self.score_warps * self.score_bytes

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory of a handoff: the slots, their barriers, and two counters."""
        return self.slots * (self.slot_bytes + 16) + 16


DEFAULT = Geometry()


def checked_geometry(geometry: object) -> Geometry:
    if not isinstance(geometry, Geometry):
        raise UnsupportedInput(f"geometry is {geometry!r}; accepted: a probes.Geometry")
    return geometry


def role_constants(geometry: Geometry) -> dict[str, Constant]:
    return {name.upper(): getattr(geometry, name) for name in _WARPS}


def handoff_constants(geometry: Geometry) -> dict[str, Constant]:
    return {name.upper(): getattr(geometry, name) for name in (*_WARPS, "slots", *_SIZES)}
