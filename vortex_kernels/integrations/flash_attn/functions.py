"""The functions without a cache. With `return_attn_probs`, each gives `(output, lse, empty)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import longest, renamed, switch
from vortex_kernels.integrations.flash_attn.options import NAMES, request_of
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import TOKENS_FIRST, Packed, Paged, Tensors
from vortex_kernels.ops.checks import check_rank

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
    lse = switch("return_attn_probs", return_attn_probs)
    request = request_of(softmax_scale, causal, window_size, softcap, lse, dropout_p, deterministic)
    tensors = (
        Tensors(q, k, v) if alibi_slopes is None else Tensors(q, k, v, alibi_slopes=alibi_slopes)
    )
    try:
        result = backend.run(tensors, request, TOKENS_FIRST)
    except UnsupportedInput as error:
        raise renamed(error, NAMES) from None
    return (*result, q.new_empty(0)) if return_attn_probs else result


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
    lse = switch("return_attn_probs", return_attn_probs)
    request = request_of(softmax_scale, causal, window_size, softcap, lse, dropout_p, deterministic)
    tensors = Tensors(q, k, v, None, None, cu_seqlens_q, cu_seqlens_k, alibi_slopes=alibi_slopes)
    try:
        if block_table is None:
            keys = Packed(longest(max_seqlen_q, q), longest(max_seqlen_k, k))
            if request.causal and _is_an_engines_prefill(keys):
                request = request._replace(batch_invariant=True)
            result = backend.run(tensors, request, keys)
        elif dropout_p:
            raise UnsupportedInput(f"dropout_p is {dropout_p!r}; accepted with block_table: 0")
        else:
            check_rank("cu_seqlens_k", cu_seqlens_k, ("sequences + 1",))
            check_rank("v", v, ("pages", "slots", "heads", "dim"))
            lengths = cu_seqlens_k.diff()
            tensors = tensors._replace(key_starts=None, page_table=block_table, key_lengths=lengths)
            request = request._replace(deterministic=None)  # There is no backward pass to order.
            result = backend.run(tensors, request, Paged(longest(max_seqlen_q, q)))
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


def _is_an_engines_prefill(keys: Packed) -> bool:
    """Whether whole prompts run for inference. One kernel serves all, so no new batch compiles."""
    eager = not tracing.is_traced() and torch.is_inference_mode_enabled()
    return eager and keys.max_seqlen_q == keys.max_seqlen_k


def _parts(name: str, packed: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    count = len(name)
    check_rank(name, packed, (*outer, str(count), "heads", "dim"))
    if packed.shape[-3] != count:
        raise UnsupportedInput(
            f"{name} has shape {list(packed.shape)}; accepted: {count} on the third axis from last"
        )
    return packed.unbind(-3)
