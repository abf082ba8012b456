"""The tensors of one attention call, and the checks on how they fit together."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# Of the queries and the keys, as the caller gave them. None where sequences are not packed.
MaxLengths = tuple[Any, ...] | None


class Inputs(NamedTuple):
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

    @property
    def rope_dim(self) -> int:
        return 0 if self.k_rope is None else self.k_rope.shape[-1]

    def with_whole_keys(self) -> Inputs:
        if self.k_rope is None:
            return self
        k = torch.cat([self.k, self.k_rope.expand(-1, self.k.shape[1], -1)], -1)
        return self._replace(k=k, k_rope=None)


class Sizes(NamedTuple):
    """For packed sequences, `batch` counts them and the lengths are the stated maxima."""

    batch: int
    heads: int
    kv_heads: int
    query_len: int
    key_len: int
    head_dim: int
    value_dim: int


def check(inputs: Inputs, max_lengths: MaxLengths) -> Sizes:
    q, k, v, k_rope = *inputs[:3], inputs.k_rope
    k_name = "k" if k_rope is None else "k_nope"
    qkv = {"q": q, k_name: k, "v": v, **({} if k_rope is None else {"k_rope": k_rope})}
    extras = {n: t for n, t in (("mask", inputs.mask), ("sinks", inputs.sinks)) if t is not None}
    starts = {"cu_seqlens_q": inputs.query_starts, "cu_seqlens_k": inputs.key_starts}
    checks.check_tensors({**qkv, **extras, **(starts if max_lengths else {})})
    checks.check_same_dtype(qkv)
    if q.dtype not in _FLOATS:
        raise UnsupportedInput(f"q is {q.dtype}; accepted: bfloat16, float16 or float32")
    batched = not max_lengths and k_rope is None
    axes = ("batch", "heads", "tokens", "dim") if batched else ("tokens", "heads", "dim")
    for name, tensor in qkv.items():
        checks.check_axes(name, tensor, *axes)
    _check_keys(inputs, k_name)
    heads, kv_heads = q.shape[1], k.shape[1]

    if max_lengths:
        if k_rope is not None:  # There they are optional.
            given = zip(max_lengths, (q, k), strict=True)
            max_lengths = tuple(len(x) if longest is None else longest for longest, x in given)
        batch, (query_len, key_len) = _check_packing(inputs, max_lengths), map(int, max_lengths)
    elif not batched:
        batch, query_len, key_len = 1, len(q), len(k)
    else:
        batch, query_len, key_len = q.shape[0], q.shape[2], k.shape[2]
        if k.shape[0] != batch:
            raise UnsupportedInput(f"k has a batch of {k.shape[0]}, but q has {batch}")
    if inputs.mask is not None:
        _check_mask(inputs.mask, q.dtype, [batch, heads, query_len, key_len])
    if (sinks := inputs.sinks) is not None and (
        sinks.shape != (heads,) or sinks.dtype not in _FLOATS
    ):
        raise UnsupportedInput(
            f"sinks is {sinks.dtype} of shape {list(sinks.shape)}; accepted: floats, [{heads}]"
        )
    return Sizes(batch, heads, kv_heads, query_len, key_len, q.shape[-1], v.shape[-1])


def _check_keys(inputs: Inputs, name: str) -> None:
    q, k, v = inputs[:3]
    if k.shape[:-1] != v.shape[:-1]:
        raise UnsupportedInput(
            f"v has shape {list(v.shape)}, but {name} has {list(k.shape)}; "
            "only the last axis may differ"
        )
    if inputs.k_rope is not None:
        checks.check_shared_rope(inputs.k_rope, len(k))
    if (width := k.shape[-1] + inputs.rope_dim) != q.shape[-1] or width == 0:
        whole = name if inputs.k_rope is None else "k_nope with k_rope"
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


def _check_packing(inputs: Inputs, max_lengths: tuple[Any, ...]) -> int:
    """Returns the number of sequences. The offsets' values are checked where they are read."""
    assert inputs.query_starts is not None and inputs.key_starts is not None
    for side, starts, longest in zip(
        "qk", (inputs.query_starts, inputs.key_starts), max_lengths, strict=True
    ):
        if starts.dtype not in (torch.int32, torch.int64) or starts.dim() != 1 or not len(starts):
            raise UnsupportedInput(
                f"cu_seqlens_{side} is {starts.dtype} of shape {list(starts.shape)}; "
                "accepted: int32 or int64, [sequences + 1]"
            )
        if not isinstance(longest, numbers.Integral) or longest < 0:
            raise UnsupportedInput(f"max_seqlen_{side} is {longest!r}; accepted: an int from 0 up")
    if len(inputs.key_starts) != len(inputs.query_starts):
        raise UnsupportedInput(
            f"cu_seqlens_k has {len(inputs.key_starts)} entries, "
            f"but cu_seqlens_q has {len(inputs.query_starts)}"
        )
    return len(inputs.query_starts) - 1
