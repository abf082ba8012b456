"""Finds the fastest of several specialisations, and remembers it."""

from vortex_kernels.jit.tuning.autotune import autotune

__all__ = ["autotune"]
