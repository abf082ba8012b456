"""Attend only to the blocks of keys that look closest, as sparse methods for video models do.

Each block of 64 queries ranks the blocks of keys by the product of their means, and keeps the best
sixth. The data is random, so this shows the calls and says nothing about a video's quality.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask

import vortex_kernels as vk

BLOCK = 64


def choose_blocks(q: torch.Tensor, k: torch.Tensor, share: float) -> BlockMask:
    """Returns a mask that keeps this share of each row's blocks. Nothing waits for the GPU."""
    pooled_q, pooled_k = (x.detach().unflatten(2, (-1, BLOCK)).float().mean(3) for x in (q, k))
    ranked = (pooled_q @ pooled_k.mT).argsort(descending=True).int()
    counts = ranked.new_full(ranked.shape[:3], max(1, round(share * ranked.shape[3])))
    return BlockMask.from_kv_blocks(counts, ranked, BLOCK_SIZE=BLOCK)


device, tokens = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 768)
q, k, v = torch.randn(3, 1, 4, tokens, 128, device=device, dtype=torch.bfloat16)

block_mask = choose_blocks(q, k, share=1 / 6)
out = vk.flex_attention(q, k, v, block_mask=block_mask)  # Add precision="int8" for inference.

mask = block_mask.to_dense().bool().repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v, mask), atol=1e-2, rtol=1e-2)
print(f"With {block_mask.sparsity():.0f}% of the blocks skipped, it matches SDPA under that mask")
