"""What the cases ask of the stand-in. Only they may import this."""

import ctypes
from typing import NamedTuple

import torch

_runtime = ctypes.CDLL(None)
_runtime.fake_take_log.restype = ctypes.c_char_p

has_context = _runtime.fake_has_context


class Launch(NamedTuple):
    kernel: str
    device: int
    stream: int
    argument: bytes  # The first, and what follows it in memory.


def launches():
    """Those of our kernels since the last call."""
    lines = (line.split() for line in _runtime.fake_take_log().decode().splitlines())
    return [Launch(name, int(at), int(stream), bytes.fromhex(x)) for name, at, stream, x in lines]


def blank_qkv(batch=2, heads=4, kv_heads=None, queries=200, keys=None, dim=64, **options):
    options = {"dtype": torch.bfloat16, "device": "cuda"} | options
    shapes = (heads, queries), *[(kv_heads or heads, keys or queries)] * 2
    return [torch.empty(batch, *shape, dim, **options) for shape in shapes]
