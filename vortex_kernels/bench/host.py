"""The CPU time of a warm call, which is all that a model that waits for the host sees."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from vortex_kernels import timing
from vortex_kernels.bench import loaders
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, on_our_kernels, timed
from vortex_kernels.bench.shapes import AttentionShape
from vortex_kernels.integrations.flash_attn import flash_attn_func
from vortex_kernels.integrations.sageattention import sageattn
from vortex_kernels.integrations.sdpa import sdpa
from vortex_kernels.ops.attention import attention

_SHAPE = AttentionShape("", 1, 8, 8, 256, 128)
_LAYERS = 12
_NEW_LENGTHS = range(300, 900)


def _against_sdpa(attend: Callable[..., object], name: str, ceilings: Ceilings) -> Result:
    q, k, v = _SHAPE.tensors()
    theirs = F.scaled_dot_product_attention
    return timed(
        name, "SDPA", timing.compare_host(lambda: attend(q, k, v), lambda: theirs(q, k, v))
    )


def _both_passes(dropout_p: float, name: str, ceilings: Ceilings) -> Result:
    """One layer in a chain of twelve, with autograd's own thread, as a training loop has it."""
    q, k, v = (x.requires_grad_() for x in _SHAPE.tensors())
    seed = torch.randn_like(q)

    def layer_ms(attend: Callable[..., torch.Tensor]) -> float:
        torch.cuda.synchronize()
        out, started = q, time.perf_counter()
        for _ in range(_LAYERS):
            out = attend(out, k, v, dropout_p=dropout_p)
        torch.autograd.grad(out, (q, k, v), seed)
        return (time.perf_counter() - started) * 1e3 / _LAYERS

    on_our_kernels(name, lambda: layer_ms(sdpa), "exact")
    pairs = [(layer_ms(sdpa), layer_ms(F.scaled_dot_product_attention)) for _ in range(300)]
    return timed(name, "SDPA", timing.Comparison.of(*zip(*pairs, strict=True)))


def _adapter(int8: bool, name: str, ceilings: Ceilings) -> Result:
    """The baseline's views are made beforehand."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in _SHAPE.tensors())
    own = functools.partial(attention, *(x.transpose(1, 2) for x in (q, k, v)))
    adapter = functools.partial(flash_attn_func, q, k, v)
    if int8:
        own = functools.partial(own, precision="int8")
        adapter = functools.partial(sageattn, q, k, v, "NHD")
    return timed(name, "ours, attention", timing.compare_host(adapter, own))


def _template(name: str, ceilings: Ceilings) -> Result:
    x = torch.randn(loaders.ELEMENTS, device="cuda")
    ours = loaders.ours(torch.empty_like(x), x)()
    return timed(name, "x.add_(1)", timing.compare_host(ours, lambda: x.add_(1)))


def _new_lengths(queries: int | None, name: str, ceilings: Ceilings) -> Result:
    """The mean over a run of lengths, so it includes planning for each new class of them."""
    whole = AttentionShape(name, 1, 8, 2, _NEW_LENGTHS.stop, 128).tensors()
    calls = [
        [x[:, :, :n].clone() for x, n in zip(whole, (queries or keys, keys, keys), strict=True)]
        for keys in _NEW_LENGTHS
    ]

    def mean_ms(scale: float) -> float:
        times = []
        for q, k, v in calls:
            torch.cuda.synchronize()
            started = time.perf_counter()
            attention(q, k, v, causal=True, scale=scale)
            times.append(time.perf_counter() - started)
        return statistics.mean(times) * 1e3

    # Another scale takes the same kernels, which are then loaded, but plans of its own.
    _, new, seen = mean_ms(0.1), mean_ms(0.2), mean_ms(0.2)
    return Result(name, "ours, the same lengths again", new, seen, seen / new)


CASES: dict[str, Case] = {
    "host-attention": functools.partial(_against_sdpa, attention),
    "host-sdpa": functools.partial(_against_sdpa, sdpa),
    "host-train": functools.partial(_both_passes, 0.0),
    "host-train-dropout": functools.partial(_both_passes, 0.1),
    "host-flash": functools.partial(_adapter, False),
    "host-sage": functools.partial(_adapter, True),
    "host-template": _template,
    **{
        f"host-new-{name}": functools.partial(_new_lengths, queries)
        for name, queries in (("1q", 1), ("5q", 5), ("prefill", None))
    },
}
