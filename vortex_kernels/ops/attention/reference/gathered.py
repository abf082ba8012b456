"""Attention to chosen rows in plain PyTorch, a few queries at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys import rows
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.reference.forward import weights_and_lse, wide_dtype

_NUMBERS_AT_ONCE = 2**25


class _Choice(NamedTuple):
    """What some queries have chosen in one cache."""

    rows: torch.Tensor  # `[queries, k]`. A hole names any row that exists.
    holes: torch.Tensor
    keys: torch.Tensor  # `[queries, k, D]`, with zeros in the holes.


class _Chunk(NamedTuple):
    """Some queries, with their keys from both caches and their softmax."""

    tokens: slice
    choices: list[_Choice]
    q: torch.Tensor
    keys: torch.Tensor
    logits: torch.Tensor
    weights: torch.Tensor  # It has a last column for the sinks.
    lse: torch.Tensor


def attend(tensors: Tensors, keys: Gathered, options: Options) -> Result:
    """Returns a checked call's results."""
    out, lse = keys.empty_results(tensors)
    with torch.autocast(out.device.type, enabled=False):
        for chunk in _chunks(tensors, options.scale):
            out[chunk.tokens] = chunk.weights[..., :-1] @ chunk.keys[..., : keys.value_dim]
            if keys.statistics:
                lse[0, chunk.tokens] = chunk.logits.logsumexp(-1)
                lse[1, chunk.tokens] = chunk.logits.amax(-1) if chunk.logits.numel() else -math.inf
            else:
                lse[chunk.tokens] = chunk.lse
    return out, lse


def gradients(scale: float, tensors: Tensors, upstream: Upstream, needs: Tensors) -> Tensors:
    """Returns the gradients of q, and those of the caches and the sinks that are in `needs`."""
    q, wide, value_dim = tensors.q, wide_dtype(tensors.q), upstream.out.shape[-1]
    dq, grad_sinks = torch.empty_like(q), q.new_zeros(q.shape[1], dtype=wide)
    caches: Any = (tensors.k, needs.k), (tensors.extra_cache, needs.extra_cache)
    sums: Any = [x.new_zeros(x.shape, dtype=wide) if needed else None for x, needed in caches]
    with torch.autocast(q.device.type, enabled=False):
        for chunk in _chunks(tensors, scale):
            grad_out, weights = upstream.grad_out[chunk.tokens].to(wide), chunk.weights[..., :-1]
            grad_weights = grad_out @ chunk.keys[..., :value_dim].mT
            shift = (weights * grad_weights).sum(-1)
            if upstream.grad_lse is not None:
                shift -= upstream.grad_lse[chunk.tokens]
            grad_sinks -= (chunk.weights[..., -1] * shift).sum(0)
            grad_scores = weights * (grad_weights - shift[..., None]) * scale
            dq[chunk.tokens] = grad_scores @ chunk.keys
            if not (needs.k or needs.extra_cache):
                continue
            grad_keys = grad_scores.mT @ chunk.q
            grad_keys[..., :value_dim] += weights.mT @ grad_out
            each = grad_keys.split([choice.rows.shape[1] for choice in chunk.choices], 1)
            for total, choice, own in zip(sums, chunk.choices, each, strict=False):
                if total is not None and total.numel():
                    terms = own.masked_fill(choice.holes[..., None], 0).flatten(0, 1)
                    total.flatten(0, -2).index_add_(0, choice.rows.flatten(), terms)
    of_sinks = grad_sinks if needs.sinks else None
    return Tensors(dq, sums[0], None, sinks=of_sinks, extra_cache=sums[1])  # type: ignore[arg-type]


def _chunks(tensors: Tensors, scale: float) -> Iterator[_Chunk]:
    (count, heads, width), wide = tensors.q.shape, wide_dtype(tensors.q)
    sources: Any = [(tensors.k, tensors.indices, tensors.counts)]
    if tensors.extra_cache is not None:
        sources += [(tensors.extra_cache, tensors.extra_indices, None)]
    chosen = sum(indices.shape[1] for _, indices, _ in sources)
    step = max(1, _NUMBERS_AT_ONCE // ((chosen + heads + 1) * (width + heads)))
    sinks = tensors.q.new_full((heads,), -math.inf) if tensors.sinks is None else tensors.sinks
    sinks = sinks.to(wide).clamp(max=torch.finfo(wide).max)  # An infinite one takes all the weight.
    for start in range(0, count, step):
        tokens = slice(start, start + step)
        choices = [_gather(tokens, *source) for source in sources]
        keys = torch.cat([choice.keys.to(tensors.q.dtype).to(wide) for choice in choices], 1)
        holes = torch.cat([choice.holes for choice in choices], 1)
        q = tensors.q[tokens].to(wide).contiguous()
        logits = (q @ keys.mT * scale).masked_fill_(holes[:, None], -math.inf)
        with_sinks = torch.cat([logits, sinks[:, None].expand(len(q), -1, 1)], -1)
        yield _Chunk(tokens, choices, q, keys, logits, *weights_and_lse(with_sinks, -1))


def _gather(tokens: slice, cache: torch.Tensor, indices: torch.Tensor, counts: Any) -> _Choice:
    named, size = indices[tokens].long(), rows.count(cache)
    columns = torch.arange(named.shape[1], device=named.device)
    holes = named < 0
    if counts is not None:
        holes |= columns >= counts[tokens, None]
    checks.require(holes | (named < size), "an index is past the last row of its cache")
    if size == 0:
        return _Choice(named, holes, cache.new_zeros(*named.shape, rows.width(cache)))
    named = named.masked_fill(holes, 0)
    keys = rows.read(cache, rows.places(cache, named))
    return _Choice(named, holes, keys.masked_fill_(holes[..., None], 0))
