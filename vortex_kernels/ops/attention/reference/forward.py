"""The forward pass in plain PyTorch."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.layout import batched, compact_mask
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Result, Tensors
from vortex_kernels.ops.attention.reference import dropout, int8
from vortex_kernels.ops.attention.reference.variant import Applied

FEATURES = {"left", "right", "top_left", "softcap", "dropout_p", "return_lse", "static", "portable"}
FEATURES |= {"variant"}
_SCORES_AT_ONCE = 2**24


def in_pytorch(tensors: Tensors, keys: Keys, options: Options, fp8: bool = True) -> Result:
    """Returns a checked call's results. Without `fp8`, 8 bits leave P and V unrounded."""
    options.refuse_all_but(FEATURES, "the PyTorch reference")
    whole, (out, lse) = tensors.with_whole_keys(), without_keys(keys, tensors)
    attend_into = torch.autocast(out.device.type, enabled=False)(_attend_into)
    for span in keys.spans(whole):
        results = batched(out[span.queries]), batched(lse[span.queries], 3)
        part = keys.part(whole, span, options)
        if options.batch_invariant and tensors.key_lengths is not None:
            for i in range(part.q.shape[2]):
                own = (x[:, :, i : i + 1] for x in results)
                attend_into(*own, *_one_query(part, i, options), fp8, span.sequence)
        else:
            attend_into(*results, part, options, fp8, span.sequence)
    return out, lse


def _one_query(tensors: Tensors, row: int, options: Options) -> tuple[Tensors, Options]:
    """Returns a query with only the keys of its band, so that no other query shapes its sums."""
    q, k, v, mask, *_ = tensors
    centre, keys = row + options.diagonal(q.shape[2], k.shape[2]), k.shape[2]
    begin = 0 if options.left is None else max(0, centre - options.left)
    end = keys if options.right is None else max(0, min(keys, centre + options.right + 1))
    q, k, v = q[:, :, row : row + 1], k[:, :, begin:end], v[:, :, begin:end]
    bias = torch.zeros(*q.shape[:3], k.shape[2], device=q.device)
    own = tensors._replace(mask=None if mask is None else mask[row, begin:end])
    apply_masks(bias, own, centre - begin, options)
    own = own._replace(q=q.clone(), k=k.clone(), v=v.clone(), mask=bias, alibi_slopes=None)
    return own, replace(options, left=None, right=None)


def without_keys(keys: Keys, tensors: Tensors) -> Result:
    """Returns the results of queries that see no key."""
    out, lse = keys.empty_results(tensors)
    return out.zero_(), lse.fill_(-math.inf)


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def apply_masks(logits: torch.Tensor, tensors: Tensors, centre: int, options: Options) -> None:
    """Applies the mask, the slopes and the band in place. Row 0 has its diagonal at `centre`."""
    mask, slopes = tensors.mask, tensors.alibi_slopes
    if mask is not None and mask.dtype == torch.bool:
        logits.masked_fill_(~mask, -math.inf)
    elif mask is not None:
        logits.add_(mask).masked_fill_(mask == -math.inf, -math.inf)
    rows, columns = logits.shape[2:]
    centres = torch.arange(centre, centre + rows, device=logits.device)
    ahead = torch.arange(columns, device=logits.device) - centres[:, None]
    if slopes is not None:
        logits.sub_(slopes[..., None, None].to(logits.dtype) * ahead.abs())
    farthest = abs(centre) + rows + columns  # A bound may be past 64 bits.
    if options.right is not None:
        logits.masked_fill_(ahead > min(options.right, farthest), -math.inf)
    if options.left is not None:
        logits.masked_fill_(ahead < -min(options.left, farthest), -math.inf)


def weights_and_lse(logits: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the softmax and the LSE, with zeros and not NaN where every logit is -inf."""
    lse = logits.logsumexp(axis)
    return logits.softmax(axis).masked_fill((lse == -math.inf).unsqueeze(axis), 0), lse


def _attend_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    tensors: Tensors,
    options: Options,
    fp8: bool,
    sequence: int,
) -> None:
    q, k, v, mask, sinks, *_ = tensors
    if lse.numel() == 0:
        return
    batch, heads, query_len = lse.shape
    key_len = k.shape[2]
    wide, mask = wide_dtype(q), None if mask is None else mask.expand(*lse.shape, key_len)
    # The order of a product's sums follows the strides, and the result must not.
    q, k, v = (x.to(wide).contiguous() for x in (q, k, v))
    rounded = None
    variant = options.variant and Applied(options.variant, tensors.variant, key_len)
    if options.precision == "int8" and key_len > 0 and v.shape[3] > 0:
        band = options.band(query_len, key_len)
        shown = mask
        if variant:
            shown = variant.shown(variant.part((*lse.shape, key_len), (0, 0), q.device))
        rounded = int8.round_inputs(q, k, v, _live_keys(k, shown, band), band, fp8)
        v = rounded.v
    step = max(1, _SCORES_AT_ONCE // (batch * heads * max(1, key_len)))
    for start in range(0, query_len, step):
        rows = slice(start, start + step)
        if rounded is None:
            logits, offset = _by_group(q[:, :, rows], k.mT) * options.scale, q.new_zeros(1)
        else:
            # The mean's part is the same along a row, so only a cap and the LSE depend on it.
            logits = rounded.logits(rows, options.scale)
            offset = rounded.with_mean[:, :, rows] * options.scale
        if options.softcap is not None:
            logits = options.softcap * torch.tanh((logits + offset) / options.softcap)
            offset = torch.zeros_like(offset)
        if variant:
            logits = variant.logits(
                variant.part(logits.shape, (start, 0), q.device), logits + offset
            )
            offset = torch.zeros_like(offset)
        centre = start + options.diagonal(query_len, key_len)
        own = tensors._replace(mask=None if mask is None else mask[:, :, rows])
        apply_masks(logits, own, centre, options)
        if rounded is not None and fp8:
            logits = int8.round_logits(logits)
        if sinks is not None:
            column = (sinks.to(wide)[:, None, None] - offset).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, column], -1)
        weights, total = weights_and_lse(logits, -1)
        lse[:, :, rows] = total + offset[..., 0]
        weights = weights[..., :key_len]
        drop = dropout.draw(weights, tensors.seed, options.dropout_p, (sequence, start, 0))
        out[:, :, rows] = _by_group(drop(weights), v)


def _by_group(rows: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """Returns the product of each head's rows with its group's matrix, which is not repeated."""
    group = rows.shape[1] // shared.shape[1]
    product = rows.unflatten(1, (shared.shape[1], group)).flatten(2, 3) @ shared
    return product.unflatten(2, (group, rows.shape[2])).flatten(1, 2)


def _live_keys(k: torch.Tensor, mask: torch.Tensor | None, band: range) -> torch.Tensor:
    """Returns `[B, Hkv, Sk]`: the keys in the band that the mask shows to some query."""
    live = torch.zeros(k.shape[:3], dtype=torch.bool, device=k.device)
    live[:, :, band.start : band.stop] = True
    if mask is None:
        return live
    mask = compact_mask(mask)
    shown = (mask if mask.dtype == torch.bool else mask != -math.inf).any(2)
    return live & shown.unflatten(1, (min(k.shape[1], shown.shape[1]), -1)).any(2)
