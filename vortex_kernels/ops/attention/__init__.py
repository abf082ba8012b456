"""Exact attention."""

from vortex_kernels.ops.attention.api import attention, attention_varlen
from vortex_kernels.ops.attention.merge import merge_attention

__all__ = ["attention", "attention_varlen", "merge_attention"]
