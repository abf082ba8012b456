"""Some score and mask functions, and their check against float64."""

import math

import torch
from torch.nn.attention import flex_attention as torchs

import vortex_kernels as vk
from tests.ops.attention.derivatives import assert_close, gradients, in_float64, seed_for
from tests.ops.attention.oracle import assert_matches, exact, for_each_head


def causal(b, h, q, k):
    return q >= k


def alibi(score, b, h, q, k):
    return score + torch.exp2(-(h + 1) / 2) * (k - q)


def capped(score, b, h, q, k):
    return 2 * torch.tanh(score / 2)


def documents(ids):
    return lambda b, h, q, k: (ids[b, q] == ids[b, k]) & (q >= k)


def document_ids(batch, tokens, mean, device):
    return (torch.rand(batch, tokens, device=device) < 1 / mean).cumsum(1)


def places(q, k):
    sizes = *q.shape[:3], k.shape[2]
    return torch.meshgrid(*(torch.arange(size, device=q.device) for size in sizes), indexing="ij")


def shown_by(block_mask, q, k):
    """Each score's block must be listed as full, or as partial where the function shows it."""
    b, h, i, j = places(q, k)
    rows, columns = i // block_mask.BLOCK_SIZE[0], j // block_mask.BLOCK_SIZE[1]

    def listed(counts, lists):
        used = torch.arange(lists.shape[3], device=q.device) < counts[..., None]
        each = torch.arange(int(columns.max()) + 1, device=q.device)
        dense = ((lists[..., None] == each) & used[..., None]).any(3)
        return dense[b % dense.shape[0], h % dense.shape[1], rows, columns]

    inside = torchs.create_mask(block_mask.mask_mod, *i.shape, q.device)
    shown = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & inside
    if block_mask.full_kv_num_blocks is None:
        return shown
    return shown | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)


def as_bias(q, k, score_mod=None, block_mask=None):
    """What turns the plain scores into the variant's, in float64."""
    scores = q.double() @ for_each_head(k, q).mT * q.shape[3] ** -0.5
    bias = (score_mod(scores, *places(q, k)) if score_mod else scores) - scores
    return bias.masked_fill(~shown_by(block_mask, q, k), -math.inf) if block_mask else bias


def check(q, k, v, score_mod=None, block_mask=None, **options):
    out, lse = vk.flex_attention(q, k, v, score_mod, block_mask, None, True, True, **options)
    assert_matches(out, lse, q, k, v, mask=as_bias(q, k, score_mod, block_mask))
    return out


def check_gradients(qkv, make=lambda: None, learned=(), block_mask=None, attend=vk.flex_attention):
    """`make` gives the score function from the learned tensors."""
    tensors = [*qkv, *learned]
    seeds = [seed_for(qkv[0], qkv[2]), torch.randn_like(qkv[0][..., 0].float())]

    def ours(q, k, v, *rest):
        return attend(q, k, v, make(*rest), block_mask, enable_gqa=True, return_lse=True)

    def truth(q, k, v, *rest):
        return exact(q, k, v, mask=as_bias(q, k, make(*rest), block_mask))

    found = gradients(ours, tensors, seeds)
    assert_close(found, in_float64(truth, tensors, seeds), tensors)
    return found
