"""`select_keys` in plain PyTorch: a running top-k over blocks of logits, with no host read."""

from __future__ import annotations

import math

import torch

from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.indexer import Selection
from vortex_kernels.ops.attention.call.keys import rows

# These keep the scratch memory under 128 MB.
_KEYS_AT_ONCE, _SCORES_AT_ONCE, _RANKS_AT_ONCE = 4096, 2**22, 2**20
_UNSEEN, _LOW_BITS = torch.iinfo(torch.int64).min, 2**31 - 1


def select(call: Selection) -> torch.Tensor:
    """Returns a checked call's choice of keys."""
    (count, heads, width), table = call.q.shape, call.page_table
    chosen = call.q.new_full((count, call.top_k), -1, dtype=torch.int32)
    for name, bounds in (("starts", call.starts), ("ends", call.ends)):
        if bounds is not None:
            inside = (bounds >= 0) & (bounds <= call.room)
            checks.require(inside, f"{name} must be from 0 to the number of keys")
    if not (count and rows.count(call.k)):
        return chosen
    keys = min(_KEYS_AT_ONCE, call.room)
    scores, ranks = max(1, heads * (keys + width)), max(1, keys + call.top_k)  # For each query.
    step = max(1, min(_SCORES_AT_ONCE // scores, _RANKS_AT_ONCE // ranks))
    share = count if table is None else count // len(table)
    with torch.autocast(chosen.device.type, enabled=False):
        for sequence, first in enumerate(range(0, count, share)):
            for start in range(first, first + share, step):
                tokens = slice(start, min(start + step, first + share))
                best = _best(call, tokens, sequence)
                positions = torch.where(best == _UNSEEN, -1, _LOW_BITS - (best & _LOW_BITS))
                chosen[tokens, : best.shape[1]] = positions
    return chosen


def _best(call: Selection, tokens: slice, sequence: int) -> torch.Tensor:
    """Returns the highest ranks of some queries of one sequence, in falling order."""
    # On the CPU, a product's sums depend on the column, and in float32 that would split ties.
    q = call.q[tokens].to(torch.float32 if call.q.is_cuda else torch.float64)
    best = q.new_empty(len(q), 0, dtype=torch.int64)
    for start in range(0, call.room, _KEYS_AT_ONCE):
        positions = torch.arange(start, min(start + _KEYS_AT_ONCE, call.room), device=q.device)
        seen = positions.new_ones(len(q), len(positions), dtype=torch.bool)
        if call.starts is not None:
            seen &= positions >= call.starts[tokens, None]
        if call.ends is not None:
            seen &= positions < call.ends[tokens, None]
        places = _places(call, sequence, positions, seen)
        scores = q @ rows.read(call.k, places).to(q.dtype).T
        logits = scores.relu_().mul_(call.weights[tokens, :, None]).sum(1)
        if call.k_scale is not None:
            logits *= call.k_scale[places]
        best = torch.cat([best, _ranks(logits, positions).masked_fill_(~seen, _UNSEEN)], 1)
        best = best.topk(min(call.top_k, best.shape[1])).values
    return best


def _places(
    call: Selection, sequence: int, positions: torch.Tensor, seen: torch.Tensor
) -> rows.Places:
    if call.page_table is None:
        return rows.places(call.k, positions)
    count, slots, _ = call.k.shape
    pages = call.page_table[sequence, positions // slots]
    is_sound = ((pages >= 0) & (pages < count)) | ~seen.any(0)
    checks.require(is_sound, "page_table must hold page numbers of k, from starts to ends")
    return pages.clamp(0, count - 1), positions % slots


def _ranks(logits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Returns integers that order keys by their logit, and equal ones by who comes first."""
    # Adding zero turns -0.0 into 0.0. NaN ranks highest, as in torch.topk.
    bits = (logits.float().nan_to_num(math.inf, math.inf, -math.inf) + 0.0).view(torch.int32)
    return torch.where(bits < 0, bits ^ _LOW_BITS, bits).long() << 32 | (_LOW_BITS - positions)
