"""Adapters that put the operations where other code expects them."""

from vortex_kernels.integrations import transformers

__all__ = ["transformers"]
