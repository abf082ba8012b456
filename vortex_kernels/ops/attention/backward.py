"""The gradients of exact attention: by torch's fused kernels where one fits, or else by formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention import dispatch, fused_backward, reference
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths, Sizes, check
from vortex_kernels.ops.attention.layout import batched
from vortex_kernels.ops.attention.options import Options, parse
from vortex_kernels.ops.plans import signature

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


def precision_for(precision: object) -> object:
    """The one to run where a gradient is needed."""
    if precision == "int8":
        raise UnsupportedInput(
            "precision is 'int8', which has no gradient, and an input requires one; "
            "accepted: 'exact' or 'auto', or a call under torch.no_grad()"
        )
    return "exact" if precision == "auto" else precision


def gradients(
    inputs: Inputs,
    given: tuple[Any, ...],
    max_lengths: MaxLengths,
    results: Results,
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Of each input, or None where it is not wanted."""
    tensors = *inputs, results.out, results.grad_out, results.grad_lse
    key = given, max_lengths, *wanted, *[None if x is None else signature(x) for x in tensors]
    if (plan := dispatch.recall(key)) is None:
        sizes = check(inputs, max_lengths)
        options, fused = parse(sizes.head_dim, *given), None
        if inputs.q.dim() == 4 and not any(wanted[3:]) and results.grad_lse is None:
            fused = fused_backward.choose(inputs, options, results.out, results.grad_out)
        plan = dispatch.remember(key, (sizes, options, fused))
    sizes, options, fused = plan
    found = (
        fused(inputs, *results[:3]) if fused else _of_any(inputs, sizes, options, results, wanted)
    )
    return [found[i] if want else None for i, want in enumerate(wanted)]


def _of_any(
    inputs: Inputs, sizes: Sizes, options: Options, results: Results, wanted: Sequence[bool]
) -> Sequence[torch.Tensor | None]:
    whole = inputs.with_whole_keys()
    # A mask and sinks are shared between sequences, so their gradients are sums.
    sums = [
        torch.zeros_like(x, dtype=reference.wide_dtype(x)) if x is not None and want else None
        for x, want in zip(inputs[3:5], wanted[3:5], strict=True)
    ]
    with torch.autocast(inputs.q.device.type, enabled=False):
        if inputs.q.dim() == 4:
            dq, dk, dv = _of_batch(whole, options, results, *sums)
        else:
            dq, dk, dv = _of_packed(whole, sizes, options, results, *sums)
    own = inputs.k.shape[-1]
    rope = None if inputs.k_rope is None else dk[..., own:].sum(1, keepdim=True)
    return dq, dk[..., :own], dv, *sums, None, None, rope


def _of_packed(
    inputs: Inputs,
    sizes: Sizes,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """One sequence at a time, which reads the offsets on the host."""
    totals = [torch.zeros_like(x) for x in inputs[:3]]
    for index, (rows, keys) in enumerate(reference.sequences(inputs, sizes)):
        spans = rows, keys, keys
        q, k, v = (batched(x[span]) for x, span in zip(inputs[:3], spans, strict=True))
        out, lse, grad_out, grad_lse = results
        own = Results(
            batched(out[rows]),
            batched(lse[rows], 3),
            batched(grad_out[rows]),
            None if grad_lse is None else batched(grad_lse[rows], 3),
        )
        part = slice(index, index + 1), slice(None), slice(q.shape[2]), slice(k.shape[2])
        mask, own_grad_mask = (_part_of(x, part) for x in (inputs.mask, grad_mask))
        found = _of_batch(
            Inputs(q, k, v, mask, inputs.sinks), options, own, own_grad_mask, grad_sinks
        )
        for total, span, gradient in zip(totals, spans, found, strict=True):
            batched(total[span]).copy_(gradient)
    return totals


def _part_of(mask: torch.Tensor | None, part: Sequence[slice]) -> torch.Tensor | None:
    """A view on four axes, whole along those that broadcast."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[tuple(slice(None) if n == 1 else s for n, s in zip(mask.shape, part, strict=False))]


def _of_batch(
    inputs: Inputs,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """The gradients of q, k and v. Those of the mask and the sinks are added to."""
    if inputs.q.numel() == 0:
        return [torch.zeros_like(x) for x in inputs[:3]]
    if grad_mask is None and grad_sinks is None and results.grad_lse is None:
        fused = fused_backward.choose(inputs, options, results.out, results.grad_out)
        if fused:
            return fused(inputs, *results[:3])
    return _by_formula(inputs, options, results, grad_mask, grad_sinks)


def _by_formula(
    inputs: Inputs,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """Computes the weights again in at least fp32, for a bounded number of rows at a time."""
    batch, heads, query_len, _ = inputs.q.shape
    kv_heads, key_len = inputs.k.shape[1:3]
    q, k, v, grad_out = (x.to(reference.wide_dtype(x)) for x in (*inputs[:3], results.grad_out))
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
        reference.apply_masks(logits, _part_of(inputs.mask, part), start, query_len, options)
        grad_weights = grad_out[part] @ v.mT
        if inputs.sinks is not None:
            column = inputs.sinks.to(q.dtype)[:, None, None].expand(*logits.shape[:3], 1)
            logits = torch.cat([logits, column], -1)
            grad_weights = torch.nn.functional.pad(grad_weights, (0, 1))
        weights, _ = reference.weights_and_lse(logits, -1)
        grad_weights -= (weights * grad_weights).sum(-1, keepdim=True)
        if results.grad_lse is not None:
            grad_weights += results.grad_lse[part][..., None]
        grad_logits = grad_weights.mul_(weights)
        if grad_sinks is not None:
            grad_sinks += grad_logits[..., -1].sum((0, 2))
        weights, grad_logits = weights[..., :key_len], grad_logits[..., :key_len]
        if (total := _part_of(grad_mask, part)) is not None:
            total += grad_logits.sum_to_size(total.shape)
        grad_scores = grad_logits * slope
        dq[part] = grad_scores @ k
        dk += grad_scores.mT @ q[part]
        dv += weights.mT @ grad_out[part]
    return dq, *(x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dk, dv))
