"""SageAttention 2's functions, with its argument order and defaults, on our 8-bit kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import forward_only, longest, number, switch
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import TOKENS_FIRST, Packed, Request, Tensors

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_NAMES = {"scale": "sm_scale", "mask": "attn_mask"}
# These choose among SageAttention's ways to round. Ours is one more.
_ROUNDING = "smooth_k", "smooth_v", "pv_accum_dtype", "qk_quant_gran", "quantization_backend"


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    **others: Any,
) -> Any:
    """`attention` in 8 bits, on `[B, H, S, D]` ("HND") or `[B, S, H, D]` ("NHD").

    The last keywords are SDPA's, because this function is often put in its place. GQA is always
    inferred. With `return_lse` the result is `(output, lse)`, and the LSE is `[B, H, S]`.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise UnsupportedInput(f"tensor_layout is {tensor_layout!r}; accepted: 'HND' or 'NHD'")
    if scale is not None and sm_scale is not None:
        raise UnsupportedInput("scale and sm_scale are both given; accepted: one of them")
    scale, with_lse = sm_scale if scale is None else scale, switch("return_lse", return_lse)
    request = _request(is_causal, scale, others, with_lse, dropout_p)
    tensors = Tensors(q, k, v, attn_mask)
    return _run(tensors, request, TOKENS_FIRST if tensor_layout == "NHD" else backend.BATCHED)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    **rest: Any,
) -> Any:
    """`sageattn`, under the name of one of SageAttention's kernels. Their later options differ."""
    return sageattn(q, k, v, tensor_layout, is_causal, **rest)


sageattn_qk_int8_pv_fp8_cuda_sm90 = sageattn_qk_int8_pv_fp8_cuda
sageattn_qk_int8_pv_fp16_cuda = sageattn_qk_int8_pv_fp16_triton = sageattn_qk_int8_pv_fp8_cuda


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **others: Any,
) -> Tensor:
    """`attention_varlen` in 8 bits."""
    tensors = Tensors(q, k, v, None, None, cu_seqlens_q, cu_seqlens_k)
    keys = Packed(longest(max_seqlen_q, q), longest(max_seqlen_k, k))
    return _run(tensors, _request(is_causal, sm_scale, others), keys)


def _request(
    is_causal: Any,
    scale: Any,
    others: dict[str, Any],
    return_lse: bool = False,
    dropout_p: float = 0.0,
) -> Request:
    if unknown := [name for name in others if name not in _ROUNDING]:
        raise UnsupportedInput(f"our 8-bit kernel has no option {', '.join(unknown)}; leave it out")
    causal: Any = "top_left" if switch("is_causal", is_causal) else False
    return Request(causal, number(scale), None, None, "int8", return_lse, False, None, dropout_p)


def _run(tensors: Tensors, request: Request, keys: Any) -> Any:
    return forward_only("sageattn", _NAMES, tensors, lambda: backend.run(tensors, request, keys))
