"""Judges KernelBench answers, each in a process of its own."""

from vortex_kernels.evaluation.api import evaluate

__all__ = ["evaluate"]
