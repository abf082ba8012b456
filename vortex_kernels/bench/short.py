"""Short sequences with their lengths baked in. Memory bounds them, so a copy is the baseline."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines, training
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, timed, with_bytes
from vortex_kernels.bench.shapes import random_bf16
from vortex_kernels.ops.attention import attention


class _Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    biased: bool = False

    def tensors(self) -> list[Any]:
        """q, k and v in `[B, S, H, D]` memory, and a bias for the whole batch or None."""
        lengths = self.queries, self.keys, self.keys
        qkv = [random_bf16(self.batch, n, self.heads, self.dim).transpose(1, 2) for n in lengths]
        return [*qkv, random_bf16(1, self.heads, *lengths[:2]) if self.biased else None]


_SHAPES = {
    "vit": _Shape(256, 12, 197, 197, 64),
    "dino": _Shape(128, 16, 257, 257, 64),
    "swin": _Shape(4096, 3, 49, 49, 32, biased=True),
    "swin144": _Shape(1024, 6, 144, 144, 32, biased=True),
    "bert": _Shape(256, 12, 128, 128, 64),
    "clip": _Shape(1024, 8, 77, 77, 64),
    "cross77": _Shape(16, 10, 4096, 77, 64),
    "temporal": _Shape(8192, 8, 16, 16, 64),
    "dit": _Shape(128, 16, 256, 256, 72),
}


def _forward(shape: _Shape, name: str, ceilings: Ceilings) -> Result:
    q, k, v, bias = shape.tensors()
    ours = functools.partial(attention, q, k, v, mask=bias, static=True)
    check_close(name, ours(), baselines.sdpa(q, k, v, mask=bias))
    moved = 2 * q.nbytes + k.nbytes + v.nbytes
    result = timed(name, "a copy", timing.compare(ours, baselines.copy(moved // 2)))
    return with_bytes(result, moved, ceilings.copy_gbps)


def _backward(shape: _Shape, name: str, ceilings: Ceilings) -> Result:
    q, k, v, bias = tensors = shape.tensors()
    leaves = [x.requires_grad_() for x in tensors if x is not None]
    outs = attention(q, k, v, mask=bias, static=True), baselines.sdpa(q, k, v, mask=bias)
    seed = torch.randn_like(outs[0])
    ours, theirs = (
        functools.partial(torch.autograd.grad, out, leaves, seed, retain_graph=True) for out in outs
    )
    training.check_gradients(name, ours(), theirs())
    return timed(name, "SDPA", training.compare(ours, theirs))


CASES: dict[str, Case] = {
    **{f"short-{name}": functools.partial(_forward, shape) for name, shape in _SHAPES.items()},
    **{
        f"backward-{name}": functools.partial(_backward, _SHAPES[name])
        for name in ("vit", "swin", "swin144", "bert", "clip", "temporal")
    },
}
