"""The public attention functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import tracing
from vortex_kernels.ops.attention import dispatch, eager_gradient, operators
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: torch.Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    precision: str = "exact",
    return_lse: bool = False,
    static: bool = False,
    kernel: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT) @ v`. CUDA tensors run our kernel; CPU tensors run plain PyTorch.

    Args:
        q: `[B, H, Sq, D]` in bf16, fp16 or fp32, with any strides.
        k: `[B, Hkv, Sk, D]`, where `Hkv` divides `H`.
        v: `[B, Hkv, Sk, Dv]`.
        causal: True aligns the last query with the last key, as FlashAttention does. "top_left"
            aligns the first with the first, as SDPA does.
        scale: Defaults to `D ** -0.5`.
        mask: Broadcasts to `[B, H, Sq, Sk]`. Boolean, where False hides a key, or added to the
            scores, where only -inf does.
        window: `(left, right)`: how many keys before and after the diagonal are seen. None is
            unbounded.
        softcap: Replaces each scaled score s by `softcap * tanh(s / softcap)`, before the mask.
        sinks: `[H]`: one more logit in each head's denominator.
        precision: "exact"; "int8", which is faster on long sequences and off by a few percent; or
            "auto", which takes "int8" at the sizes where it is faster.
        return_lse: Also return the natural log of each row's denominator, float32 `[B, H, Sq]`.
        static: Bake the lengths into the kernel, at one compile for each pair of them.
        kernel: "portable" runs the kernel of other GPUs on Hopper too.

    Returns:
        `[B, H, Sq, Dv]` in q's memory order, or `(output, lse)`. A row that sees no key is zero.

    Raises:
        UnsupportedInput: For a bad argument, or where "int8" is asked for a gradient.
    """
    given = (causal, scale, _hashable(window), softcap, precision, return_lse, static, kernel)
    return _run(Inputs(q, k, v, mask, sinks), given, None, return_lse)


def attention_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: torch.Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    precision: str = "exact",
    return_lse: bool = False,
    static: bool = False,
    kernel: str | None = None,
) -> Any:
    """`attention` on sequences packed end to end, with no host synchronisation.

    Args:
        q: `[query tokens, H, D]`.
        k: `[key tokens, Hkv, D]`.
        v: `[key tokens, Hkv, Dv]`.
        cu_seqlens_q: `[sequences + 1]` offsets that rise from 0, on q's device. Sequences may be
            empty. Rows past the last offset get zeros. Bad offsets raise a device-side assert.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest sequence. Without a mask, it only guides the choice of tiles.
        max_seqlen_k: The same for the keys.
        mask: Broadcasts to `[sequences, H, max_seqlen_q, max_seqlen_k]`.

    The other options are those of `attention`, and apply within each sequence; `static` must be
    False. The output is `[query tokens, H, Dv]`, and the LSE `[query tokens, H]`.
    """
    given = (causal, scale, _hashable(window), softcap, precision, return_lse, static, kernel)
    inputs = Inputs(q, k, v, mask, sinks, cu_seqlens_q, cu_seqlens_k)
    return _run(inputs, given, (max_seqlen_q, max_seqlen_k), return_lse)


def mla_attention(
    q: torch.Tensor,
    k_nope: torch.Tensor,
    k_rope: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool | str = True,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    mask: torch.Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    precision: str = "exact",
    static: bool = False,
    kernel: str | None = None,
) -> Any:
    """Attention on the keys `k_nope[t, h] ++ k_rope[t, 0]`, which are never built in memory.

    Args:
        q: `[query tokens, H, nope + rope]`.
        k_nope: `[key tokens, H, nope]`.
        k_rope: `[key tokens, 1, rope]`.
        v: `[key tokens, H, Dv]`.
        causal: True aligns the last query with the last key, as chunked prefill needs.
        scale: Defaults to `(nope + rope) ** -0.5`.
        cu_seqlens_q: As for `attention_varlen`. Without it, the tokens are one sequence.
        cu_seqlens_k: The same for the keys. Give both or neither.
        max_seqlen_q: As for `attention_varlen`. Defaults to the number of query tokens.
        max_seqlen_k: The same for the keys.

    The other options are those of `attention`. The output is `[query tokens, H, Dv]`, and the LSE
    `[query tokens, H]`.
    """
    if k_rope is None:  # Further on, that would mean that k_nope is the whole key.
        raise UnsupportedInput("k_rope is None; accepted: a tensor")
    given = (causal, scale, _hashable(window), softcap, precision, return_lse, static, kernel)
    inputs = Inputs(q, k_nope, v, mask, sinks, cu_seqlens_q, cu_seqlens_k, k_rope)
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    return _run(inputs, given, (max_seqlen_q, max_seqlen_k) if packed else None, return_lse)


def _hashable(window: object) -> object:
    return tuple(window) if isinstance(window, list | tuple) else window


def _run(inputs: Inputs, given: tuple[Any, ...], max_lengths: MaxLengths, return_lse: bool) -> Any:
    if tracing.is_traced():
        result = operators.attend(inputs, given, max_lengths)
    elif tracing.needs_gradient(inputs):
        result = eager_gradient.attend(inputs, given, max_lengths)
    else:
        result = dispatch.run(inputs, given, max_lengths)
    return result if return_lse else result[0]
