"""Turns CUDA templates into cached, callable modules. Knows no kernel by name."""

from vortex_kernels.jit.binding.function import Launch
from vortex_kernels.jit.build.source import KERNELS_DIR
from vortex_kernels.jit.module import Module
from vortex_kernels.jit.template import Template

__all__ = ["KERNELS_DIR", "Launch", "Module", "Template"]
