"""The public functions on keys in tensors: a batch, packed sequences, and MLA's two-part keys."""

from __future__ import annotations

from typing import Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.api.dispatch import run
from vortex_kernels.ops.attention.call.keys.dense import ONE_SEQUENCE
from vortex_kernels.ops.attention.call.keys.packed import Packed
from vortex_kernels.ops.attention.call.options import Causal, KernelName, Precision, Request, Window
from vortex_kernels.ops.attention.call.tensors import Tensors

Pair = tuple[Tensor, Tensor]


class Keywords(TypedDict, total=False):
    """The keywords of the overloads, which tell type checkers what `return_lse` returns."""

    causal: Causal
    scale: float | None
    mask: Tensor | None
    window: Window
    softcap: float | None
    sinks: Tensor | None
    precision: Precision
    static: bool
    kernel: KernelName
    dropout_p: float
    deterministic: bool | None


class MlaKeywords(Keywords, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Keywords]
) -> Pair: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[Keywords]
) -> Tensor | Pair: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    precision: Precision = "exact",
    return_lse: bool = False,
    static: bool = False,
    kernel: KernelName = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
) -> Tensor | Pair:
    """Returns `softmax(scale * q @ k.mT) @ v`, by our kernel on CUDA and by PyTorch on the CPU.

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
        static: Bake the lengths into the kernel, at one compile for each pair of them. On Hopper
            that makes short sequences faster.
        kernel: "portable" runs the kernel of other GPUs on Hopper too.
        dropout_p: The chance that each weight is set to zero, drawn from torch's generator.
        deterministic: Whether gradients are the same bit for bit on every run, which is slower.
            None follows `torch.use_deterministic_algorithms`. The output always is.

    Returns:
        `[B, H, Sq, Dv]` in q's memory order, or `(output, lse)`. A row that sees no key is zero.

    Raises:
        UnsupportedInput: For a bad argument, or where "int8" is asked for a gradient.
    """
    request = Request(
        causal,
        scale,
        window,
        softcap,
        precision,
        return_lse,
        static,
        kernel,
        dropout_p,
        deterministic,
    )
    return run(Tensors(q, k, v, mask, sinks), request)


@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> Pair: ...
@overload
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool,
    **options: Unpack[Keywords],
) -> Tensor | Pair: ...
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: Causal = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    precision: Precision = "exact",
    return_lse: bool = False,
    static: bool = False,
    kernel: KernelName = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
) -> Tensor | Pair:
    """`attention` on sequences packed end to end, with no host synchronisation.

    Args:
        q: `[query tokens, H, D]`.
        k: `[key tokens, Hkv, D]`.
        v: `[key tokens, Hkv, Dv]`.
        cu_seqlens_q: `[sequences + 1]` offsets that never fall, on q's device. Sequences may be
            empty. Rows outside the offsets get zeros. Bad offsets raise a device-side assert.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The longest sequence. Without a mask, it only guides the choice of tiles.
        max_seqlen_k: The same for the keys.
        mask: Broadcasts to `[sequences, H, max_seqlen_q, max_seqlen_k]`.

    The other options are those of `attention`, and apply within each sequence; `static` must be
    False. The output is `[query tokens, H, Dv]`, and the LSE `[query tokens, H]`.
    """
    tensors = Tensors(q, k, v, mask, sinks, cu_seqlens_q, cu_seqlens_k)
    scores = causal, scale, window, softcap
    request = Request(*scores, precision, return_lse, static, kernel, dropout_p, deterministic)
    return run(tensors, request, Packed(max_seqlen_q, max_seqlen_k))


@overload
def mla_attention(
    q: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[MlaKeywords],
) -> Tensor: ...
@overload
def mla_attention(
    q: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[MlaKeywords],
) -> Pair: ...
@overload
def mla_attention(
    q: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    v: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[MlaKeywords],
) -> Tensor | Pair: ...
def mla_attention(
    q: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    v: Tensor,
    *,
    causal: Causal = True,
    scale: float | None = None,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    mask: Tensor | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    precision: Precision = "exact",
    static: bool = False,
    kernel: KernelName = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
) -> Tensor | Pair:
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
    tensors = Tensors(q, k_nope, v, mask, sinks, cu_seqlens_q, cu_seqlens_k, k_rope)
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    keys = Packed(max_seqlen_q, max_seqlen_k) if packed else ONE_SEQUENCE
    scores = causal, scale, window, softcap
    request = Request(*scores, precision, return_lse, static, kernel, dropout_p, deterministic)
    return run(tensors, request, keys)
