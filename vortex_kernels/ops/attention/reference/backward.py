"""The backward pass in plain PyTorch, for all that no fused kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vortex_kernels.ops.attention.layout import four_axes
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference import forward
from vortex_kernels.ops.attention.tensors import Tensors

_SCORES_AT_ONCE = 2**26


class Results(NamedTuple):
    """What the forward pass returned, and the gradient of each."""

    out: torch.Tensor
    lse: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None

    @classmethod
    def of(
        cls,
        out: torch.Tensor,
        lse: torch.Tensor,
        grad_out: torch.Tensor | None,
        grad_lse: torch.Tensor | None,
    ) -> Results:
        """An unused LSE must have no gradient, not zeros: any rules the fused kernels out."""
        return cls(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)


def gradients(
    tensors: Tensors,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """Computes the weights again in at least fp32, for a bounded number of rows at a time."""
    options.refuse_all_but(forward.FEATURES, "the backward pass")
    batch, heads, query_len, _ = tensors.q.shape
    kv_heads, key_len = tensors.k.shape[1:3]
    q, k, v, grad_out = (x.to(forward.wide_dtype(x)) for x in (*tensors[:3], results.grad_out))
    k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    step = max(1, _SCORES_AT_ONCE // (batch * heads * max(1, key_len)))
    for start in range(0, query_len, step):
        rows = slice(start, start + step)
        part = slice(None), slice(None), rows
        logits, slope = q[part] @ k.mT * options.scale, q.new_full((), options.scale)
        if options.softcap is not None:
            bent = torch.tanh(logits / options.softcap)
            logits, slope = options.softcap * bent, slope * (1 - bent * bent)
        forward.apply_masks(logits, part_of(tensors.mask, part), start, query_len, options)
        grad_weights = grad_out[part] @ v.mT
        if tensors.sinks is not None:
            column = tensors.sinks.to(q.dtype)[:, None, None].expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, column], -1)
            grad_weights = torch.nn.functional.pad(grad_weights, (0, 1))
        weights, _ = forward.weights_and_lse(logits, -1)
        grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
        if results.grad_lse is not None:
            grad_weights += results.grad_lse[part][..., None]
        grad_logits = grad_weights.mul_(weights)
        if grad_sinks is not None:
            grad_sinks += grad_logits[..., -1].sum((0, 2))
        weights, grad_logits = weights[..., :key_len], grad_logits[..., :key_len]
        if (total := part_of(grad_mask, part)) is not None:
            total += grad_logits.sum_to_size(total.shape)
        grad_scores = grad_logits * slope
        dq[part] = grad_scores @ k
        dk += grad_scores.mT @ q[part]
        dv += weights.mT @ grad_out[part]
    return dq, *(x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dk, dv))


def part_of(mask: torch.Tensor | None, part: Sequence[slice]) -> torch.Tensor | None:
    """A view on four axes, whole along those that broadcast."""
    if mask is None:
        return None
    mask = four_axes(mask)
    return mask[tuple(slice(None) if n == 1 else s for n, s in zip(mask.shape, part, strict=False))]
