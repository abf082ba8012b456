"""The public functions on a cache of pages."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.api import Pair
from vortex_kernels.ops.attention.options import Causal, KernelName, Window
from vortex_kernels.ops.attention.paged.append import append
from vortex_kernels.ops.attention.paged.attend import plan_for
from vortex_kernels.ops.attention.paged.tensors import PagedTensors, Scale, split_scales


class Keywords(TypedDict, total=False):
    """For the overloads, which tell type checkers what `return_lse` does to the result."""

    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    causal: Causal
    window: Window
    softcap: float | None
    sinks: Tensor | None
    kernel: KernelName


class PagedKeywords(Keywords, total=False):
    k_scale: Scale
    v_scale: Scale
    scale: float | None


class MlaKeywords(Keywords, total=False):
    value_dim: int


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedKeywords],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedKeywords],
) -> Pair: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[PagedKeywords],
) -> Tensor | Pair: ...
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: Causal = True,
    k_scale: Scale = None,
    v_scale: Scale = None,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: KernelName = None,
) -> Tensor | Pair:
    """Attention of each sequence's new tokens to its keys in a cache, with no host synchronisation.

    Args:
        q: `[tokens, H, D]` in bf16 or fp16.
        k_cache: `[pages, slots, Hkv, D]` in q's dtype or float8_e4m3fn, with contiguous rows.
        v_cache: `[pages, slots, Hkv, Dv]`, likewise.
        page_table: `[sequences, most pages]`: each sequence's pages in order. With None, sequence
            `i` has page `i`.
        key_lengths: `[sequences]`, with the new tokens counted.
        cu_seqlens_q: `[sequences + 1]` offsets into q that never fall. Rows outside them get
            zeros. With None, the sequences have equal shares of q.
        max_seqlen_q: The most queries that a sequence has. It only guides the choice of tiles.
        k_scale: What a stored key is multiplied by: a number, or a float32 tensor with one element
            or one for each K/V head.
        v_scale: The same for the values.

    The other options are those of `attention`, and apply within each sequence. The output is
    `[tokens, H, Dv]`, and the LSE `[tokens, H]`. There is no gradient. A bad page number, length
    or offset raises a device-side assert.
    """
    if v_cache is None:  # Further on, that would mean MLA's cache.
        raise UnsupportedInput("v_cache is None; accepted: a tensor")
    (k_scales, v_scales), numbers = split_scales(k_scale, v_scale)
    tensors = PagedTensors(
        k_cache, v_cache, k_scales, v_scales, sinks, page_table, key_lengths, cu_seqlens_q, q
    )
    own = {"k_scale": numbers[0], "v_scale": numbers[1], "value_dim": None}
    return _run(
        tensors,
        max_seqlen_q,
        return_lse,
        window,
        causal=causal,
        scale=scale,
        softcap=softcap,
        kernel=kernel,
        **own,
    )


@overload
def mla_decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[MlaKeywords],
) -> Tensor: ...
@overload
def mla_decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: Unpack[MlaKeywords],
) -> Pair: ...
@overload
def mla_decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    scale: float,
    return_lse: bool,
    **options: Unpack[MlaKeywords],
) -> Tensor | Pair: ...
def mla_decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor | None,
    key_lengths: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: Causal = True,
    window: Window = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    kernel: KernelName = None,
) -> Tensor | Pair:
    """`paged_attention` on MLA's cache, whose rows are the keys of all heads and hold the values.

    Args:
        q: `[tokens, H, 576]` in DeepSeek's models, as `concat_mla_absorb_q` gives it.
        cache: `[pages, slots, 576]`: each token's latent, and then its rotary key.
        scale: The model's own. It does not follow from the width of these rows.
        value_dim: The width of the latent, and of the output.
    """
    if scale is None:
        raise UnsupportedInput("scale is None; accepted: the model's own, as a number")
    tensors = PagedTensors(cache, None, None, None, sinks, page_table, key_lengths, cu_seqlens_q, q)
    own = {"k_scale": None, "v_scale": None, "value_dim": value_dim}
    return _run(
        tensors,
        max_seqlen_q,
        return_lse,
        window,
        causal=causal,
        scale=scale,
        softcap=softcap,
        kernel=kernel,
        **own,
    )


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor | None,
    page_table: Tensor | None,
    key_lengths: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Writes each sequence's new tokens into its last positions, in one launch.

    Args:
        key_lengths: `[sequences]`, with the new tokens counted. A length of 0 marks a sequence
            that only pads the batch, and its tokens are not written.
        k: `[tokens, Hkv, D]` in bf16 or fp16. For MLA's cache it is `[tokens, D]`, and `v_cache`
            and `v` are None.
        v: `[tokens, Hkv, Dv]`.
        cu_seqlens: As `cu_seqlens_q` of `paged_attention`.
        k_scale: What each key is divided by. In FP8 the result saturates.
        v_scale: The same for the values.

    The other arguments are those of `paged_attention`.
    """
    (k_scales, v_scales), numbers = split_scales(k_scale, v_scale)
    tensors = PagedTensors(
        k_cache, v_cache, k_scales, v_scales, None, page_table, key_lengths, cu_seqlens, k=k, v=v
    )
    append(tensors, *numbers)


def _run(
    tensors: PagedTensors, longest: Any, return_lse: bool, window: Any, **given: Any
) -> Tensor | Pair:
    given["window"] = tuple(window) if isinstance(window, list) else window  # A key holds no list.
    given["return_lse"] = return_lse
    result = plan_for(tensors, given)(tensors, longest)
    return result if return_lse else result[0]
