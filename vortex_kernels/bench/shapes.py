"""The benchmark's problems."""

from __future__ import annotations

import functools
import random
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class AttentionShape:
    name: str
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    causal: bool = False
    value_dim: int | None = None
    query_len: int | None = None

    @property
    def flops(self) -> int:
        """The operations of both matrix products, halved when causal."""
        scores = self.batch * self.heads * (self.query_len or self.length) * self.length
        return scores * (self.head_dim + (self.value_dim or self.head_dim)) * (2 - self.causal)

    @property
    def sizes(self) -> list[tuple[int, int, int, int]]:
        """The shapes of q, k and v."""
        return [
            (self.batch, self.heads, self.query_len or self.length, self.head_dim),
            (self.batch, self.kv_heads, self.length, self.head_dim),
            (self.batch, self.kv_heads, self.length, self.value_dim or self.head_dim),
        ]

    def tensors(
        self, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
    ) -> list[torch.Tensor]:
        """Random normal q, k and v."""
        return [torch.randn(size, dtype=dtype, device=device) for size in self.sizes]


ATTENTION = {
    shape.name: shape
    for shape in (
        AttentionShape("1k", 16, 16, 16, 1024, 128),
        AttentionShape("4k", 4, 16, 16, 4096, 128),
        AttentionShape("4k-causal", 4, 16, 16, 4096, 128, causal=True),
        AttentionShape("16k", 1, 16, 16, 16384, 128),
        AttentionShape("llama", 2, 32, 8, 8192, 128, causal=True),
        AttentionShape("flux", 1, 24, 24, 4608, 128),
        AttentionShape("wan", 1, 12, 12, 32760, 128),
        AttentionShape("cogvideo", 2, 30, 30, 17776, 64),
        AttentionShape("gpt2", 32, 12, 12, 1024, 64, causal=True),
        AttentionShape("d256", 2, 8, 8, 8192, 256, causal=True),
        AttentionShape("mla", 1, 128, 128, 4096, 192, causal=True, value_dim=128),
        AttentionShape("d96", 128, 8, 8, 512, 96, causal=True),
        AttentionShape("d72", 4, 16, 16, 4096, 72),
        AttentionShape("d32", 2, 4, 4, 16384, 32),
    )
}

DECODE = {
    shape.name: shape
    for shape in (
        AttentionShape("decode-32x8k", 32, 32, 8, 8192, 128, query_len=1),
        AttentionShape("decode-1x32k", 1, 32, 8, 32768, 128, query_len=1),
        AttentionShape("decode-1x4k", 1, 32, 8, 4096, 128, query_len=1),
    )
}

# Where cuDNN and FlashAttention have no kernel.
WIDE = {
    shape.name: shape
    for shape in (
        AttentionShape("d1024", 32, 32, 32, 512, 1024),
        AttentionShape("d512", 1, 1, 1, 16384, 512),
    )
}

# The batch shrinks as the length grows, to keep at least 16k tokens.
LENGTHS = {
    length: AttentionShape(f"len-{length}", max(1, 16384 // length), 16, 16, length, 128)
    for length in (512 * 2**doublings for doublings in range(8))
}


def document_lengths(tokens: int, seed: int = 0) -> list[int]:
    """Returns the lengths of documents that fill `tokens`, drawn evenly from 1 to 1,023."""
    draw, lengths = random.Random(seed), []
    while tokens:
        lengths.append(min(tokens, draw.randint(1, 1023)))
        tokens -= lengths[-1]
    return lengths


def random_bf16(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def concat_tensors(tokens: int, device: str = "cuda") -> list[torch.Tensor]:
    """k, k_nope and k_rope as DeepSeek-V3 has them: k_nope is half of a 256-wide projection."""

    rows = functools.partial(random_bf16, tokens, device=device)
    return [rows(128, 192), rows(128, 256)[..., :128], rows(1, 64)]
