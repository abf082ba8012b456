"""Runs a function under NVIDIA's tools, in a child process."""

from vortex_kernels.inspection.profiler import profile
from vortex_kernels.inspection.sanitizer import sanitize

__all__ = ["profile", "sanitize"]
