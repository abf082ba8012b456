"""The forward pass of transformers' sparse MLA layers, on `select_keys` and `sparse_mla`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention import select_keys, sparse_mla

Rotary = Callable[..., tuple[Tensor, Tensor]]


class Family(NamedTuple):
    """All in which the supported models differ."""

    rotary: Rotary
    indexer_rotary: Rotary
    shares_indices: bool  # A layer returns its indices, and one with no indexer takes the last.


def attend(
    family: Family,
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Any, ...]:
    """Returns what the layer's own `forward` does. The mask is `[batch, keys]`, with 0 for padding.

    A cache gets the latent rows for its keys, and the indexer's keys for its values.
    """
    if layer.training and layer.attention_dropout:
        raise UnsupportedInput(f"attention_dropout is {layer.attention_dropout}; accepted: 0")
    x, indexer, rank = hidden_states, layer.indexer, layer.kv_lora_rank
    low_rank_q = layer.q_a_layernorm(layer.q_a_proj(x))
    q = layer.q_b_proj(low_rank_q).unflatten(-1, (-1, layer.qk_head_dim))
    q_nope, q_rope = q.tensor_split([layer.qk_nope_head_dim], -1)
    latent, k_rope = layer.kv_a_proj_with_mqa(x)[:, :, None].tensor_split([rank], -1)
    q_rope, k_rope = family.rotary(q_rope, k_rope, *position_embeddings, unsqueeze_dim=2)
    rows = torch.cat([layer.kv_a_layernorm(latent), k_rope], -1).to(q.dtype).transpose(1, 2)
    index_k = rows[..., :0].detach()
    if indexer is not None:
        index_q, index_k, weights = _index(family, indexer, x, low_rank_q, position_embeddings)

    cache = keywords.get("cache", keywords.get("past_key_values"))
    slots = torch.arange(x.shape[1], device=x.device)
    if cache is not None:
        if not hasattr(cache, "layers"):
            raise UnsupportedInput(
                f"the cache is a {type(cache).__name__}; accepted: a dynamic or a static one"
            )
        slots = slots + cache.get_seq_length(layer.layer_idx)
        rows, index_k = cache.update(rows, index_k, layer.layer_idx)
    if indexer is None:
        indices = keywords["prev_topk_indices"]
    else:
        marks_documents = attention_mask is None and cache is None
        positions = keywords.get("position_ids") if marks_documents else None
        firsts = _first_slots(slots, len(x), keywords.get("cu_seq_lens_q"), positions)
        scored = index_q.flatten(0, 1), index_k[:, 0], weights.flatten(0, 1), indexer.index_topk
        indices = _choose(*scored, firsts, slots.expand_as(firsts), attention_mask)

    # The identity gives the matrix of a quantised or adapted projection too.
    up = layer.kv_b_proj(torch.eye(rank, dtype=x.dtype, device=x.device))
    k_up, v_up = up.unflatten(1, (q.shape[2], -1)).tensor_split([layer.qk_nope_head_dim], -1)
    q = torch.cat([torch.einsum("bshn,rhn->bshr", q_nope, k_up), q_rope.to(q.dtype)], -1)
    out = sparse_mla(
        q.flatten(0, 1), rows.flatten(0, 2), indices, scale=layer.scaling, value_dim=rank
    )
    out = layer.o_proj(torch.einsum("thr,rhv->thv", out, v_up).reshape(*x.shape[:2], -1))
    return (out, None, indices) if family.shares_indices else (out, None)


@torch.no_grad()
def _index(
    family: Family, indexer: Any, x: Tensor, low_rank_q: Tensor, angles: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the indexer's q, its keys as `[batch, 1, tokens, D]`, and the heads' weights."""
    q = indexer.wq_b(low_rank_q).unflatten(-1, (-1, indexer.head_dim))
    k, rope = indexer.k_norm(indexer.wk(x))[:, :, None].to(q.dtype), indexer.qk_rope_head_dim
    q[..., :rope], k[..., :rope] = family.indexer_rotary(
        q[..., :rope], k[..., :rope], *angles, unsqueeze_dim=2
    )
    # The model's two constant factors are left out, as they do not change the order.
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
    return q, k.transpose(1, 2), weights


def _first_slots(slots: Tensor, batch: int, offsets: Any, positions: Any) -> Tensor:
    """Returns `[batch, tokens]`: where in its row each token's document begins."""
    if offsets is not None:
        checks.require(slots[:1] == 0, "cu_seq_lens_q is given; accepted with it: an empty cache")
        tokens = torch.arange(batch * len(slots), device=slots.device).view(batch, -1)
        offsets = offsets.to(tokens)
        documents = torch.searchsorted(offsets, tokens, right=True) - 1
        return (offsets[documents.clamp(min=0)] - tokens[:, :1]).clamp(min=0)
    if positions is None:
        return slots.new_zeros(batch, len(slots))
    restarts = positions.diff(prepend=positions[:, :1]) != 1
    return (restarts * slots).cummax(1).values.expand(batch, -1)


def _choose(
    q: Tensor, k: Tensor, weights: Tensor, top_k: int, firsts: Tensor, lasts: Tensor, mask: Any
) -> Tensor:
    """Returns each token's keys, counted through the batch. k is `[batch, keys, D]`."""
    (batch, length, _), starts, ends = k.shape, firsts, lasts + 1
    sequences = torch.arange(batch, device=k.device)[:, None]
    if mask is not None:  # Padding may lie anywhere, so the real keys move to the front.
        real = torch.nn.functional.pad(mask.to(k.device) != 0, (0, length - mask.shape[1]))
        order = (~real).byte().argsort(dim=1, stable=True)
        before = torch.nn.functional.pad(real.cumsum(1), (1, 0))
        k, starts, ends = k[sequences, order], before.gather(1, starts), before.gather(1, ends)
    chosen = select_keys(
        q, k, weights, top_k, starts=starts.flatten(), ends=ends.flatten(), page_table=sequences
    ).view(batch, -1)
    slots = chosen if mask is None else order.int().gather(1, chosen.clamp(min=0).long())
    return torch.where(chosen < 0, -1, slots + (sequences * length).int()).view(len(q), top_k)
