"""Runs a call of `select_keys`."""

from __future__ import annotations

import functools

import torch

from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout, limits
from vortex_kernels.ops.attention.call.indexer import Selection
from vortex_kernels.ops.attention.kernels.indexer import MOST_KEYS, Indexer
from vortex_kernels.ops.attention.reference import indexer


def select(call: Selection) -> torch.Tensor:
    """Checks a call, and returns its choice of keys."""
    call.check()
    q, k = call.q, call.k
    # Past MOST_KEYS, the ranks of a single query would not fit in the scratch memory.
    if not (q.is_cuda and q.numel() and k.numel() and call.top_k and 0 < call.room <= MOST_KEYS):
        return indexer.select(call)
    call = call._replace(
        q=_aligned(q),
        k=k if k.dtype == torch.uint8 else _aligned(k),
        weights=call.weights.float() if call.weights.dtype == torch.float64 else call.weights,
        starts=layout.readable_indices(call.starts),
        ends=layout.readable_indices(call.ends),
        page_table=layout.readable_indices(call.page_table),
    )
    program = _bind(Indexer.of(call, gpus.describe(q.device)), q.device)
    return program((*call[:3], None, *call[4:]))[0]


@functools.lru_cache(maxsize=4096)
def _bind(kernel: Indexer, device: torch.device) -> shipped.Launch:
    limits.check_gpu(kernel.gpu)
    step, chosen = kernel.step_and_result()
    return shipped.bind([step], [chosen], device)


def _aligned(rows: torch.Tensor) -> torch.Tensor:
    is_aligned = layout.has_aligned_rows(rows, 16 // rows.element_size())
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)
