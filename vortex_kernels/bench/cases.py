"""The cases that run on the GPU. Each checks its result before it is timed."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines, startup
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.shapes import (
    ATTENTION,
    CONCAT_TOKENS,
    DECODE,
    LENGTHS,
    AttentionShape,
    concat_tensors,
)
from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.mla import concat_mla_k

Case = Callable[[str, Ceilings], Result]

# Two right bf16 results differ by about 0.3%, and the 8-bit one is off by about 4%.
_AGREEMENT = {"exact": 0.01, "int8": 0.05}


def _timed(name: str, baseline: str, times: timing.Comparison) -> Result:
    return Result(name, baseline, times.ours_ms, times.baseline_ms, times.speedup)


def _with_flops(result: Result, flops: float, ceilings: Ceilings) -> Result:
    rate = flops / result.ours_ms / 1e9
    share = rate / ceilings.gemm_tflops
    return dataclasses.replace(result, rate=rate, unit="TFLOP/s", share_of_ceiling=share)


def _with_bytes(result: Result, moved: int, copy_gbps: float) -> Result:
    rate = moved / result.ours_ms / 1e6
    return dataclasses.replace(result, rate=rate, unit="GB/s", share_of_ceiling=rate / copy_gbps)


def _check(name: str, ours: torch.Tensor, theirs: torch.Tensor, precision: str = "exact") -> None:
    difference = ((ours.float() - theirs).norm() / theirs.float().norm()).item()
    if not difference < _AGREEMENT[precision]:
        raise WrongResult(f"{name}: the result differs from SDPA's by {difference:.2%}")


def _against_sdpa(shape: AttentionShape, precision: str, name: str, ceilings: Ceilings) -> Result:
    q, k, v = shape.tensors()
    ours = functools.partial(attention, q, k, v, causal=shape.causal, precision=precision)
    theirs = functools.partial(baselines.sdpa, q, k, v, shape.causal)
    _check(name, ours(), theirs(), precision)
    result = _timed(name, "SDPA", timing.compare(ours, theirs))
    if name in DECODE:
        return _with_bytes(result, k.nbytes + v.nbytes, ceilings.copy_gbps)
    return _with_flops(result, shape.flops, ceilings)


def _masked(additive: bool, name: str, ceilings: Ceilings) -> Result:
    shape = ATTENTION["4k"]
    q, k, v = shape.tensors()
    if additive:
        seen, mask = 1.0, torch.randn(1, shape.heads, shape.length, shape.length).to(q)
    else:
        seen = 0.75
        visible = torch.arange(shape.length, device=q.device) < seen * shape.length
        mask = visible.repeat(shape.batch, 1, 1, 1)
    ours = functools.partial(attention, q, k, v, mask=mask)
    theirs = functools.partial(baselines.sdpa, q, k, v, mask=mask)
    _check(name, ours(), theirs())
    result = _timed(name, "SDPA with the mask", timing.compare(ours, theirs))
    return _with_flops(result, seen * shape.flops, ceilings)


def _window(name: str, ceilings: Ceilings) -> Result:
    shape, keys = ATTENTION["llama"], 1024
    q, k, v = shape.tensors()
    full = functools.partial(attention, q, k, v, causal=True)
    ours = functools.partial(full, window=(keys - 1, 0))
    band = torch.ones(shape.length, shape.length, dtype=torch.bool, device=q.device)
    band = band.tril().triu(1 - keys)
    _check(name, ours()[:, :1], baselines.sdpa(q[:, :1], k[:, :1], v[:, :1], mask=band))
    result = _timed(name, "ours, full causal", timing.compare(ours, full))
    return _with_flops(result, 2 * shape.flops * band.float().mean().item(), ceilings)


def _static(shape: AttentionShape, name: str, ceilings: Ceilings) -> Result:
    q, k, v = shape.tensors()
    dynamic = functools.partial(attention, q, k, v, causal=shape.causal)
    ours = functools.partial(dynamic, static=True)
    _check(name, ours(), baselines.sdpa(q, k, v, shape.causal))
    result = _timed(name, "ours, run-time lengths", timing.compare(ours, dynamic))
    return _with_flops(result, shape.flops, ceilings)


def _concat(name: str, ceilings: Ceilings) -> Result:
    k, k_nope, k_rope = concat_tensors(CONCAT_TOKENS[name])
    ours = functools.partial(concat_mla_k, k, k_nope, k_rope)
    theirs = functools.partial(baselines.concat, k_nope, k_rope)
    ours()
    if not torch.equal(k, theirs()):
        raise WrongResult(f"{name}: the result differs from torch.cat's")
    result = _timed(name, "torch.cat", timing.compare(ours, theirs))
    # A share this near to 1 needs its own interleaved copy.
    copy_ms = result.ours_ms * timing.compare(ours, baselines.large_copy()).speedup
    moved = k.nbytes + k_nope.nbytes + k_rope.nbytes
    return _with_bytes(result, moved, 2 * baselines.COPY_BYTES / copy_ms / 1e6)


def _host_attention(name: str, ceilings: Ceilings) -> Result:
    q, k, v = AttentionShape(name, 1, 8, 8, 256, 128).tensors()
    sdpa = torch.nn.functional.scaled_dot_product_attention
    times = timing.compare_host(lambda: attention(q, k, v), lambda: sdpa(q, k, v))
    return _timed(name, "SDPA", times)


def _host_concat(name: str, ceilings: Ceilings) -> Result:
    k, k_nope, k_rope = concat_tensors(4)
    x = torch.randn(1024, device="cuda")
    times = timing.compare_host(lambda: concat_mla_k(k, k_nope, k_rope), lambda: x.add_(1))
    return _timed(name, "x.add_(1)", times)


_INT8: dict[str, Case] = {
    f"int8-{name}": functools.partial(_against_sdpa, s, "int8") for name, s in ATTENTION.items()
}
_INT8_HEADLINE = [f"int8-{name}" for name in ("4k", "16k", "llama", "flux", "wan", "cogvideo")]

DEFAULT: dict[str, Case] = {
    **{
        name: functools.partial(_against_sdpa, s, "exact")
        for name, s in (ATTENTION | DECODE).items()
    },
    **{name: _INT8[name] for name in _INT8_HEADLINE},
    "4k-padded": functools.partial(_masked, False),
    "4k-bias": functools.partial(_masked, True),
    "llama-window": _window,
    **dict.fromkeys(CONCAT_TOKENS, _concat),
    "host-attention": _host_attention,
    "host-concat": _host_concat,
}
# These compile a good deal, so they run only when named.
GROUPS: dict[str, dict[str, Case]] = {
    "int8": _INT8,
    "lengths": {
        f"{precision}-len-{length}": functools.partial(_against_sdpa, shape, precision)
        for length, shape in LENGTHS.items()
        for precision in ("exact", "int8")
    },
    "static": {f"static-{name}": functools.partial(_static, s) for name, s in ATTENTION.items()},
    "startup": {
        "cold-concat": startup.cold_concat,
        "warm-concat": functools.partial(startup.warm_load, "concat"),
        "warm-attention": functools.partial(startup.warm_load, "attention"),
    },
}
