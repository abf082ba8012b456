"""Checks one function against another, on copies of their inputs and on poisoned memory."""

from vortex_kernels.checking.referee import Referee, Verdict
from vortex_kernels.checking.workspace import Workspace

__all__ = ["Referee", "Verdict", "Workspace"]
