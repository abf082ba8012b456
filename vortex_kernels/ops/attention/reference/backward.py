"""The backward pass in plain PyTorch, for all that no backward kernel takes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.layout import batched, part_of
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.reference import dropout, forward
from vortex_kernels.ops.attention.reference.variant import Applied

_SCORES_AT_ONCE = 2**25
_ROWS_IN_A_WINDOW = 1024


def gradients(
    keys: Keys,
    options: Options,
    sink_gradient: bool,
    tensors: Tensors,
    upstream: Upstream,
    grad_mask: torch.Tensor | None = None,
) -> Sequence[torch.Tensor | None]:
    """Returns the gradients of q, k, v, the mask and the sinks. It adds to the mask's.

    Packed sequences are taken one at a time, which reads their offsets on the host.
    """
    options.refuse_all_but(forward.FEATURES, "the backward pass")
    q = tensors.q
    dq, dk, dv = (torch.zeros_like(x, dtype=forward.wide_dtype(x)) for x in tensors[:3])
    grad_sinks = dq.new_zeros(q.shape[1]) if sink_gradient else None
    sums = Tensors(dq, dk, dv, grad_mask, grad_sinks)
    add = torch.autocast(q.device.type, enabled=False)(_add_gradients)
    for span in keys.spans(tensors):
        own = (keys.part(x, span, options) for x in (sums, tensors))
        grad_lse = (
            None if upstream.grad_lse is None else batched(upstream.grad_lse[span.queries], 3)
        )
        add(*own, options, batched(upstream.grad_out[span.queries]), grad_lse, span.sequence)
    return sums[:5]


def _add_gradients(
    sums: Tensors,
    tensors: Tensors,
    options: Options,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    sequence: int,
) -> None:
    """Computes the weights again, for a bounded number of rows at a time and the keys they see."""
    if tensors.q.numel() == 0:
        return
    batch, heads, query_len, _ = tensors.q.shape
    kv_heads, key_len = tensors.k.shape[1:3]
    budget, widest = _SCORES_AT_ONCE // (batch * heads), max(1, key_len)
    if options.left is not None and options.right is not None:
        widest = min(widest, options.left + options.right + _ROWS_IN_A_WINDOW)
    step = max(1, min(budget // widest, query_len if widest >= key_len else _ROWS_IN_A_WINDOW))
    variant = options.variant and Applied(options.variant, tensors.variant, key_len)
    for start in range(0, query_len, step):
        centre = start + options.diagonal(query_len, key_len)
        first = 0 if options.left is None else max(0, centre - options.left)
        end = key_len if options.right is None else max(0, centre + step + options.right)
        rows, keys = (
            (slice(None), slice(None), slice(*ends))
            for ends in ((start, start + step), (first, end))
        )
        part = *rows, keys[2]
        q, own_grad_out = (x[rows].to(sums.q.dtype) for x in (tensors.q, grad_out))
        k, v = (x[keys].to(q.dtype).repeat_interleave(heads // kv_heads, 1) for x in tensors[1:3])
        logits, slope = _product(q, k.mT) * options.scale, q.new_full((), options.scale)
        if options.softcap is not None:
            bent = torch.tanh(logits / options.softcap)
            logits, slope = options.softcap * bent, slope * (1 - bent * bent)
        if variant:
            scores = variant.part(logits.shape, (start, first), q.device)
            logits = variant.logits(scores, logits)
        own = tensors._replace(mask=part_of(tensors.mask, part))
        forward.apply_masks(logits, own, centre - first, options)
        drop = dropout.draw(logits, tensors.seed, options.dropout_p, (sequence, start, first))
        grad_weights = drop(_product(own_grad_out, v.mT))
        if tensors.sinks is not None:
            column = tensors.sinks.to(q.dtype)[:, None, None].expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, column], -1)
            grad_weights = torch.nn.functional.pad(grad_weights, (0, 1))
        weights, _ = forward.weights_and_lse(logits, -1)
        grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
        if grad_lse is not None:
            grad_weights += grad_lse[rows][..., None]
        grad_logits = grad_weights.mul_(weights)
        if sums.sinks is not None:
            sums.sinks.add_(grad_logits[..., -1].sum((0, 2)))
        weights, grad_logits = weights[..., : k.shape[2]], grad_logits[..., : k.shape[2]]
        if k.shape[2] and (total := part_of(sums.mask, part)) is not None:
            total += grad_logits.sum_to_size(total.shape)
        if variant:
            grad_logits = variant.backward(scores, grad_logits)
        grad_scores, weights = grad_logits * slope, drop(weights)
        sums.q[rows] = _product(grad_scores, k)
        for total, left, right in ((sums.k, grad_scores, q), (sums.v, weights, own_grad_out)):
            total[keys] += _product(left.mT, right).unflatten(1, (kv_heads, -1)).sum(2)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Returns the product in full precision, also where torch is set to multiply fp32 as TF32."""
    if left.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right
