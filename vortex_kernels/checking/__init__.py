"""Checks one function against another, on guarded copies of their inputs and on new values."""

from vortex_kernels.checking.distance import Tolerances
from vortex_kernels.checking.referee import Referee
from vortex_kernels.checking.workspace import Workspace

__all__ = ["Referee", "Tolerances", "Workspace"]
