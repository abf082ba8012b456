"""The backward pass in plain PyTorch, for all that no backward kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vortex_kernels.ops.attention.layout import batched, four_axes
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference import dropout, forward
from vortex_kernels.ops.attention.reference.variant import Applied
from vortex_kernels.ops.attention.tensors import Longest, Tensors, sizes_of

_SCORES_AT_ONCE = 2**25
_ROWS_IN_A_WINDOW = 1024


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
        """Autograd gives None for a result that was not used."""
        return cls(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)


def gradients(
    longest: Longest | None,
    options: Options,
    sink_gradient: bool,
    tensors: Tensors,
    results: Results,
    grad_mask: torch.Tensor | None,
) -> Sequence[torch.Tensor | None]:
    """Returns dq, dk, dv and the gradient of the sinks, and adds to that of the mask.

    Packed sequences are taken one at a time, which reads their offsets on the host.
    """
    options.refuse_all_but(forward.FEATURES, "the backward pass")
    q = tensors.q
    dq, dk, dv = (torch.zeros_like(x, dtype=forward.wide_dtype(x)) for x in tensors[:3])
    grad_sinks = dq.new_zeros(q.shape[1]) if sink_gradient else None
    sums = Tensors(dq, dk, dv, grad_mask, grad_sinks)
    add = torch.autocast(q.device.type, enabled=False)(_add_gradients)
    if q.dim() == 4:
        add(sums, tensors, options, results.grad_out, results.grad_lse)
        return dq, dk, dv, grad_sinks
    for index, (rows, keys) in enumerate(forward.sequences(tensors, sizes_of(tensors, longest))):
        lengths = (slice(span.stop - span.start) for span in (rows, keys))
        part = slice(index, index + 1), slice(None), *lengths
        own = (_of_sequence(x, rows, keys, part) for x in (sums, tensors))
        grad_lse = None if results.grad_lse is None else batched(results.grad_lse[rows], 3)
        add(*own, options, batched(results.grad_out[rows]), grad_lse, index)
    return dq, dk, dv, grad_sinks


def _of_sequence(tensors: Tensors, rows: slice, keys: slice, part: Sequence[slice]) -> Tensors:
    q, k, v = map(batched, (tensors.q[rows], tensors.k[keys], tensors.v[keys]))
    slopes = forward.slopes_of(tensors.alibi_slopes, part[0].start)
    return tensors._replace(q=q, k=k, v=v, mask=part_of(tensors.mask, part), alibi_slopes=slopes)


def _add_gradients(
    sums: Tensors,
    tensors: Tensors,
    options: Options,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    sequence: int = 0,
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
        mask = part_of(tensors.mask, part)
        forward.apply_masks(logits, mask, tensors.alibi_slopes, centre - first, options)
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
    """In full precision, also where torch is set to multiply fp32 as TF32."""
    if left.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return (left.double() @ right.double()).to(left.dtype)
    return left @ right


def part_of(mask: torch.Tensor | None, part: Sequence[slice]) -> torch.Tensor | None:
    """A view on four axes, whole along those that broadcast."""
    if mask is None:
        return None
    mask = four_axes(mask)
    return mask[tuple(slice(None) if n == 1 else s for n, s in zip(mask.shape, part, strict=False))]
