"""Keys that lie in order in tensors: a batch in either layout, or one sequence."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.launcher import LiveAxes
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.keys.base import Keys, live_axes
from vortex_kernels.ops.attention.call.problem import Problem, length_classes
from vortex_kernels.ops.attention.call.tensors import FLOATS, Sizes, Tensors

_QUERIES, _KEYS, _OFFSETS = 1, 2, 3


def _live_axes(rows: str, lse: str) -> bytes:
    """Returns the live axes for both passes. The arguments name the axis that counts tokens."""
    q, k = (LiveAxes(8, **{rows: length}) for length in (_QUERIES, _KEYS))
    results, starts = [q, LiveAxes(**{lse: _QUERIES})] * 2, LiveAxes(last=_OFFSETS)
    others = {"mask": LiveAxes(2, _KEYS, _QUERIES), "query_starts": starts, "key_starts": starts}
    return live_axes(results, q=q, k=k, v=k, k_rope=k, **others)


class Dense(Keys):
    """A batch of sequences with equal lengths, as `[B, H, S, D]`."""

    axes: ClassVar[tuple[str, ...]] = "batch", "heads", "tokens", "dim"
    live_axes = _live_axes("second_last", "last")

    def check(self, tensors: Tensors) -> Sizes:
        q, k, v, k_rope = tensors.q, tensors.k, tensors.v, tensors.k_rope
        k_name = "k" if k_rope is None else "k_nope"
        qkv = {"q": q, k_name: k, "v": v, **({} if k_rope is None else {"k_rope": k_rope})}
        checks.check_tensors(qkv)
        checks.check_same_dtype(qkv)
        if q.dtype not in FLOATS:
            raise UnsupportedInput(f"q is {q.dtype}; accepted: bfloat16, float16 or float32")
        for name, tensor in qkv.items():
            checks.check_axes(name, tensor, *self.axes)
        _check_keys(tensors, k_name)
        self.check_sequences(tensors)
        sizes = self.sizes(tensors)
        if tensors.mask is not None:
            _check_mask(tensors.mask, q, [sizes.batch, sizes.heads, *sizes[3:5]])
        for extra, tensor in tensors.extras().items():
            extra.check(tensor, tensors, sizes.batch)
        return sizes

    def check_sequences(self, tensors: Tensors) -> None:
        q, k = tensors[:2]
        if q.dim() == 4 and k.shape[0] != q.shape[0]:
            raise UnsupportedInput(f"k has a batch of {k.shape[0]}, but q has {q.shape[0]}")

    def sizes(self, tensors: Tensors) -> Sizes:
        (batch, heads, queries, head_dim), k = tensors.q.shape, tensors.k
        return Sizes(batch, heads, k.shape[1], queries, k.shape[2], head_dim, tensors.v.shape[-1])

    def classes(self, tensors: Tensors, lengths: tuple[int, ...]) -> Hashable:
        return lengths and length_classes(*lengths)

    def complete(self, problem: Problem, tensors: Tensors, exact: bool) -> Problem:
        sizes = problem.sizes
        queries, keys = sizes[3:5] if exact else length_classes(*sizes[3:5])
        return problem._replace(
            sizes=sizes._replace(query_len=queries, key_len=keys),
            broadcast=tuple(tuple(step == 0 for step in x.stride()[:-1]) for x in tensors[:3]),
        )


class TokensFirst(Dense):
    """A batch as `[B, S, H, D]`, with its output likewise. It is planned as `Call.heads_first`."""

    axes = "batch", "tokens", "heads", "dim"
    live_axes = _live_axes("third_last", "last")

    @staticmethod
    def transposed(tensors: Tensors) -> Tensors:
        q, k, v = tensors[:3]
        return tensors._replace(q=q.transpose(1, 2), k=k.transpose(1, 2), v=v.transpose(1, 2))


class OneSequence(Dense):
    """One sequence, as `[tokens, H, D]`."""

    axes = "tokens", "heads", "dim"
    live_axes = _live_axes("third_last", "second_last")

    def sizes(self, tensors: Tensors) -> Sizes:
        (queries, heads, head_dim), k = tensors.q.shape, tensors.k
        return Sizes(1, heads, k.shape[1], queries, len(k), head_dim, tensors.v.shape[-1])


BATCHED, TOKENS_FIRST, ONE_SEQUENCE = Dense(), TokensFirst(), OneSequence()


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


def _check_mask(mask: torch.Tensor, q: torch.Tensor, scores: list[int]) -> None:
    checks.check_tensors({"q": q, "mask": mask})
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise UnsupportedInput(f"mask is {mask.dtype}; accepted: bool, float32 or q's {q.dtype}")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(size not in (1, full) for size, full in pairs):
        raise UnsupportedInput(
            f"mask has shape {list(mask.shape)}; accepted: any that broadcasts to {scores}"
        )
