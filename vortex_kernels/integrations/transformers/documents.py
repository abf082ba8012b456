"""Documents that a model has packed end to end, and describes by `cu_seq_lens_q` and `_k`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput

OFFSETS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_LONGER_ROWS = ("videoprism_text_model",)  # Their last token would pass for padding.
_CHOSEN_ACROSS = (
    "the model chose its keys across packed documents, as it does not read cu_seq_lens_q; "
    "accepted: position_ids that restart in each, with no attention_mask and use_cache=False"
)


class Documents(NamedTuple):
    """The offsets count through the rows of the batch, one after the other."""

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int | None
    most_keys: int | None

    @classmethod
    def of(
        cls,
        keywords: dict[str, Any],
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        causal: bool,
    ) -> Documents | None:
        """Returns the documents among one attention call's tokens, if its keywords give any.

        A model hands its text's offsets to all its attention layers, whatever they attend to. In a
        layer whose tokens they do not describe, all is one document.
        """
        queries: Any = keywords.get("cu_seq_lens_q")
        keys: Any = keywords.get("cu_seq_lens_k")
        if queries is None and keys is None:
            return None
        config: Any = getattr(layer, "config", None)
        if _is_tower(config) and not hasattr(layer, "gives_own_offsets"):
            return None
        if getattr(config, "model_type", None) in _LONGER_ROWS:
            raise UnsupportedInput(
                f"{config.model_type} adds a token to each row, which cu_seq_lens_q does not "
                "count; accepted: one document in each row, with no offsets"
            )
        tensors = isinstance(queries, torch.Tensor) and isinstance(keys, torch.Tensor)
        if not tensors or queries.dim() != 1 or queries.shape != keys.shape:
            raise UnsupportedInput(
                "cu_seq_lens_q and cu_seq_lens_k do not match; accepted: two tensors of "
                "[documents + 1] offsets"
            )
        (batch, _, query_len, _), key_len = query.shape, key.shape[2]
        # A single row of text may end in padding, or in the empty part of a cache.
        padded = batch == 1 and (query_len == key_len or causal)
        fits = torch.le if padded and not getattr(config, "is_encoder_decoder", False) else torch.eq
        # The offsets stay on their device, so nothing waits for it and a graph can hold this.
        described = fits(queries[-1], batch * query_len) & fits(keys[-1], batch * key_len)
        one = torch.arange(len(queries), dtype=queries.dtype, device=queries.device).sign()
        return cls(
            queries.where(described, one * (batch * query_len)),
            keys.where(described, one * (batch * key_len)),
            keywords.get("max_length_q"),
            keywords.get("max_length_k"),
        )

    def parted_by(self, other: Documents | None) -> Documents:
        """Returns the documents that also end wherever the other's do. Some may be empty."""
        if other is None:
            return self
        pairs = (self.query_starts, other.query_starts), (self.key_starts, other.key_starts)
        queries, keys = (torch.cat([x, y.to(x)]).sort().values for x, y in pairs)
        return self._replace(query_starts=queries, key_starts=keys)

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

    def check_choice(self, chosen: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> None:
        """Refuses the mask of a sparse model that has spent its choice on other documents' keys."""
        shown = chosen if chosen.dtype == torch.bool else chosen > torch.finfo(chosen.dtype).min
        is_sound = ~(shown & ~self.mask(query, key, False, None)).any()
        if torch.compiler.is_compiling():
            torch_private.assert_async(is_sound, _CHOSEN_ACROSS)
        elif not is_sound:
            raise UnsupportedInput(_CHOSEN_ACROSS)


def _is_tower(config: Any) -> bool:
    """Returns whether it configures a part of one of transformers' models that reads no text.

    An image may have as many patches as the text has tokens, so counting would not tell.
    """
    is_theirs = type(config).__module__.startswith("transformers.models.")
    return is_theirs and not hasattr(config, "vocab_size")


def _locate(rows: torch.Tensor, starts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's document, and its distance from that document's end."""
    batch, _, length, _ = rows.shape
    tokens = torch.arange(batch * length, device=rows.device).view(batch, length)
    ends = starts[1:].to(tokens)
    document = torch.searchsorted(ends, tokens, right=True)
    return document, ends[document.clamp(max=len(ends) - 1)] - tokens
