"""Benchmark results, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vortex_kernels.bench.shapes import ATTENTION
from vortex_kernels.timing import duration

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """One row. `speedup` is the baseline's time over ours, so higher is better."""

    name: str
    baseline: str
    ours_ms: float
    baseline_ms: float
    speedup: float
    rate: float | None = None
    unit: str | None = None
    share_of_ceiling: float | None = None


@dataclass(frozen=True)
class Ceilings:
    """A large bf16 matrix product, and a large copy counted as bytes read plus written."""

    gemm_tflops: float
    copy_gbps: float


HEADER = f"{'case':<18}{'ours':>11}{'rate':>15}{'of ceiling':>12}{'speedup':>9}  baseline"


def row(result: Result) -> str:
    rate = "" if result.rate is None else f"{result.rate:.0f} {result.unit}"
    share = "" if result.share_of_ceiling is None else f"{result.share_of_ceiling:.1%}"
    return (
        f"{result.name:<18}{duration(result.ours_ms):>11}{rate:>15}{share:>12}"
        f"{result.speedup:>8.2f}x  {result.baseline}, {duration(result.baseline_ms)}"
    )


def attention_mean(results: Sequence[Result]) -> float | None:
    """The geometric mean speedup over the attention shapes, if all of them were run."""
    speedups = {result.name: result.speedup for result in results if result.name in ATTENTION}
    return statistics.geometric_mean(speedups.values()) if len(speedups) == len(ATTENTION) else None


def document(
    machine: dict[str, str], ceilings: Ceilings, results: Sequence[Result]
) -> dict[str, Any]:
    return {
        "format": "vortex_kernels.bench",
        "version": FORMAT_VERSION,
        "machine": machine,
        "ceilings": dataclasses.asdict(ceilings),
        "results": [dataclasses.asdict(result) for result in results],
        "attention_geometric_mean": attention_mean(results),
    }
