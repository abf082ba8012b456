"""`flash_attn.layers.rotary`, in plain PyTorch. It computes in float32, and has gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from vortex_kernels.errors import UnsupportedInput

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_Offsets = int | Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Returns each pair of channels, turned by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Returns `[..., S, H, D]` turned by `[..., S, pairs]`. Any further channels pass."""
    cos, sin = (torch.stack([y, y], -1 if interleaved else -2).flatten(-2) for y in (cos, sin))
    part, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    turned = part * cos[..., None, :] + rotate_half(part, interleaved) * sin[..., None, :]
    return torch.cat([turned, rest], -1)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: _Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Returns `[B, S, H, D]` or packed `[tokens, H, D]`, turned by each token's own angles."""
    positions, offsets = torch.arange(x.shape[-3], device=x.device), seqlen_offsets
    if cu_seqlens is not None:
        sequence = torch.bucketize(positions, cu_seqlens[1:-1], right=True)
        positions = positions - cu_seqlens[sequence]
        offsets = offsets[sequence] if isinstance(offsets, Tensor) else offsets
    elif isinstance(offsets, Tensor):
        offsets = offsets[:, None]
    dtype = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions + offsets].to(dtype) for table in (cos, sin))
    turned = apply_rotary_emb_torch(x, cos, -sin if conjugate else sin, interleaved)
    return x.copy_(turned) if inplace else turned.to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: _Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: _Offsets = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in `[B, S, 3, H, D]`, or with `num_heads_q` in `[B, S, Hq + 2 Hkv, D]`."""
    if (num_heads_q is None) == (qkv.dim() == 4):
        raise UnsupportedInput("accepted: qkv of five axes, or of four with num_heads_q")
    heads, own = qkv.flatten(2, -2), num_heads_q or qkv.shape[3]
    q, k, v = heads.split([own, *[(heads.shape[2] - own) // 2] * 2], 2)
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, *for_k, interleaved, False, seqlen_offsets)
    return qkv.copy_(torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: _Offsets = 0
) -> Tensor:
    """Turns k in `[B, S, 2, Hkv, D]`."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, False, seqlen_offsets)
    return kv.copy_(torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Turns q and k in place, by tables that it makes. xPos's `scale_base` is refused."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            raise UnsupportedInput(f"scale_base is {scale_base!r}; accepted: None")
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale = self.scale_base = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: _Offsets = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        length = max_seqlen or qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(length, qkv.device, qkv.dtype)
        tables, way = (self._cos_cached, self._sin_cached), self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *tables, None, None, way, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *tables, way, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, way, seqlen_offset)

    # Models override and read the private names below, so those are FlashAttention's too.

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device).float() / self.dim)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        steps: Tensor = self.get_buffer("inv_freq")
        steps = steps if steps.dtype == torch.float32 else self._compute_inv_freq(device)
        angles = torch.arange(seqlen, device=device)[:, None] * steps.to(device)
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
