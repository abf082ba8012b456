"""DeepSeek's inputs, and the check of mla_attention."""

import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import assert_matches
from tests.support import same_bits


def deepseek(device, queries=300, keys=None, heads=5, nope=128, rope=64, dtype=torch.bfloat16):
    """k_nope and v are the halves of one projection, and k_rope is the end of the latent's."""
    keys = queries if keys is None else keys
    shapes = (queries, heads, nope + rope), (keys, heads, nope + 128), (keys, 1, 512 + rope)
    q, kv, latent = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return q, kv[..., :nope], latent[..., 512:], kv[..., nope:]


def whole(q, k_nope, k_rope, v):
    return q, torch.cat([k_nope, k_rope.expand(-1, k_nope.shape[1], -1)], -1), v


def batched(*tensors):
    return [x.transpose(0, 1)[None] for x in tensors]


def check(*tensors, causal=True, static=False, **options):
    before = [x.clone() for x in tensors]
    out, lse = vk.mla_attention(*tensors, causal=causal, static=static, return_lse=True, **options)
    assert all(map(same_bits, tensors, before))
    assert_matches(*batched(out, lse, *whole(*tensors)), causal=causal, **options)
    return out
