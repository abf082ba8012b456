"""The public functions of sparse MLA: choosing each query's keys, and attending to them."""

from __future__ import annotations

from typing import Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.api.dense import Pair
from vortex_kernels.ops.attention.api.dispatch import run
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.operators import indexer


class Keywords(TypedDict, total=False):
    """The keywords of the overloads, which tell type checkers what `return_lse` returns."""

    value_dim: int
    counts: Tensor | None
    sinks: Tensor | None
    extra: Pair | None


@overload
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Tensor: ...
@overload
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> Pair: ...
@overload
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    return_lse: bool,
    **options: Unpack[Keywords],
) -> Tensor | Pair: ...
def sparse_mla(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    counts: Tensor | None = None,
    sinks: Tensor | None = None,
    extra: Pair | None = None,
    return_lse: bool = False,
) -> Tensor | Pair:
    """Attention of each query to the rows of MLA's cache that its indices name.

    Args:
        q: `[tokens, H, D]` in bf16 or fp16, with D of 576 or 512.
        cache: `[rows, D]` or `[pages, slots, D]` in q's dtype, or FP8 rows as uint8
            `[pages, slots, 656 or 584]`.
        indices: `[tokens, k]`: rows of the cache, counted through its pages. A negative one is
            skipped, and a repeated one counts twice.
        scale: The model's own. It does not follow from the width of these rows.
        value_dim: How many of a row's first columns are its value.
        counts: `[tokens]`: how many of its indices each token reads.
        sinks: `[H]`: a logit that joins each softmax and has no value.
        extra: A second cache and its indices, whose rows join the same softmax.

    The output is `[tokens, H, value_dim]`, and the LSE `[tokens, H]`. There are gradients in q, in
    16-bit caches and in the sinks. An index past its cache raises a device-side assert.
    """
    if scale is None:
        raise UnsupportedInput("scale is None; accepted: the model's own, as a number")
    if extra is not None and not (isinstance(extra, tuple | list) and len(extra) == 2):
        raise UnsupportedInput(f"extra is a {type(extra).__name__}; accepted: (cache, indices)")
    tensors = chosen_rows(q, cache, indices, counts, sinks, extra)
    return run(tensors, Request(scale=scale, return_lse=return_lse), Gathered(value_dim))


def select_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    k_scale: Tensor | None = None,
    page_table: Tensor | None = None,
) -> Tensor:
    """Returns each query's `top_k` keys by the logits of DeepSeek's indexer, as int32 positions.

    A key's logit is `k_scale * sum over heads of weight * relu(q . k)`. Of equal logits, the
    earlier key wins. The keys come in no stated order, and -1 fills the end of a short row.

    Args:
        q: `[tokens, H, 128]`, in 16 bits or e4m3.
        k: `[keys, 128]` or `[pages, slots, 128]` likewise, or uint8 `[pages, slots, 132]`.
        weights: `[tokens, H]`.
        starts: `[tokens]`: the first key that each query may choose.
        ends: `[tokens]`: one past the last.
        k_scale: A float32 for each key, in the shape of k without its last axis.
        page_table: `[sequences, most pages]`. The sequences have equal shares of the tokens, and
            all positions count within a sequence. Without it, they count through k's pages.
    """
    select = indexer.record if tracing.is_traced() else indexer.run
    return select(q, k, weights, top_k, starts, ends, k_scale, page_table)


def chosen_rows(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    counts: Tensor | None,
    sinks: Tensor | None,
    extra: Pair | None,
) -> Tensors:
    """Returns the tensors of a call with `Gathered` keys."""
    extra_cache, extra_indices = extra or (None, None)
    return Tensors(
        q,
        cache,
        None,  # type: ignore[arg-type]
        sinks=sinks,
        indices=indices,
        counts=counts,
        extra_cache=extra_cache,
        extra_indices=extra_indices,
    )
