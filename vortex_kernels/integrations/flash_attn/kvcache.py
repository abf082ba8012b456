"""`flash_attn_with_kvcache`, as `append_to_cache` and `paged_attention`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import renamed, switch, without_gradient
from vortex_kernels.integrations.flash_attn.options import NAMES, request_of
from vortex_kernels.ops import checks, rotary
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import Call, Paged, Request, Tensors

_AXES, _PAGED, _BY_ROW = backend.TOKENS_FIRST.axes, Paged(), Paged(by_row=True)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the cache, if they are given, and attends to it. There is no gradient.

    Args:
        q: `[B, Sq, H, D]`, like k and v.
        k_cache: `[rows, slots, Hkv, D]`, with a row for each sequence, or pages for `block_table`.
        rotary_cos: `[positions, rotary dim / 2]`. Each new key is turned by the row of its slot.
            So is each query under `causal` or a window, and otherwise all by that of the first key.
        cache_seqlens: The slots in use before this call, left padding included. None means all.
        cache_batch_idx: `[B]`: each sequence's row of the cache.
        cache_leftpad: `[B]`: each sequence's first slot.

    Returns:
        `[B, Sq, H, Dv]`, and with `return_softmax_lse` also the LSE, `[B, H, Sq]`.
    """
    inputs = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin
    if tracing.needs_gradient(inputs):
        places = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
        scores = softmax_scale, causal, window_size, softcap
        rest = rotary_interleaved, alibi_slopes, num_splits, return_softmax_lse
        arguments: Any = *inputs, *places, *scores, *rest
        with torch.no_grad():
            found = flash_attn_with_kvcache(*arguments)
        return without_gradient("flash_attn_with_kvcache", found, inputs)
    with_lse = switch("return_softmax_lse", return_softmax_lse)
    request = request_of(softmax_scale, causal, window_size, softcap, with_lse)
    if num_splits == 1:
        request = request._replace(batch_invariant=True)
    elif num_splits != 0:
        raise UnsupportedInput(
            f"num_splits is {num_splits!r}; accepted: 0, or 1 for the same bits in any batch"
        )
    checks.check_rank("q", q, _AXES)
    checks.check_rank("k_cache", k_cache, ("rows", "slots", "heads", "dim"))
    checks.check_rank("v_cache", v_cache, ("rows", "slots", "heads", "dim"))
    batch, queries = q.shape[:2]
    table = _table(block_table, cache_batch_idx, cache_leftpad, batch)
    lengths = _lengths(cache_seqlens, k_cache, table, batch)
    try:
        if k is not None or v is not None:
            k, v = _checked_new(k, v, cache_seqlens, batch)
            if rotary_cos is not None or rotary_sin is not None:
                q, k = rotary.rotate(
                    rotary.Inputs(q, k, rotary_cos, rotary_sin, lengths),  # type: ignore[arg-type]
                    switch("rotary_interleaved", rotary_interleaved),
                    bool(request.causal) or request.window is not None,
                )
            lengths = lengths + k.shape[1]
        elif rotary_cos is not None or rotary_sin is not None:
            raise UnsupportedInput("k is None; accepted with rotary_cos and rotary_sin: new keys")
        seen = _cache(q.flatten(0, 1), k_cache, v_cache, table, lengths, alibi_slopes)
        keys = _PAGED if cache_batch_idx is None else _BY_ROW
        if cache_leftpad is not None:
            seen, keys = _without_padding(seen, cache_leftpad), _PAGED
        # What is refused must not have been appended.
        attend = backend.prepare(Call(seen, request, keys))
        if k is not None and v is not None:
            cache = Call(_cache(None, k_cache, v_cache, table, lengths), Request(), _PAGED)
            backend.write(cache, k.flatten(0, 1), v.flatten(0, 1), zero_pads=False)
        out, lse = attend()
    except UnsupportedInput as error:
        by_row = {} if cache_batch_idx is None else {"page_table": "cache_batch_idx"}
        raise renamed(error, NAMES | by_row) from None
    out = out.unflatten(0, (batch, queries))
    if return_softmax_lse:
        return out, lse.unflatten(0, (batch, queries)).transpose(1, 2).contiguous()
    return out


def _cache(
    q: Any, k: Tensor, v: Tensor, table: Any, lengths: Tensor, slopes: Any = None
) -> Tensors:
    return Tensors(q, k, v, alibi_slopes=slopes, page_table=table, key_lengths=lengths)


def _per_sequence(name: str, x: Any, batch: int) -> Tensor:
    checks.check_rank(name, x, ("batch",))
    if x.shape[0] != batch or x.dtype not in (torch.int32, torch.int64):
        raise UnsupportedInput(
            f"{name} is {x.dtype} of shape {list(x.shape)}; accepted: int32 or int64, [{batch}]"
        )
    return x


def _table(block_table: Any, rows: Any, padding: Any, batch: int) -> Tensor | None:
    """A row of a cache without pages is one large page."""
    if block_table is None:
        return None if rows is None else _per_sequence("cache_batch_idx", rows, batch)[:, None]
    if rows is not None or padding is not None:
        raise UnsupportedInput(
            "block_table is given; accepted with it: None for cache_batch_idx and cache_leftpad"
        )
    checks.check_rank("block_table", block_table, ("batch", "most pages"))
    return block_table


def _lengths(cache_seqlens: Any, k_cache: Tensor, table: Tensor | None, batch: int) -> Tensor:
    if cache_seqlens is not None and not isinstance(cache_seqlens, numbers.Integral):
        return _per_sequence("cache_seqlens", cache_seqlens, batch)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    length: Any = room if cache_seqlens is None else cache_seqlens
    if not 0 <= length <= room:
        raise UnsupportedInput(f"cache_seqlens is {length}; accepted: from 0 to {room} slots")
    return torch.full((batch,), length, dtype=torch.int32, device=k_cache.device)


def _checked_new(k: Any, v: Any, cache_seqlens: Any, batch: int) -> tuple[Tensor, Tensor]:
    checks.check_rank("k", k, _AXES)
    checks.check_rank("v", v, _AXES)
    if k.shape[0] != batch or v.shape[:2] != k.shape[:2]:
        raise UnsupportedInput(
            f"k has shape {list(k.shape)} and v {list(v.shape)}; "
            f"accepted: q's batch of {batch}, and as many tokens in both"
        )
    if cache_seqlens is None:
        raise UnsupportedInput("cache_seqlens is None; accepted with k and v: where they go")
    return k, v


def _without_padding(cache: Tensors, padding: Any) -> Tensors:
    """The same memory as pages of one slot, with a table that starts after each row's padding."""
    assert cache.key_lengths is not None
    lengths, slots = cache.key_lengths, cache.k.shape[1]
    padding = _per_sequence("cache_leftpad", padding, len(lengths))
    k, v = _as_slots("k_cache", cache.k), _as_slots("v_cache", cache.v)
    rows = cache.page_table
    if rows is None:
        rows = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)[:, None]
    checks.check_tensors({"cache_seqlens": lengths, "cache_leftpad": padding, "page_table": rows})
    places = padding[:, None] + torch.arange(slots, dtype=torch.int32, device=lengths.device)
    # Outside its own row a sequence has no page, so a bad length is refused and reads no other's.
    table = places.add(rows, alpha=slots).masked_fill(places != places % slots, -1)
    return cache._replace(k=k, v=v, page_table=table, key_lengths=lengths - padding)


def _as_slots(name: str, cache: Tensor) -> Tensor:
    if min(cache.shape[:2]) > 1 and cache.stride(0) != cache.shape[1] * cache.stride(1):
        raise UnsupportedInput(
            f"{name} has shape {list(cache.shape)} and strides {cache.stride()}; "
            "accepted with cache_leftpad: rows that follow each other in memory"
        )
    return cache.flatten(0, 1)[:, None]
