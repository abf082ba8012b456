"""Documents that a model has packed end to end, and describes by `cu_seq_lens_q` and `_k`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput


class Documents(NamedTuple):
    """The offsets count through the rows of the batch, one after the other."""

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int | None
    most_keys: int | None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Documents | None:
        queries: Any = keywords.get("cu_seq_lens_q")
        keys: Any = keywords.get("cu_seq_lens_k")
        if queries is None and keys is None:
            return None
        tensors = isinstance(queries, torch.Tensor) and isinstance(keys, torch.Tensor)
        if not tensors or queries.dim() != 1 or queries.shape != keys.shape:
            raise UnsupportedInput(
                "cu_seq_lens_q and cu_seq_lens_k do not match; accepted: two tensors of "
                "[documents + 1] offsets"
            )
        return cls(queries, keys, keywords.get("max_length_q"), keywords.get("max_length_k"))

    def mask(
        self, query: torch.Tensor, key: torch.Tensor, causal: bool, window: tuple[int, int] | None
    ) -> torch.Tensor:
        """`[B, 1, Sq, Sk]`: the keys that each query sees, with the two aligned at their ends."""
        query_document, queries_left = _locate(query, self.query_starts)
        key_document, keys_left = _locate(key, self.key_starts)
        queries_left, keys_left = queries_left[..., None], keys_left[:, None]
        visible = query_document[..., None] == key_document[:, None]
        if causal:
            visible = visible & (keys_left >= queries_left)
        if window:
            visible = visible & (keys_left <= queries_left + window[0])
            visible = visible & (keys_left >= queries_left - window[1])
        return visible[:, None]


def _locate(rows: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's document, and its distance from that document's end."""
    batch, _, length, _ = rows.shape
    tokens = torch.arange(batch * length, device=rows.device).view(batch, length)
    ends = starts[1:].to(tokens)
    document = torch.searchsorted(ends, tokens, right=True)
    return document, ends[document.clamp(max=len(ends) - 1)] - tokens
