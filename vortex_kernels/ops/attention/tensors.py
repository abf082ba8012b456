"""The tensors of one attention call, and the checks on how they fit together."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
TOKENS_FIRST = "batch", "tokens", "heads", "dim"

Result = tuple[torch.Tensor, Any]  # The output, and the LSE or None.


class Longest(NamedTuple):
    """The longest packed sequence, as the caller stated it. Calls that are not packed have none."""

    queries: Any
    keys: Any


class Tensors(NamedTuple):
    """q, k and v are `[B, H, S, D]`, or `[tokens, H, D]` with `query_starts` or `k_rope`.

    `k_rope` holds the last columns of the keys for all heads, and `k` then those before them.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    query_starts: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None
    k_rope: torch.Tensor | None = None
    seed: torch.Tensor | None = None  # of dropout
    alibi_slopes: torch.Tensor | None = None  # `[H]` or `[B, H]`, as FlashAttention has them
    variant: tuple[torch.Tensor, ...] | None = None  # See flex/program.py.

    @classmethod
    def of_flat(cls, flat: Sequence[Any]) -> Tensors:
        return cls._make((*flat[:_SINGLE], tuple(flat[_SINGLE:]) or None))

    def flat(self) -> tuple[Any, ...]:
        """With a variant's tensors in place of their tuple."""
        return *self[:_SINGLE], *(self.variant or ())

    def inputs(self, *others: torch.Tensor | None) -> tuple[Any, ...]:
        """As a program takes them: these, the others, and a variant's from VARIANT_INPUTS on."""
        if self.variant is None:
            return *self, *others
        first = *self[:_SINGLE], None, *others
        return *first, *[None] * (VARIANT_INPUTS - len(first)), *self.variant

    @property
    def rope_dim(self) -> int:
        return 0 if self.k_rope is None else self.k_rope.shape[-1]

    def heads_first(self) -> Tensors:
        """With `[B, H, S, D]` views of a q, k and v that are `[B, S, H, D]`."""
        for name, x in zip("qkv", self, strict=False):
            checks.check_rank(name, x, TOKENS_FIRST)
        return self._replace(
            q=self.q.transpose(1, 2), k=self.k.transpose(1, 2), v=self.v.transpose(1, 2)
        )

    def with_whole_keys(self) -> Tensors:
        if self.k_rope is None:
            return self
        k = torch.cat([self.k, self.k_rope.expand(-1, self.k.shape[1], -1)], -1)
        return self._replace(k=k, k_rope=None)


_SINGLE = Tensors._fields.index("variant")
VARIANT_INPUTS = 16


class Sizes(NamedTuple):
    """For packed sequences, `batch` counts them and the lengths are the stated maxima."""

    batch: int
    heads: int
    kv_heads: int
    query_len: int
    key_len: int
    head_dim: int
    value_dim: int


def check(tensors: Tensors, longest: Longest | None) -> Sizes:
    q, k, v, k_rope = tensors.q, tensors.k, tensors.v, tensors.k_rope
    k_name = "k" if k_rope is None else "k_nope"
    qkv = {"q": q, k_name: k, "v": v, **({} if k_rope is None else {"k_rope": k_rope})}
    extras = {n: t for n, t in (("mask", tensors.mask), ("sinks", tensors.sinks)) if t is not None}
    starts = {"cu_seqlens_q": tensors.query_starts, "cu_seqlens_k": tensors.key_starts}
    checks.check_tensors({**qkv, **extras, **(starts if longest else {})})
    checks.check_same_dtype(qkv)
    if q.dtype not in _FLOATS:
        raise UnsupportedInput(f"q is {q.dtype}; accepted: bfloat16, float16 or float32")
    batched = not longest and k_rope is None
    axes = ("batch", "heads", "tokens", "dim") if batched else ("tokens", "heads", "dim")
    for name, tensor in qkv.items():
        checks.check_axes(name, tensor, *axes)
    _check_keys(tensors, k_name)
    if longest:
        _check_packing(tensors, filled_in(tensors, longest))
    elif batched and k.shape[0] != q.shape[0]:
        raise UnsupportedInput(f"k has a batch of {k.shape[0]}, but q has {q.shape[0]}")
    sizes = sizes_of(tensors, longest)
    heads = sizes.heads
    if tensors.mask is not None:
        _check_mask(tensors.mask, q.dtype, [sizes.batch, heads, sizes.query_len, sizes.key_len])
    check_sinks(tensors.sinks, heads)
    if tensors.alibi_slopes is not None:
        check_slopes(tensors.alibi_slopes, q, sizes.batch)
        if tensors.mask is not None:
            raise UnsupportedInput("alibi_slopes is given with a mask; accepted: one of the two")
    return sizes


def check_sinks(sinks: torch.Tensor | None, heads: int) -> None:
    if sinks is not None and (sinks.shape != (heads,) or sinks.dtype not in _FLOATS):
        raise UnsupportedInput(
            f"sinks is {sinks.dtype} of shape {list(sinks.shape)}; accepted: floats, [{heads}]"
        )


def check_slopes(slopes: torch.Tensor, q: torch.Tensor, sequences: int) -> None:
    checks.check_tensors({"q": q, "alibi_slopes": slopes})
    checks.refuse_gradients({"alibi_slopes": slopes})
    heads = q.shape[1]
    if slopes.dtype != torch.float32 or slopes.shape not in ((heads,), (sequences, heads)):
        raise UnsupportedInput(
            f"alibi_slopes is {slopes.dtype} of shape {list(slopes.shape)}; "
            f"accepted: float32, [{heads}] or [{sequences}, {heads}]"
        )


def sizes_of(tensors: Tensors, longest: Longest | None) -> Sizes:
    """For tensors that have been checked."""
    q, k = tensors.q, tensors.k
    if longest and tensors.query_starts is not None:
        batch, lengths = (
            len(tensors.query_starts) - 1,
            tuple(map(int, filled_in(tensors, longest))),
        )
    elif q.dim() == 3:
        batch, lengths = 1, (len(q), len(k))
    else:
        batch, lengths = q.shape[0], (q.shape[2], k.shape[2])
    return Sizes(
        batch, q.shape[1], k.shape[1], lengths[0], lengths[1], q.shape[-1], tensors.v.shape[-1]
    )


def filled_in(tensors: Tensors, longest: Longest) -> Longest:
    """In `mla_attention` they default to the numbers of tokens."""
    pairs = zip(longest, (tensors.q, tensors.k), strict=True)
    optional = tensors.k_rope is not None
    return Longest(*(len(x) if stated is None and optional else stated for stated, x in pairs))


def _check_keys(tensors: Tensors, name: str) -> None:
    q, k, v = tensors[:3]
    if k.shape[:-1] != v.shape[:-1]:
        raise UnsupportedInput(
            f"v has shape {list(v.shape)}, but {name} has {list(k.shape)}; "
            "only the last axis may differ"
        )
    if tensors.k_rope is not None:
        checks.check_shared_rope(tensors.k_rope, len(k))
    if (width := k.shape[-1] + tensors.rope_dim) != q.shape[-1] or width == 0:
        whole = name if tensors.k_rope is None else "k_nope with k_rope"
        raise UnsupportedInput(
            f"{whole} has head dim {width} and q has {q.shape[-1]}; accepted: the same, above 0"
        )
    heads, kv_heads = q.shape[1], k.shape[1]
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise UnsupportedInput(f"{name} has {kv_heads} heads; accepted: a divisor of q's {heads}")


def _check_mask(mask: torch.Tensor, dtype: torch.dtype, scores: list[int]) -> None:
    if mask.dtype not in (torch.bool, torch.float32, dtype):
        raise UnsupportedInput(f"mask is {mask.dtype}; accepted: bool, float32 or q's {dtype}")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(size not in (1, full) for size, full in pairs):
        raise UnsupportedInput(
            f"mask has shape {list(mask.shape)}; accepted: any that broadcasts to {scores}"
        )


def _check_packing(tensors: Tensors, stated: Longest) -> None:
    """The offsets' values are checked where they are read."""
    assert tensors.query_starts is not None and tensors.key_starts is not None
    for side, starts, longest in zip(
        "qk", (tensors.query_starts, tensors.key_starts), stated, strict=True
    ):
        if starts.dtype not in (torch.int32, torch.int64) or starts.dim() != 1 or not len(starts):
            raise UnsupportedInput(
                f"cu_seqlens_{side} is {starts.dtype} of shape {list(starts.shape)}; "
                "accepted: int32 or int64, [sequences + 1]"
            )
        if not isinstance(longest, numbers.Integral) or longest < 0:
            raise UnsupportedInput(f"max_seqlen_{side} is {longest!r}; accepted: an int from 0 up")
    if len(tensors.key_starts) != len(tensors.query_starts):
        raise UnsupportedInput(
            f"cu_seqlens_k has {len(tensors.key_starts)} entries, "
            f"but cu_seqlens_q has {len(tensors.query_starts)}"
        )
