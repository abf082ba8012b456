"""The gradients of exact attention: by torch's fused kernels where one fits, or else by formula."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention.gradients import fused
from vortex_kernels.ops.attention.layout import batched
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference import backward as by_formula
from vortex_kernels.ops.attention.reference import forward
from vortex_kernels.ops.attention.reference.backward import Results, part_of
from vortex_kernels.ops.attention.tensors import Longest, Sizes, Tensors, sizes_of

memo: dict[Hashable, fused.Backward | None] = {}


def precision_for(precision: Any) -> Any:
    """The one to run where a gradient is needed."""
    if precision == "int8":
        raise UnsupportedInput(
            "precision is 'int8', which has no gradient, and an input requires one; "
            "accepted: 'exact' or 'auto', or a call under torch.no_grad()"
        )
    return "exact" if precision == "auto" else precision


def gradients(
    tensors: Tensors,
    longest: Longest | None,
    options: Options,
    results: Results,
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Of each of the tensors, or None where it is not wanted."""
    want, whole = Tensors(*wanted), tensors.with_whole_keys()  # type: ignore[arg-type]
    # A mask and sinks are shared between sequences, so their gradients are sums.
    sums = [
        torch.zeros_like(x, dtype=forward.wide_dtype(x)) if x is not None and needed else None
        for x, needed in ((tensors.mask, want.mask), (tensors.sinks, want.sinks))
    ]
    if tensors.q.dim() == 4:
        dq, dk, dv = _of_batch(whole, options, results, *sums)
    else:
        dq, dk, dv = _of_packed(whole, sizes_of(tensors, longest), options, results, *sums)
    rope = None
    if tensors.k_rope is not None:
        dk, rope = dk.split([tensors.k.shape[-1], tensors.rope_dim], -1)
        rope = rope.sum(1, keepdim=True)
    found = Tensors(dq, dk, dv, mask=sums[0], sinks=sums[1], k_rope=rope)
    return [gradient if needed else None for gradient, needed in zip(found, wanted, strict=True)]


def _of_packed(
    tensors: Tensors,
    sizes: Sizes,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """One sequence at a time, which reads the offsets on the host."""
    totals = [torch.zeros_like(x) for x in tensors[:3]]
    for index, (rows, keys) in enumerate(forward.sequences(tensors, sizes)):
        spans = rows, keys, keys
        q, k, v = (batched(x[span]) for x, span in zip(tensors[:3], spans, strict=True))
        out, lse, grad_out, grad_lse = results
        own = Results(
            batched(out[rows]),
            batched(lse[rows], 3),
            batched(grad_out[rows]),
            None if grad_lse is None else batched(grad_lse[rows], 3),
        )
        part = slice(index, index + 1), slice(None), slice(q.shape[2]), slice(k.shape[2])
        mask, own_grad_mask = (part_of(x, part) for x in (tensors.mask, grad_mask))
        found = _of_batch(
            Tensors(q, k, v, mask, tensors.sinks), options, own, own_grad_mask, grad_sinks
        )
        for total, span, gradient in zip(totals, spans, found, strict=True):
            batched(total[span]).copy_(gradient)
    return totals


def _of_batch(
    tensors: Tensors,
    options: Options,
    results: Results,
    grad_mask: torch.Tensor | None,
    grad_sinks: torch.Tensor | None,
) -> Sequence[torch.Tensor]:
    """The gradients of q, k and v. Those of the mask and the sinks are added to."""
    if tensors.q.numel() == 0:
        return [torch.zeros_like(x) for x in tensors[:3]]
    if grad_mask is None and grad_sinks is None and results.grad_lse is None:
        laid_out = *tensors, results.out, results.grad_out
        key, _ = launcher.signature(laid_out, None, {"options": options})
        if key in memo:
            kernel = memo[key]
        else:
            kernel = plans.remember(memo, key, fused.choose(tensors, options, results))
        if kernel:
            return kernel(tensors, results)
    with torch.autocast(tensors.q.device.type, enabled=False):
        return by_formula.gradients(tensors, options, results, grad_mask, grad_sinks)
