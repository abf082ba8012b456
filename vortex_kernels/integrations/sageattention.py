"""SageAttention 2's functions, with its argument order and defaults, on our 8-bit kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import longest, number, renamed, switch
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import TOKENS_FIRST, Packed, Request, Tensors

__all__ = ["sageattn", "sageattn_varlen"]

_NAMES = {"scale": "sm_scale", "mask": "attn_mask"}


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    smooth_k: bool = True,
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
    request = _request(is_causal, scale, smooth_k, others, with_lse, dropout_p)
    tensors = Tensors(q, k, v, attn_mask)
    return _run(tensors, request, TOKENS_FIRST if tensor_layout == "NHD" else backend.BATCHED)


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
    return _run(tensors, _request(is_causal, sm_scale, smooth_k, others), keys)


def _request(
    is_causal: Any,
    scale: Any,
    smooth_k: Any,
    others: dict[str, Any],
    return_lse: bool = False,
    dropout_p: float = 0.0,
) -> Request:
    if others:
        raise UnsupportedInput(f"our 8-bit kernel has no option {', '.join(others)}; leave it out")
    if not switch("smooth_k", smooth_k):
        raise UnsupportedInput("smooth_k is False; accepted: True, as K's mean is always taken out")
    causal: Any = "top_left" if switch("is_causal", is_causal) else False
    return Request(causal, number(scale), None, None, "int8", return_lse, False, None, dropout_p)


def _run(*call: Any) -> Any:
    try:
        return backend.run(*call)
    except UnsupportedInput as error:
        raise renamed(error, _NAMES) from None
