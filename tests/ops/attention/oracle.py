"""Attention in float64, written from its definition and sharing no code with the package."""

import itertools
import math

import torch

import vortex_kernels as vk
from tests.support import same_bits

FP32_ERROR = 2e-5


def random_qkv(
    device,
    batch=2,
    heads=4,
    kv_heads=None,
    queries=200,
    keys=None,
    dim=64,
    value_dim=None,
    dtype=torch.bfloat16,
):
    kv_heads, keys = kv_heads or heads, queries if keys is None else keys
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)
    return [torch.randn(batch, *shape, device=device).to(dtype) for shape in shapes]


def for_each_head(x, q):
    """K or V in float64, with a copy for each of the query heads that share it."""
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def exact_weights(
    q, k, *, causal=False, scale=None, mask=None, window=None, softcap=None, sinks=None, alibi=None
):
    """The weight of each key for each query, and the LSE."""
    queries, keys, k = q.shape[2], k.shape[2], for_each_head(k, q)
    logits = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    diagonal = 0 if causal == "top_left" else keys - queries
    if alibi is not None:
        i, j = (torch.arange(n, device=q.device) for n in (queries, keys))
        logits = logits - alibi.double()[..., None, None] * (i[:, None] + diagonal - j).abs()
    left, right = window or (None, None)
    if causal:
        visible = visible.tril(diagonal)
    if right is not None:
        visible = visible.tril(diagonal + min(right, queries + keys))
    if left is not None:
        visible = visible.triu(diagonal - min(left, queries + keys))
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        logits = logits + mask.double()
        visible = visible & (mask != -math.inf)
    logits = logits.masked_fill(~visible, -math.inf)
    extra = torch.full((*q.shape[:3], 1), -math.inf, dtype=torch.float64, device=q.device)
    if sinks is not None:
        extra[:] = sinks.double()[:, None, None]
    logits = torch.cat([logits, extra], -1)
    lse = logits.logsumexp(-1)
    weights = logits.softmax(-1).masked_fill((lse == -math.inf)[..., None], 0)[..., :-1]
    return weights, lse


def exact(q, k, v, **options):
    """The output and LSE."""
    weights, lse = exact_weights(q, k, **options)
    return weights @ for_each_head(v, q), lse


def error(out, expected):
    return ((out.double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_matches(out, lse, q, k, v, **options):
    """In 16 bits, the error is at most twice that of rounding the weights and the output."""
    weights, expected_lse = exact_weights(q, k, **options)
    v = for_each_head(v, q)
    expected = weights @ v
    assert (out.shape, out.dtype, out.device) == (expected.shape, q.dtype, q.device)
    assert out.isfinite().all()
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, atol=2e-4, rtol=1e-5)
    reach = weights @ v.abs()
    if q.dtype == torch.float32:
        assert (out - expected).norm() <= FP32_ERROR * expected.norm()
        assert ((out - expected).abs() <= 10 * FP32_ERROR * reach).all()
        return
    rounded = (weights.to(q.dtype).double() @ v).to(q.dtype)
    error, floor = out.double() - expected, rounded.double() - expected
    # With one key or a few elements, the floor can be zero by luck.
    step = torch.finfo(q.dtype).eps
    assert error.norm() <= max(2 * floor.norm(), step / 2 * expected.norm())
    # One bad row would be lost in the norm of them all. This bound holds for any rounding.
    assert (error.abs() <= 1.5 * step * reach + 1e-6 * (q.dtype == torch.float16)).all()


def check(q, k, v, static=False, **options):
    """Runs attention, and compares it with float64. Inputs stay unchanged, and a rerun is equal."""
    before = [x.clone() for x in (q, k, v)]
    out, lse = vk.attention(q, k, v, return_lse=True, static=static, **options)
    assert all(map(same_bits, (q, k, v), before))
    assert_matches(out, lse, q, k, v, **options)
    assert same_bits(vk.attention(q, k, v, static=static, **options), out)
    return out, lse


def offsets(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def check_packed(q, k, v, query_lens, key_lens, mask=None, **options):
    """The same for attention_varlen, one sequence at a time."""
    starts = offsets(query_lens, q.device), offsets(key_lens, q.device)
    longest = max(query_lens), max(key_lens)
    out, lse = vk.attention_varlen(
        q, k, v, *starts, *longest, mask=mask, return_lse=True, **options
    )
    assert (out.shape, lse.shape) == ((*q.shape[:2], v.shape[2]), q.shape[:2])
    for i, (queries, keys) in enumerate(zip(query_lens, key_lens, strict=True)):
        rows = slice(starts[0][i], starts[0][i + 1])
        columns = slice(starts[1][i], starts[1][i + 1])
        parts = out[rows], lse[rows], q[rows], k[columns], v[columns]
        own_mask = None if mask is None else mask[i : i + 1, :, :queries, :keys]
        assert_matches(*(x.transpose(0, 1)[None] for x in parts), mask=own_mask, **options)
    return out, lse
