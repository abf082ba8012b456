"""The arguments of one SDPA call, and the same problem in the terms of `attention`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.api.backend import Request, Sizes, Tensors


class SdpaCall(NamedTuple):
    """As the caller gave them, so they may be anything."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False

    def in_torch(self) -> torch.Tensor:
        return torch_private.sdpa(*self[:6], **self.keywords)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"scale": self.scale, "enable_gqa": self.enable_gqa}

    @property
    def has_causal_bias(self) -> bool:
        """torch's stand-in for a causal mask. Importing its class takes seconds."""
        return type(self.attn_mask).__name__ == "CausalBias"

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.query, self.key, self.value, None if self.has_causal_bias else self.attn_mask

    @property
    def causal(self) -> Any:
        if self.has_causal_bias:
            return "top_left" if self.attn_mask.variant.name == "UPPER_LEFT" else "bottom_right"
        return "top_left" if self.is_causal else False

    @property
    def is_training(self) -> bool:
        """Checkpointing may run a call with and without gradients, and needs one dropout mask."""
        return self.dropout_p != 0 or tracing.needs_gradient(self.tensors)

    @property
    def sizes(self) -> Sizes:
        """The sizes of a well-formed call, with its batch axes as one."""
        q, k, v = self.query, self.key, self.value
        *batch, heads = self._outer_shape()
        kv_heads = max(_heads(k), _heads(v))
        if min(_heads(k), _heads(v)) != 1 and _heads(k) != _heads(v):
            kv_heads = heads
        lengths = q.shape[-2], k.shape[-2]
        return Sizes(math.prod(batch), heads, kv_heads, *lengths, q.shape[-1], v.shape[-1])

    def with_options(self, request: Request) -> Request:
        """Returns the request with the options of this call."""
        return request._replace(causal=self.causal, scale=self.scale, dropout_p=self.dropout_p)

    def without_causal_bias(self) -> SdpaCall:
        """Returns the same call with a flag or a plain mask in place of a `CausalBias`.

        That class only knows SDPA while `F` holds torch's function.
        """
        if not self.has_causal_bias or self.is_causal:
            return self
        queries, keys = self.attn_mask.seq_len_q, self.attn_mask.seq_len_kv
        if self.causal == "top_left" or queries == keys:
            return SdpaCall(*self[:3], None, self.dropout_p, True, self.scale, self.enable_gqa)
        mask = self.query.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        return SdpaCall(*self[:3], mask, *self[4:])

    def after_autocast(self) -> SdpaCall:
        q, k, v, mask = (checks.autocast(x) for x in self[:4])
        return SdpaCall(q, k, v, mask, *self[4:])

    def on_four_axes(self) -> Tensors:
        """With one batch axis, and as many heads in K as in V."""
        q, k, v, mask = self.tensors
        if q.dim() == k.dim() == v.dim() == 4 and k.shape[:2] == v.shape[:2]:  # noqa: SIM102
            if q.shape[0] == k.shape[0] and q.shape[1] >= k.shape[1]:
                return Tensors(q, k, v, mask)
        batch, (_, heads, kv_heads, *_) = self._outer_shape()[:-1], self.sizes

        def flat(x: torch.Tensor, heads: int) -> torch.Tensor:
            if _heads(x) != 1 and _heads(x) != heads:
                x = x.repeat_interleave(heads // _heads(x), -3)
            rest = heads, *x.shape[-2:]
            return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)

        if mask is not None and len(batch) > 1 and mask.dim() > 3:
            mask = flat(mask, _heads(mask))
        return Tensors(flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), mask)

    def shaped(self, out: torch.Tensor) -> torch.Tensor:
        """The result for `on_four_axes`, with SDPA's axes."""
        axes = self._axes()
        if axes > 4:
            return out.unflatten(0, self._outer_shape()[:-1])
        return out if axes == 4 else out[0] if axes == 3 else out[0, 0]

    def _axes(self) -> int:
        return max(self.query.dim(), self.key.dim(), self.value.dim())

    def _outer_shape(self) -> tuple[int, ...]:
        """The batch axes of the output, and its heads."""
        q, k, v = self.query, self.key, self.value
        heads = _heads(q) if _heads(q) != 1 else _heads(k) if _heads(k) != 1 else _heads(v)
        return (*torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3]), heads)

    def is_well_formed(self) -> bool:
        """Returns whether the arguments fit together, for a call on plain tensors."""
        q, k, v, mask = self.tensors
        if not (isinstance(self.is_causal, bool) and isinstance(self.enable_gqa, bool)):
            return False
        if not (isinstance(self.dropout_p, int | float) and 0 <= self.dropout_p <= 1):
            return False
        if min(q.dim(), k.dim(), v.dim()) < (3 if self.enable_gqa else 2):
            return False
        if any(x.dtype != q.dtype or x.device != q.device for x in (k, v)):
            return False
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            return False
        if self.has_causal_bias:
            stated = self.attn_mask.seq_len_q, self.attn_mask.seq_len_kv
            if self.is_causal or stated != (q.shape[-2], k.shape[-2]):
                return False
        if self.enable_gqa and any(_heads(x) == 0 or _heads(q) % _heads(x) for x in (k, v)):
            return False
        outer = [x.shape[: -3 if self.enable_gqa else -2] for x in (q, k, v)]
        if not all(_broadcast(a, b) for a, b in zip(outer, outer[1:] + outer[:1], strict=True)):
            return False
        if mask is None:
            return True
        if mask.dtype not in (torch.bool, torch.float32, q.dtype) or mask.device != q.device:
            return False
        scores = (*self._outer_shape(), q.shape[-2], k.shape[-2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        return mask.dim() <= self._axes() and all(a == 1 or a == b for a, b in pairs)


def _heads(tensor: torch.Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _broadcast(first: torch.Size, second: torch.Size) -> bool:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return all(a == b or a == 1 or b == 1 for a, b in pairs)
