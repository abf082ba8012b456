"""The process that `startup` starts. It times one first call, and prints the result as JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import sys
import time
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.bench import loaders
from vortex_kernels.bench.shapes import AttentionShape, concat_tensors
from vortex_kernels.errors import WrongResult
from vortex_kernels.jit import Module, Template
from vortex_kernels.jit.tuning import autotune
from vortex_kernels.ops.attention import attention, create_block_mask, flex_attention
from vortex_kernels.ops.mla import concat_mla_k


def _ms(work: timing.Work) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def _small_kernel(loader: str, warm: bool) -> dict[str, Any]:
    x = torch.randn(loaders.ELEMENTS, device="cuda")
    out = torch.full_like(x, torch.nan)
    load = functools.cache(loaders.LOADERS[loader](out, x))
    found: dict[str, Any] = {"first_ms": _ms(lambda: load()())}
    if not torch.equal(out, 2 * x):
        raise WrongResult(f"the kernel that {loader} loaded did not double its input")
    if warm and loader not in ("ours", "lean"):
        for ours in ("ours", "lean") if loader == "torch" else ("ours",):
            work = loaders.LOADERS[ours](out, x)()
            found[f"call_{ours}"] = dataclasses.asdict(timing.compare_host(work, load()))
    return found


def _autotune() -> dict[str, Any]:
    """The whole of it: compiling, checking and timing."""
    x = torch.randn(2**20, device="cuda")
    template = Template(loaders.SOURCE)

    def run(module: Module, x: torch.Tensor) -> torch.Tensor:
        out, block = torch.empty_like(x), module.constants["BLOCK"]
        assert isinstance(block, int)
        module.scale(out, x, 2.0, len(x), grid=-(-len(x) // block), block=block)
        return out

    def tune(blocks: range) -> object:
        return autotune(template, {"BLOCK": blocks}, run, x, reference=lambda x: 2 * x)

    tune(range(1, 2))  # Imports the compiler's driver, and loads the kernels that check results.
    return {
        "one_ms": _ms(lambda: template.specialize(BLOCK=32)),
        "sixteen_ms": _ms(lambda: tune(range(64, 1025, 64))),
    }


def _with_a_variant(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal ALiBi, with the making of its block mask."""
    block_mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, q.shape[2], k.shape[2])
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + (j - i) / 2 ** (h + 1), block_mask)


def _measure(operation: str, *flags: str) -> dict[str, Any]:
    if operation == "concat":
        return {"first_ms": _ms(functools.partial(concat_mla_k, *concat_tensors(16)))}
    if operation in ("attention", "variant"):
        tensors = AttentionShape("", 1, 8, 8, 512, 128).tensors()
        attend: Any = attention if operation == "attention" else _with_a_variant
        return {"first_ms": _ms(functools.partial(attend, *tensors))}
    return _autotune() if operation == "autotune" else _small_kernel(operation, "--warm" in flags)


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
