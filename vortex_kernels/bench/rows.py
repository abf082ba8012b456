"""What each case does on the way to its row of results."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.errors import WrongResult
from vortex_kernels.integrations.sdpa import override_sdpa
from vortex_kernels.ops.attention.call.options import Precision

Case = Callable[[str, Ceilings], Result]

# Two right bf16 results differ by about 0.3%, and the 8-bit one is off by about 4%.
# Through the layers of a random model, that first difference grows.
_AGREEMENT = {"exact": 0.01, "int8": 0.05, "fp32": 1e-4, "model": 0.1}


def timed(name: str, baseline: str, times: timing.Comparison) -> Result:
    return Result(name, baseline, times.ours_ms, times.baseline_ms, times.speedup)


def with_flops(result: Result, flops: float, ceilings: Ceilings) -> Result:
    rate = flops / result.ours_ms / 1e9
    share = rate / ceilings.gemm_tflops
    return dataclasses.replace(result, rate=rate, unit="TFLOP/s", share_of_ceiling=share)


def with_bytes(result: Result, moved: int, copy_gbps: float) -> Result:
    rate = moved / result.ours_ms / 1e6
    return dataclasses.replace(result, rate=rate, unit="GB/s", share_of_ceiling=rate / copy_gbps)


def against_a_copy(name: str, work: timing.Work, read: int) -> Result:
    result = timed(name, "a copy of as many bytes", timing.compare(work, baselines.copy(read // 2)))
    return with_bytes(result, read, read / result.baseline_ms / 1e6)


def against_a_gemm(name: str, work: timing.Work, flops: float, ceilings: Ceilings) -> Result:
    times, share = timing.compare(work, baselines.large_gemm()), flops / baselines.GEMM_FLOPS
    scaled = share * times.baseline_ms, share * times.speedup
    return with_flops(Result(name, "as much GEMM", times.ours_ms, *scaled), flops, ceilings)


def on_our_kernels(name: str, work: Callable[[], Any], precision: Precision) -> Any:
    with override_sdpa(precision) as report:
        out = work()
    if list(report.kernels) != [precision]:
        raise WrongResult(f"{name}: not every call took our {precision} kernel:\n{report}")
    return out


def check_close(
    name: str, ours: torch.Tensor, theirs: torch.Tensor, precision: str = "exact"
) -> None:
    difference = ((ours.float() - theirs).norm() / theirs.float().norm()).item()
    if not difference < _AGREEMENT[precision]:
        raise WrongResult(f"{name}: the result differs from SDPA's by {difference:.2%}")
