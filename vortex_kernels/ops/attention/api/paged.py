"""The public functions on a cache of pages."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.api.dense import Pair
from vortex_kernels.ops.attention.api.dispatch import run, write
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.paged import Latent, Paged
from vortex_kernels.ops.attention.call.options import Causal, KernelName, Request, Window
from vortex_kernels.ops.attention.call.tensors import Tensors

Scale = float | Tensor | None


class Keywords(TypedDict, total=False):
    """The keywords of the overloads, which tell type checkers what `return_lse` returns."""

    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    causal: Causal
    window: Window
    softcap: float | None
    sinks: Tensor | None
    kernel: KernelName
    out: Tensor | None
    batch_invariant: bool
    wait: bool


class PagedKeywords(Keywords, total=False):
    k_scale: Scale
    v_scale: Scale
    scale: float | None
    alibi_slopes: Tensor | None
    mask: Tensor | None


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
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    wait: bool = True,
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
        alibi_slopes: `[H]` or `[sequences, H]` in float32. A score falls by the slope for each
            position between its query and its key.
        mask: Booleans, `[n, n]` or `[sequences, n, n]`. A sequence's new token `i` sees its new
            token `j` only where `mask[i, j]` is true. No sequence may have more than `n`.
        out: Where to write the output, which is then returned.
        batch_invariant: Gives a query the same bits in any batch, and in a chunk of any size.
        wait: With False, PyTorch serves the call until its kernel is built in the background.

    The other options are those of `attention`, and apply within each sequence. The output is
    `[tokens, H, Dv]`, and the LSE `[tokens, H]`. There is no gradient. A bad page number, length
    or offset raises a device-side assert.
    """
    if v_cache is None:  # In an operator, that would mean MLA's cache.
        raise UnsupportedInput("v_cache is None; accepted: a tensor")
    if mask is not None and causal == "top_left":
        raise UnsupportedInput("causal is 'top_left'; accepted with a mask: True or False")
    places = cu_seqlens_q, page_table, key_lengths
    tensors, scales = _cache(q, k_cache, v_cache, sinks, *places, k_scale, v_scale)
    if not (alibi_slopes is None and mask is None and out is None):
        tensors = tensors._replace(alibi_slopes=alibi_slopes, new_mask=mask, into=out)
    request = _request(causal, scale, window, softcap, return_lse, kernel, batch_invariant, wait)
    return run(tensors, request, Paged(max_seqlen_q, *scales))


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
    out: Tensor | None = None,
    batch_invariant: bool = False,
    wait: bool = True,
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
    tensors, _ = _cache(q, cache, None, sinks, cu_seqlens_q, page_table, key_lengths, None, None)
    tensors = tensors if out is None else tensors._replace(into=out)
    request = _request(causal, scale, window, softcap, return_lse, kernel, batch_invariant, wait)
    return run(tensors, request, Latent(max_seqlen_q, None, None, value_dim))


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
    wait: bool = True,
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
    places = cu_seqlens, page_table, key_lengths
    tensors, scales = _cache(None, k_cache, v_cache, None, *places, k_scale, v_scale)
    _write(tensors, scales, k, v, wait)


def write_to_cache(
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k: Tensor,
    v: Tensor | None,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    wait: bool = True,
) -> None:
    """Writes token `i` to slot `slots[i]` of a cache, in one launch.

    Args:
        slots: `[tokens]`, counted through the pages, and none of them twice. A token with a
            negative slot is skipped.

    The other arguments are those of `append_to_cache`.
    """
    checks.check_rank("slots", slots, ("tokens",))
    tensors, scales = _cache(None, k_cache, v_cache, None, None, None, None, k_scale, v_scale)
    _write(tensors._replace(indices=slots), scales, k, v, wait)


def _write(tensors: Tensors, scales: tuple[Any, Any], k: Tensor, v: Any, wait: bool) -> None:
    keys = (Latent if tensors.v is None else Paged)(None, *scales)
    write(Call(tensors, Request(wait=wait), keys), k, v)


def _request(*options: Any) -> Request:
    causal, scale, window, softcap, return_lse, kernel, invariant, wait = options
    given = causal, scale, window, softcap, "exact", return_lse, False, kernel
    return Request(*given, wait=wait, batch_invariant=invariant)


def _cache(*arguments: Any) -> tuple[Tensors, tuple[Any, Any]]:
    """Returns the tensors of a call on a cache, and those of its two scales that are numbers."""
    q, k, v, sinks, starts, table, lengths, k_scale, v_scale = arguments
    k_scales, k_scale = (k_scale, None) if isinstance(k_scale, Tensor) else (None, k_scale)
    v_scales, v_scale = (v_scale, None) if isinstance(v_scale, Tensor) else (None, v_scale)
    cache = table, lengths, k_scales, v_scales
    return Tensors(q, k, v, None, sinks, starts, None, None, None, None, *cache), (k_scale, v_scale)
