"""FlashMLA's functions, with its signatures and conventions."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import forward_only, longest, number, switch
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention import attention_varlen, mla_decode
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import Gathered, Pair, Request, Tensors

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_NAMES = {"sinks": "attn_sink", "page_table": "block_table", "key_lengths": "cache_seqlens"}


class FlashMLASchedMeta:
    """Stands for FlashMLA's schedule. It holds nothing, so one serves calls of any shape."""


def get_mla_metadata(*arguments: Any, **keywords: Any) -> tuple[FlashMLASchedMeta, None]:
    """Returns the two arguments that `flash_mla_with_kvcache` takes for its schedule."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> Pair:
    """Returns the output `[B, Sq, H, Dv]` and the LSE `[B, H, Sq]` of decoding on MLA's cache.

    q is `[B, Sq, H, D]`, and a cache `[pages, slots, 1, D]`. With `indices` of `[B, Sq, k]` this is
    `sparse_mla`, and without them `mla_decode`.
    """
    checks.check_rank("q", q, ("batch", "queries", "heads", "dim"))
    if num_splits is not None:
        raise UnsupportedInput("num_splits is given; accepted: None, from get_mla_metadata")
    outer, fp8 = q.shape[:2], switch("is_fp8_kvcache", is_fp8_kvcache)
    scale = q.shape[3] ** -0.5 if softmax_scale is None else number(softmax_scale)
    cache, causal = _pages("k_cache", k_cache, fp8), switch("causal", causal)
    extras: Any = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    if indices is None:
        if any(x is not None for x in (attn_sink, topk_length, *extras)):
            raise UnsupportedInput(
                "attn_sink, topk_length or an extra cache is given; accepted only with indices"
            )
        inputs: Any = q.flatten(0, 1), cache, block_table, cache_seqlens
        options: Any = {"scale": scale, "value_dim": head_dim_v, "causal": causal}
        decode = functools.partial(mla_decode, *inputs, **options, return_lse=True)
        out, lse = forward_only("flash_mla_with_kvcache", _NAMES, inputs, decode)
    else:
        if causal:
            raise UnsupportedInput("causal is True; accepted with indices: False")
        extra = None
        if any(x is not None for x in extras):
            second = _pages("extra_k_cache", extra_k_cache, fp8)
            extra = second, _chosen("extra_indices_in_kvcache", second, outer, *extras[1:])
        chosen = _chosen("indices", cache, outer, indices, topk_length)
        tensors = backend.chosen_rows(q.flatten(0, 1), cache, chosen, None, attn_sink, extra)
        out, (lse, _) = _sparse("flash_mla_with_kvcache", tensors, scale, head_dim_v)
    return out.unflatten(0, outer), _positive_without_keys(lse).unflatten(0, outer).mT.contiguous()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output `[tokens, H, Dv]` of sparse prefill, the largest logits and the LSE.

    q is `[tokens, H, D]`, `kv` is `[rows, 1, D]`, and `indices` is `[tokens, 1, k]`.
    """
    checks.check_rank("q", q, ("tokens", "heads", "dim"))
    cache = _one_head("kv", kv, "rows")
    chosen = _chosen("indices", cache, (q.shape[0], 1), indices, topk_length)
    tensors = backend.chosen_rows(q, cache, chosen, None, attn_sink, None)
    out, (lse, largest) = _sparse("flash_mla_sparse_fwd", tensors, number(sm_scale), d_v)
    return out, largest, _positive_without_keys(lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> Pair:
    """Returns the output and the LSE `[tokens, H]` of `attention_varlen`, with gradients.

    `is_varlen=False` only promises that the lengths are equal, so it changes nothing.
    """
    lengths = longest(max_seqlen_qo, q), longest(max_seqlen_kv, k)
    options: Any = {"causal": switch("causal", causal), "scale": number(softmax_scale)}
    options |= {"deterministic": switch("deterministic", deterministic) or None}
    starts = cu_seqlens_qo, cu_seqlens_kv
    return attention_varlen(
        q, k, v, *starts, *lengths, return_lse=True, dropout_p=dropout_p, **options
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, head_dim_qk: int, *rest: Any, **options: Any
) -> Pair:
    """`flash_attn_varlen_func` on rows that hold q, k and v side by side."""
    q, k, v = qkv.tensor_split([head_dim_qk, 2 * head_dim_qk], -1)
    places = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *places, *rest, **options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    *rest: Any,
    **options: Any,
) -> Pair:
    """`flash_attn_varlen_func` on rows that hold k and v side by side."""
    k, v = kv.tensor_split([head_dim_qk], -1)
    places = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
    return flash_attn_varlen_func(q, k, v, *places, *rest, **options)


def _one_head(name: str, cache: Any, *axes: str) -> Tensor:
    checks.check_rank(name, cache, (*axes, "1", "dim"))
    if cache.shape[-2] != 1:
        raise UnsupportedInput(f"{name} has {cache.shape[-2]} heads; accepted: 1")
    return cache.squeeze(-2)


def _pages(name: str, cache: Any, fp8: bool) -> Tensor:
    """Returns a cache as ours take it. FlashMLA takes FP8 rows under any dtype of one byte."""
    pages = _one_head(name, cache, "pages", "slots")
    if fp8 != (pages.dtype.itemsize == 1):
        raise UnsupportedInput(f"is_fp8_kvcache is {fp8}, but {name} is {pages.dtype}")
    return pages.view(torch.uint8) if fp8 else pages


def _chosen(name: str, cache: Tensor, outer: Any, indices: Any, lengths: Tensor | None) -> Tensor:
    """Returns `[tokens, k]` indices, with -1 for those past the cache or past their `lengths`."""
    checks.check_tensors({name: indices})
    if indices.dim() != 3 or indices.shape[:2] != outer:
        raise UnsupportedInput(
            f"{name} has shape {list(indices.shape)}; accepted: [{outer[0]}, {outer[1]}, k]"
        )
    skipped = indices >= math.prod(cache.shape[:-1])
    if lengths is not None:
        checks.check_tensors({name: indices, f"the topk_length of {name}": lengths})
        if lengths.shape != outer[:1]:
            raise UnsupportedInput(
                f"the topk_length of {name} has shape {list(lengths.shape)}; accepted: [{outer[0]}]"
            )
        skipped |= torch.arange(indices.shape[2], device=indices.device) >= lengths[:, None, None]
    return indices.masked_fill(skipped, -1).flatten(0, 1)


def _sparse(function: str, tensors: Tensors, scale: float, value_dim: int) -> Pair:
    """Returns the output, and then the LSE without the sinks stacked on the largest logits."""
    request, keys = Request(scale=scale, return_lse=True), Gathered(value_dim, statistics=True)
    return forward_only(function, _NAMES, tensors, lambda: backend.run(tensors, request, keys))


def _positive_without_keys(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)
