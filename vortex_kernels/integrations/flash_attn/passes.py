"""FlashAttention's private functions, which run one pass. Ring attention is built from these."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations import passes
from vortex_kernels.integrations.adapting import longest, renamed
from vortex_kernels.integrations.flash_attn.options import NAMES, request_of
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import TOKENS_FIRST, Call, Packed, Tensors

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Returns the output, the LSE, an empty tensor, and the state that dropout's gradient needs."""
    return _forward(locals())


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: None = None,
    leftpad_k: None = None,
    seqused_k: None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:
    """Does the same for packed sequences. All of each result is written, so none needs zeros."""
    return _forward(locals())


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes `dq`, `dk` and `dv`. Returns an empty tensor in place of FlashAttention's scratch."""
    return _backward(locals())


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Does the same for packed sequences."""
    return _backward(locals())


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _forward(named: dict[str, Any]) -> tuple[Tensor, ...]:
    for name in ("return_softmax", "block_table", "leftpad_k", "seqused_k"):
        if isinstance(value := named.get(name), Tensor) or value:
            raise UnsupportedInput(f"{name} is given; the private forward functions refuse it")
    q = named["q"]
    seed = backend.new_seed(q.device) if named["dropout_p"] else q.new_zeros(1, dtype=torch.int64)
    try:
        out, lse = backend.run(*_call(named, seed))
    except UnsupportedInput as error:
        raise renamed(error, NAMES) from None
    return out, lse.T.contiguous() if q.dim() == 3 else lse, q.new_empty(0), seed.repeat(2)


def _backward(named: dict[str, Any]) -> Tensor:
    state, q = named["rng_state"], named["q"]
    if named["dropout_p"] and state is None:
        raise UnsupportedInput("rng_state is None; accepted with dropout: the forward pass's")
    call = _call(named, None if state is None else state[:1])
    call = call if q.dim() == 3 else call.heads_first()
    found = passes.gradients(call, named["out"], named["softmax_lse"], named["dout"])
    for name, gradient in zip(("dq", "dk", "dv"), found, strict=True):
        if named[name] is not None:
            named[name].copy_(gradient)
    return q.new_empty(0, dtype=torch.float32)


def _call(named: dict[str, Any], seed: Tensor | None) -> Call:
    q, k, v, chance = (named[name] for name in ("q", "k", "v", "dropout_p"))
    window = named["window_size_left"], named["window_size_right"]
    scores = named["softmax_scale"], named["causal"], window, named["softcap"]
    request = request_of(*scores, False, chance, named.get("deterministic"))
    starts = named.get("cu_seqlens_q"), named.get("cu_seqlens_k")
    tensors = Tensors(q, k, v, None, None, *starts, alibi_slopes=named["alibi_slopes"])
    keys: Any = TOKENS_FIRST
    if "cu_seqlens_q" in named:
        keys = Packed(longest(named["max_seqlen_q"], q), longest(named["max_seqlen_k"], k))
    tensors = tensors._replace(seed=seed if chance else None)
    return Call(tensors, request._replace(return_lse=True), keys)
