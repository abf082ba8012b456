"""Joins attention results that were computed over disjoint ranges of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import Launch
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops import checks, tracing
from vortex_kernels.ops.attention import layout
from vortex_kernels.ops.attention.reference import weights_and_lse
from vortex_kernels.ops.plans import shipped_module

MERGE_SOURCE = "attention/merge.cu"

Parts = Sequence[torch.Tensor] | torch.Tensor


def merge_attention(outputs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(output, lse)` of attention over the union of the parts' keys.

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


def merge_constants(
    out: torch.dtype, parts: torch.dtype, aligned: bool, remainders: bool
) -> dict[str, Constant]:
    run = 16 // parts.itemsize if aligned else 1
    return {"T": out, "PART_T": parts, "RUN": run, "REMAINDERS": remainders}


def prepare_merge(
    out: torch.Tensor,
    lse: torch.Tensor | None,
    first: torch.Tensor,
    first_lse: torch.Tensor,
    rest: torch.Tensor,
    rest_lses: torch.Tensor,
    *,
    remainders: bool,
) -> Launch:
    """`rest` and `rest_lses` hold all parts but the first, on one more axis.

    With `remainders`, each LSE is followed in memory by what rounding took from it.
    """
    run = 16 // first.element_size()
    aligned = all(layout.has_aligned_rows(tensor, run) for tensor in (out, first, rest))
    constants = merge_constants(out.dtype, first.dtype, aligned, remainders)
    module = shipped_module(MERGE_SOURCE, out.device, **constants)
    return module.merge.prepare(out, lse, first, first_lse, rest, rest_lses)


def _merge(outputs: Parts, lses: Parts) -> tuple[torch.Tensor, torch.Tensor]:
    _check(outputs, lses)
    first = outputs[0]
    out = layout.empty_output(first, first.shape[-1])
    if not first.is_cuda or first.numel() == 0:
        weights, lse = weights_and_lse(torch.stack(list(lses)), 0)
        parts = torch.stack(list(outputs))
        parts = parts.masked_fill((torch.stack(list(lses)) == -math.inf)[..., None], 0)
        return out.copy_((weights[..., None] * parts).sum(0)), lse.contiguous()

    lse = torch.empty(first.shape[:-1], dtype=torch.float32, device=first.device)
    tensors = [out, lse, first, lses[0], _all_but_first(outputs), _all_but_first(lses)]
    if first.dim() == 3:
        tensors = [tensor.unsqueeze(0 if i < 4 else 1) for i, tensor in enumerate(tensors)]
    prepare_merge(*tensors, remainders=False)(*(tensor.data_ptr() for tensor in tensors))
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
