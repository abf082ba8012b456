"""The forward pass in plain PyTorch."""

from __future__ import annotations

import itertools
import math

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.layout import compact_mask, empty_output
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference import dropout, int8
from vortex_kernels.ops.attention.reference.variant import Applied
from vortex_kernels.ops.attention.tensors import Longest, Result, Sizes, Tensors, sizes_of

FEATURES = {"left", "right", "top_left", "softcap", "dropout_p", "return_lse", "static", "portable"}
FEATURES |= {"variant"}
_SCORES_AT_ONCE = 2**24


def attend(tensors: Tensors, longest: Longest | None, options: Options, fp8: bool = True) -> Result:
    """Without `fp8`, 8-bit attention leaves P and V unrounded."""
    options.refuse_all_but(FEATURES, "the PyTorch reference")
    (q, k, v, mask, sinks, *_), sizes = tensors.with_whole_keys(), sizes_of(tensors, longest)
    out = empty_output(q, sizes.value_dim).zero_()
    lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.float32, device=q.device)
    if mask is not None:
        mask = mask.expand(sizes.batch, sizes.heads, sizes.query_len, sizes.key_len)
    attend_into = torch.autocast(q.device.type, enabled=False)(_attend_into)
    if q.dim() == 4:
        attend_into(out, lse, tensors._replace(mask=mask), options, fp8)
        return out, lse

    for i, (rows, columns) in enumerate(sequences(tensors, sizes)):
        parts = (out[rows], lse[rows], q[rows], k[columns], v[columns])
        out_i, lse_i, q_i, k_i, v_i = (part.transpose(0, 1)[None] for part in parts)
        mask_i = None if mask is None else mask[i : i + 1, :, : q_i.shape[2], : k_i.shape[2]]
        slopes = slopes_of(tensors.alibi_slopes, i)
        own = Tensors(q_i, k_i, v_i, mask_i, sinks, seed=tensors.seed, alibi_slopes=slopes)
        attend_into(out_i, lse_i, own, options, fp8, i)
    return out, lse


def sequences(tensors: Tensors, sizes: Sizes) -> list[tuple[slice, slice]]:
    """The queries and the keys of each, in packed inputs."""
    masked = tensors.mask is not None
    queries = _spans("q", tensors.query_starts, len(tensors.q), sizes.query_len if masked else None)
    keys = _spans("k", tensors.key_starts, len(tensors.k), sizes.key_len if masked else None)
    return list(zip(queries, keys, strict=True))


def wide_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def slopes_of(slopes: torch.Tensor | None, sequence: int) -> torch.Tensor | None:
    return slopes if slopes is None or slopes.dim() == 1 else slopes[sequence]


def apply_masks(
    logits: torch.Tensor,
    mask: torch.Tensor | None,
    alibi_slopes: torch.Tensor | None,
    centre: int,
    options: Options,
) -> None:
    """In place. `centre` is the column on the diagonal in the first row."""
    if mask is not None and mask.dtype == torch.bool:
        logits.masked_fill_(~mask, -math.inf)
    elif mask is not None:
        logits.add_(mask).masked_fill_(mask == -math.inf, -math.inf)
    rows, columns = logits.shape[2:]
    centres = torch.arange(centre, centre + rows, device=logits.device)
    ahead = torch.arange(columns, device=logits.device) - centres[:, None]
    if alibi_slopes is not None:
        logits.sub_(alibi_slopes[..., None, None].to(logits.dtype) * ahead.abs())
    farthest = abs(centre) + rows + columns  # A bound may be past 64 bits.
    if options.right is not None:
        logits.masked_fill_(ahead > min(options.right, farthest), -math.inf)
    if options.left is not None:
        logits.masked_fill_(ahead < -min(options.left, farthest), -math.inf)


def weights_and_lse(logits: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A softmax that gives zeros, not NaN, where every logit is -inf."""
    lse = logits.logsumexp(axis)
    return logits.softmax(axis).masked_fill((lse == -math.inf).unsqueeze(axis), 0), lse


def _attend_into(
    out: torch.Tensor,
    lse: torch.Tensor,
    tensors: Tensors,
    options: Options,
    fp8: bool,
    sequence: int = 0,
) -> None:
    q, k, v, mask, sinks, *_ = tensors
    if lse.numel() == 0:
        return
    batch, heads, query_len = lse.shape
    key_len = k.shape[2]
    wide = wide_dtype(q)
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
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    step = max(1, _SCORES_AT_ONCE // (batch * heads * max(1, key_len)))
    for start in range(0, query_len, step):
        rows = slice(start, start + step)
        if rounded is None:
            logits, offset = q[:, :, rows] @ k.mT * options.scale, q.new_zeros(1)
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
        own_mask = None if mask is None else mask[:, :, rows]
        apply_masks(logits, own_mask, tensors.alibi_slopes, centre, options)
        if rounded is not None and fp8:
            logits = int8.round_logits(logits)
        if sinks is not None:
            column = (sinks.to(wide)[:, None, None] - offset).expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, column], -1)
        weights, total = weights_and_lse(logits, -1)
        lse[:, :, rows] = total + offset[..., 0]
        weights = weights[..., :key_len]
        drop = dropout.draw(weights, tensors.seed, options.dropout_p, (sequence, start, 0))
        out[:, :, rows] = drop(weights) @ v


def _live_keys(k: torch.Tensor, mask: torch.Tensor | None, band: range) -> torch.Tensor:
    """`[B, Hkv, Sk]`: in the band, and shown by the mask to some query of that K/V head."""
    live = torch.zeros(k.shape[:3], dtype=torch.bool, device=k.device)
    live[:, :, band.start : band.stop] = True
    if mask is None:
        return live
    mask = compact_mask(mask)
    shown = (mask if mask.dtype == torch.bool else mask != -math.inf).any(2)
    return live & shown.unflatten(1, (min(k.shape[1], shown.shape[1]), -1)).any(2)


def spans_between(offsets: list[int], tokens: int, name: str) -> list[slice]:
    """The tokens of each packed sequence. `name` is the argument that gave the offsets."""
    if offsets[0] < 0 or offsets != sorted(offsets) or offsets[-1] > tokens:
        raise UnsupportedInput(f"{name} must rise, between 0 and the {tokens} tokens")
    return [slice(begin, end) for begin, end in itertools.pairwise(offsets)]


def _spans(side: str, starts: torch.Tensor | None, tokens: int, longest: int | None) -> list[slice]:
    offsets = [0, tokens] if starts is None else starts.tolist()
    spans = spans_between(offsets, tokens, f"cu_seqlens_{side}")
    if longest is not None and any(span.stop - span.start > longest for span in spans):
        raise UnsupportedInput(f"with a mask, no sequence may be longer than max_seqlen_{side}")
    return spans
