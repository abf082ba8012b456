"""Seeded random combinations of shapes, strides and options."""

import random

import pytest
import torch

from tests.ops.attention.draws import (
    random_length,
    random_mask,
    random_options,
    random_widths,
    scattered,
)
from tests.ops.attention.oracle import check, check_packed, random_qkv

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.mark.parametrize("case", range(40))
@pytest.mark.halved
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
@pytest.mark.halved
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
