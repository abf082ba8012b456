"""Packed sequences to test on."""

import torch

LENGTHS = {
    "mixed": ([300, 0, 1, 128, 129, 0, 700, 64], [300, 0, 1, 128, 129, 0, 700, 64]),
    "queries and keys differ": ([5, 200, 0, 130, 40], [900, 3, 77, 0, 256]),
    "decode": ([1, 1, 1], [9000, 1, 4000]),
    "many": ([i * 37 % 150 for i in range(90)], [i * 53 % 170 for i in range(90)]),
    "one token": ([1], [1]),
    "no keys": ([4, 90], [0, 0]),
}


def packed_qkv(device, queries, keys, heads=4, kv_heads=2, dim=64, value_dim=None):
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [torch.randn(shape, device=device).bfloat16() for shape in shapes]
