"""Attention on a sequence that is spread over the ranks of a process group."""

from vortex_kernels.integrations.distributed.api import sequence_parallel_attention

__all__ = ["sequence_parallel_attention"]
