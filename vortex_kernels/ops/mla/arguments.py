"""Checks the arguments of the MLA copies."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks, overlap

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_keys(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Any) -> None:
    tensors = {"k": k, "k_nope": k_nope, "k_rope": k_rope}
    with_scale = {**tensors, "scale": scale} if isinstance(scale, torch.Tensor) else tensors
    checks.check_tensors(with_scale)
    if scale is not None:
        _check_conversion(k, k_nope, k_rope, scale)
    elif k.dtype in _FP8 and k_nope.dtype in (torch.bfloat16, torch.float16):
        raise UnsupportedInput(
            f"k_nope is {k_nope.dtype}, but k is {k.dtype}; give a scale to convert it"
        )
    else:
        checks.check_same_dtype(tensors)
    checks.check_axes("k", k, "tokens", "heads", "nope + rope")
    checks.check_axes("k_nope", k_nope, "tokens", "heads", "nope")
    checks.check_axes("k_rope", k_rope, "tokens", "1", "rope")
    tokens, heads, width = k.shape
    if k_nope.shape[:2] != (tokens, heads):
        raise UnsupportedInput(
            f"k_nope has shape {list(k_nope.shape)}; accepted: [{tokens}, {heads}, nope], as in k"
        )
    checks.check_shared_rope(k_rope, tokens)
    if width != k_nope.shape[2] + k_rope.shape[2]:
        raise UnsupportedInput(
            f"k is {width} wide, but k_nope and k_rope are {k_nope.shape[2]} + {k_rope.shape[2]}"
        )
    if overlap.overlaps_itself(k):
        raise UnsupportedInput(
            f"k has strides {k.stride()}, so its elements overlap; accepted: distinct elements"
        )
    checks.refuse_gradients(with_scale)


def _check_conversion(
    k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Any
) -> None:
    if k.dtype not in _FP8:
        raise UnsupportedInput(
            f"k is {k.dtype}; accepted with a scale: float8_e4m3fn or float8_e5m2"
        )
    if k_nope.dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedInput(
            f"k_nope is {k_nope.dtype}; accepted with a scale: bfloat16 or float16"
        )
    checks.check_same_dtype({"k_nope": k_nope, "k_rope": k_rope})
    if isinstance(scale, torch.Tensor):
        if scale.dtype != torch.float32 or scale.numel() != 1:
            raise UnsupportedInput(
                f"scale is {scale.dtype} of shape {list(scale.shape)}; accepted: one float32"
            )
    elif not isinstance(scale, numbers.Real) or not 1e-37 <= scale <= 1e38:  # type: ignore[operator]
        raise UnsupportedInput(
            f"scale is {scale!r}; accepted: a number from 1e-37 to 1e38, or a tensor"
        )


def check_queries(q_nope: torch.Tensor, q_rope: torch.Tensor) -> None:
    tensors = {"q_nope": q_nope, "q_rope": q_rope}
    checks.check_tensors(tensors)
    checks.check_same_dtype(tensors)
    for name, tensor in tensors.items():
        checks.check_axes(name, tensor, "tokens", "heads", "width")
    if q_rope.shape[:2] != q_nope.shape[:2]:
        raise UnsupportedInput(
            f"q_rope has shape {list(q_rope.shape)}, but q_nope has {list(q_nope.shape)}; "
            "only the last axis may differ"
        )
    checks.refuse_gradients(tensors)


def refuse_overlap(k: torch.Tensor, inputs: dict[str, object]) -> None:
    for name, tensor in inputs.items():
        if isinstance(tensor, torch.Tensor) and overlap.overlaps(k, tensor):
            raise UnsupportedInput(f"k overlaps {name} in memory; accepted: a separate output")
