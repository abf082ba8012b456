"""The torch operator of `select_keys`."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.ops.attention.call.indexer import Selection
from vortex_kernels.ops.attention.planning import indexer

_SCHEMA = (
    "(Tensor q, Tensor k, Tensor weights, SymInt top_k, Tensor? starts, Tensor? ends, "
    "Tensor? k_scale, Tensor? page_table) -> Tensor"
)


@torch.no_grad()
def run(*arguments: Any) -> torch.Tensor:
    """Returns the keys chosen for the fields of a `Selection`."""
    return indexer.select(Selection(*arguments))


def _fake(q: torch.Tensor, k: Any, weights: Any, top_k: int, *others: Any) -> torch.Tensor:
    return q.new_empty(q.shape[0], top_k, dtype=torch.int32)


record = tracing.operator("select_keys", _SCHEMA, run, _fake)
