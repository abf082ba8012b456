"""Seeded random combinations of shapes, strides and options."""

import math
import random

import pytest
import torch

from tests.ops.attention.oracle import check, check_packed, random_qkv

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def scattered(tensor, rng):
    """The same values in a random memory order, with random gaps."""
    order = list(range(tensor.dim()))
    last = [order.pop()] if rng.random() < 0.85 else []
    rng.shuffle(order)
    order += last
    gaps = [rng.choice([0, 0, 8, 3]) for _ in order]
    buffer = tensor.new_full(
        [tensor.shape[a] + g for a, g in zip(order, gaps, strict=True)], math.nan
    )
    view = buffer.permute([order.index(axis) for axis in range(tensor.dim())])
    return view[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


def random_length(rng):
    return rng.choice(
        [rng.randint(1, 9), 64 * rng.randint(1, 6) + rng.randint(-1, 1), rng.randint(1, 700)]
    )


def random_options(rng, heads, device):
    bound = lambda: rng.choice([None, 0, rng.randint(1, 300)])  # noqa: E731
    return {
        "causal": rng.choice([False, True, "top_left"]),
        "scale": rng.choice([None, None, 0.05, -0.1]),
        "window": rng.choice([None, (bound(), bound())]),
        "softcap": rng.choice([None, None, 5.0]),
        "sinks": rng.choice([None, None, torch.randn(heads, device=device)]),
    }


def random_mask(rng, scores, dtype, device):
    shape = [rng.choice([1, size, size]) for size in scores]
    visible = torch.rand(shape, device=device) > rng.choice([0, 0.2, 0.99])
    visible[..., rng.randint(0, shape[3]) :] &= rng.random() < 0.5
    bias = torch.randn(shape, device=device).masked_fill(~visible, -math.inf)
    return rng.choice([None, None, visible, bias.to(dtype), bias])


def random_widths(rng):
    dim = rng.choice([8 * rng.randint(1, 32), 64, 128, rng.randint(1, 256)])
    return dim, rng.choice([dim, dim, 8 * rng.randint(1, 32)])


@pytest.mark.parametrize("case", range(40))
def test_batched(device, force_tiles, case):
    rng = random.Random(case)
    force_tiles(case % 3, multiprocessors=rng.choice([3, 132]))
    batch, kv_heads, queries = rng.randint(1, 3), rng.randint(1, 3), random_length(rng)
    heads, keys = kv_heads * rng.choice([1, 2, 5]), random_length(rng) * rng.choice([1, 1, 6])
    dtype = rng.choice([torch.bfloat16, torch.float16])
    qkv = random_qkv(device, batch, heads, kv_heads, queries, keys, *random_widths(rng), dtype)
    check(
        *(scattered(tensor, rng) for tensor in qkv),
        mask=random_mask(rng, (batch, heads, queries, keys), dtype, device),
        static=rng.random() < 0.3,
        **random_options(rng, heads, device),
    )


@pytest.mark.parametrize("case", range(12))
def test_packed(device, force_tiles, case):
    rng = random.Random(1000 + case)
    force_tiles(case % 3, multiprocessors=rng.choice([3, 132]))
    count, kv_heads = rng.randint(1, 7), rng.randint(1, 3)
    heads = kv_heads * rng.choice([1, 3])
    queries, keys = (
        [random_length(rng) * (rng.random() > 0.15) for _ in range(count)] for _ in "qk"
    )
    qkv = random_qkv(device, 1, heads, kv_heads, sum(queries), sum(keys), *random_widths(rng))
    qkv = [scattered(tensor[0].transpose(0, 1), rng) for tensor in qkv]
    check_packed(*qkv, queries, keys, **random_options(rng, heads, device))
