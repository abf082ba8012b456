"""Joins attention results that were computed over disjoint ranges of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call import gpus, layout, limits
from vortex_kernels.ops.attention.kernels.steps import split_keys
from vortex_kernels.ops.attention.reference.forward import weights_and_lse
from vortex_kernels.ops.shipped import shipped_module

Parts = Sequence[torch.Tensor] | torch.Tensor


def merge_attention(outputs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the `(output, lse)` of attention over the union of the parts' keys.

    Args:
        outputs: Each part's output, `[B, H, S, D]` or `[tokens, H, D]`: a sequence of them, or one
            tensor with the parts stacked on a first axis.
        lses: Each part's float32 LSE, with its output's shape less the last axis.

    Sinks count in the LSE, so give them to one part only.
    """
    if tracing.is_traced():
        parts = list(outputs), list(lses)
        for name, tensors in zip(("outputs", "lses"), parts, strict=True):
            checks.refuse_gradients({f"{name}[{i}]": x for i, x in enumerate(tensors)})
        return _operator(*parts)
    return _merge(outputs, lses)


def _merge(outputs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    _check(outputs, lses)
    first = outputs[0]
    out = layout.empty_output(first, first.shape[-1])
    if not first.is_cuda or first.numel() == 0:
        weights, lse = weights_and_lse(torch.stack(list(lses)), 0)
        parts = torch.stack(list(outputs))
        parts = parts.masked_fill((torch.stack(list(lses)) == -math.inf)[..., None], 0)
        return out.copy_((weights[..., None] * parts).sum(0)), lse.contiguous()

    limits.check_gpu(gpus.describe(first.device))
    lse = torch.empty(first.shape[:-1], dtype=torch.float32, device=first.device)
    own, rest = [out, lse, first, lses[0]], [_all_but_first(outputs), _all_but_first(lses)]
    if first.dim() == 3:
        own, rest = [x.unsqueeze(0) for x in own], [x.unsqueeze(1) for x in rest]
    run = 16 // first.element_size()
    aligned = all(layout.has_aligned_rows(tensor, run) for tensor in (out, first, rest[0]))
    constants = split_keys.merge_constants(out.dtype, first.dtype, aligned, remainders=False)
    shipped_module(split_keys.SOURCE, out.device, **constants).merge(*own, *rest)
    return out, lse


def _all_but_first(parts: Parts) -> torch.Tensor:
    if isinstance(parts, torch.Tensor):
        return parts[1:]
    if len(parts) <= 2:
        return parts[-1][None][: len(parts) - 1]
    return torch.stack(list(parts[1:]))


def _check(outputs: Parts, lses: Parts) -> None:
    for name, parts in (("outputs", outputs), ("lses", lses)):
        stacked = isinstance(parts, torch.Tensor) and parts.dim() > 0
        if not (stacked or isinstance(parts, Sequence)) or len(parts) == 0:
            raise UnsupportedInput(
                f"{name} holds no parts; accepted: a sequence of tensors, or a stacked tensor"
            )
    if len(lses) != len(outputs):
        raise UnsupportedInput(f"lses has {len(lses)} parts, but outputs has {len(outputs)}")
    named_outputs = {f"outputs[{i}]": part for i, part in enumerate(outputs)}
    named_lses = {f"lses[{i}]": part for i, part in enumerate(lses)}
    checks.check_tensors(named_outputs | named_lses)
    checks.check_same_dtype(named_outputs)
    first = outputs[0]
    floats = (torch.bfloat16, torch.float16, torch.float32)
    if first.dtype not in floats and (first.is_cuda or first.dtype != torch.float64):
        raise UnsupportedInput(
            f"outputs[0] is {first.dtype}; accepted: bfloat16, float16 or float32"
        )
    if first.dim() not in (3, 4) or max(first.shape) >= 2**31:
        raise UnsupportedInput(
            f"outputs[0] has shape {list(first.shape)}; accepted: [B, H, S, D] or [tokens, H, D], "
            "each under 2^31"
        )
    for name, part in named_outputs.items():
        if part.shape != first.shape:
            raise UnsupportedInput(
                f"{name} has shape {list(part.shape)}, but outputs[0] has {list(first.shape)}"
            )
    for name, part in named_lses.items():
        if part.dtype != torch.float32 or part.shape != first.shape[:-1]:
            raise UnsupportedInput(
                f"{name} is {part.dtype} of shape {list(part.shape)}; "
                f"accepted: float32, {list(first.shape[:-1])}"
            )
    checks.refuse_gradients(named_outputs | named_lses)


def _fake(outputs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    first = outputs[0]
    return layout.empty_output(first, first.shape[-1]), lses[0].new_empty(first.shape[:-1])


_operator = tracing.operator(
    "merge_attention", "(Tensor[] outputs, Tensor[] lses) -> (Tensor, Tensor)", _merge, _fake
)
