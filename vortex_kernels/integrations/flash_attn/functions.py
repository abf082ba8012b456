"""The functions without a cache. With `return_attn_probs`, each gives `(output, lse, empty)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import check_axes, heads_first, renamed
from vortex_kernels.integrations.flash_attn.options import NAMES, score_options, training_options
from vortex_kernels.ops.attention import paged_attention
from vortex_kernels.ops.attention.api import attend
from vortex_kernels.ops.attention.tensors import Longest, Tensors

_PAGED_NAMES = NAMES | {"k_cache": "k", "v_cache": "v", "key_lengths": "cu_seqlens_k"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`attention` on `[B, S, H, D]` tensors. The LSE is `[B, H, S]`."""
    given = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    given |= training_options(dropout_p, deterministic, return_attn_probs)
    try:
        result: Any = attend(Tensors(*heads_first(q, k, v)), None, given)
    except UnsupportedInput as error:
        raise renamed(error, NAMES) from None
    if return_attn_probs:
        return result[0].transpose(1, 2), result[1], q.new_empty(0)
    return result.transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`attention_varlen`, whose LSE is here `[H, tokens]`.

    With `block_table` it is `paged_attention`: k and v are caches of pages, and the differences
    of `cu_seqlens_k` are the lengths. There is then no dropout and no gradient.
    """
    given = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    training = training_options(dropout_p, deterministic, return_attn_probs)
    result: Any
    try:
        if block_table is None:
            tensors = Tensors(q, k, v, None, None, cu_seqlens_q, cu_seqlens_k)
            result = attend(tensors, Longest(max_seqlen_q, max_seqlen_k), given | training)
        elif dropout_p:
            raise UnsupportedInput(f"dropout_p is {dropout_p!r}; accepted with block_table: 0")
        else:
            check_axes("cu_seqlens_k", cu_seqlens_k, ("sequences + 1",))
            given |= {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
            given["return_lse"] = training["return_lse"]
            result = paged_attention(q, k, v, block_table, cu_seqlens_k.diff(), **given)
    except UnsupportedInput as error:
        raise renamed(error, NAMES if block_table is None else _PAGED_NAMES) from None
    return (result[0], result[1].T.contiguous(), q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, S, 3, H, D]`."""
    q, k, v = _parts("qkv", qkv, "batch", "tokens")
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with K and V as `[B, S, 2, Hkv, D]`."""
    k, v = _parts("kv", kv, "batch", "tokens")
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, H, D]`."""
    q, k, v = _parts("qkv", qkv, "tokens")
    given = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale
    return flash_attn_varlen_func(
        *given, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with K and V as `[tokens, 2, Hkv, D]`."""
    k, v = _parts("kv", kv, "tokens")
    given = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p
    rest = softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(*given, *rest, return_attn_probs)


def _parts(name: str, packed: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    count = len(name)
    check_axes(name, packed, (*outer, str(count), "heads", "dim"))
    if packed.shape[-3] != count:
        raise UnsupportedInput(
            f"{name} has shape {list(packed.shape)}; accepted: {count} on the third axis from last"
        )
    return packed.unbind(-3)
