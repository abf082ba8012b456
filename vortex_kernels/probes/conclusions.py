"""What follows from a report's figures for the design of a kernel."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from vortex_kernels.probes.geometry import Geometry
from vortex_kernels.probes.limits import Feature, emulates_fp8_mma
from vortex_kernels.probes.pipeline_costs import HANDOFFS
from vortex_kernels.probes.results import AttentionCeiling, KernelUse, Measurement

Measurements = Mapping[str, Measurement]

_HEAD_DIMS = (32, 64, 128, 256)
_PRODUCTS = {"exact": ("bf16", "bf16"), "int8": ("int8", "fp8")}
_CLEAR_GAIN = 1.05


def attention_ceilings(measured: Measurements) -> tuple[AttentionCeiling, ...]:
    """A score costs 2 * head dim operations in each product, and one ex2."""
    if "wgmma.bf16" not in measured:
        return ()
    return tuple(
        AttentionCeiling(
            head_dim,
            precision,
            statistics.harmonic_mean([measured[f"wgmma.{kind}"].value for kind in kinds]),
            4 * head_dim * measured["rate.ex2_f32.per_second"].value,
        )
        for precision, kinds in _PRODUCTS.items()
        for head_dim in _HEAD_DIMS
    )


def draw(
    arch: str,
    geometry: Geometry,
    kernels: Mapping[str, KernelUse],
    measured: Measurements,
    ceilings: Sequence[AttentionCeiling],
) -> tuple[str, ...]:
    return (
        *_barrier(measured),
        _registers(geometry, kernels),
        *_mma(arch, measured),
        _warpgroups(geometry),
        *_accumulator(measured),
        *_ceilings(arch, ceilings),
    )


def _barrier(measured: Measurements) -> Iterator[str]:
    costs = [
        (measured[f"{n}.empty"], form) for n, form in HANDOFFS.items() if f"{n}.empty" in measured
    ]
    if len(costs) < 2:
        return
    (best, form), (second, other), *_ = sorted(costs, key=lambda cost: cost[0].value)
    if best.high >= second.low or second.value < _CLEAR_GAIN * best.value:
        yield f"No barrier is clearly cheapest: {form} and {other} take about {best.value:.0f} ns."
    else:
        yield (
            f"The cheapest handoff is through {form}: {best.value:.0f} ns, "
            f"against {second.value:.0f} ns for {other}."
        )


def _registers(geometry: Geometry, kernels: Mapping[str, KernelUse]) -> str:
    both, score = kernels["both_roles"], kernels["score_role"]
    if both.spilled_bytes:
        return (
            f"The roles do not fit in the registers: each of {geometry.threads} threads gets "
            f"{both.registers}, and spills {both.spilled_bytes} bytes."
        )
    resident = "" if both.blocks_per_sm is None else f" Blocks per SM: {both.blocks_per_sm}."
    return (
        f"The roles fit in the registers: {both.registers} for each of {geometry.threads} threads, "
        f"with no spill. The score role alone needs {score.registers}.{resident}"
    )


def _mma(arch: str, measured: Measurements) -> Iterator[str]:
    if reason := Feature.FP8.missing_on(arch):
        yield f"P times V cannot be in FP8: {reason}."
    elif emulates_fp8_mma(arch):
        yield (
            f"FP8 mma.sync is not native on {arch}. It is compiled to conversions and fp16 "
            "products, so its figures say nothing of the FP8 tensor cores."
        )
    if "mma.both.throughput" in measured:
        int8, fp8, both = (measured[f"mma.{n}.throughput"].value for n in ("int8", "fp8", "both"))
        hidden = (int8 + fp8 - both) / min(int8, fp8)
        verdict = (
            "overlap" if hidden > 0.8 else "overlap in part" if hidden > 0.2 else "do not overlap"
        )
        yield (
            f"INT8 and FP8 mma.sync {verdict}: at full throughput, one of each takes {both:.1f} "
            f"clocks, against {int8:.1f} + {fp8:.1f} apart. A single chain shows only latency."
        )


def _warpgroups(geometry: Geometry) -> str:
    roles = geometry.score_range, geometry.consumer_range
    warps = " and ".join(f"{role[0]}-{role[-1]}" for role in roles)
    if any(role.start % 4 or role.stop % 4 for role in roles):
        return (
            f"Warps {warps} are not aligned warpgroups, so this geometry suits mma.sync, not wgmma."
        )
    return f"Warps {warps} are aligned warpgroups, as wgmma needs."


def _accumulator(measured: Measurements) -> Iterator[str]:
    if bits := measured.get("fp8_accumulator.bits"):
        error = measured["fp8_accumulator.error_32768"].value
        yield (
            f"FP8 wgmma accumulates with {bits.value:.0f} bits, and a sum of 32,768 terms is off "
            f"by {error:.1f}%. Keep its sums short, and add them together in fp32."
        )


def _ceilings(arch: str, ceilings: Sequence[AttentionCeiling]) -> Iterator[str]:
    if reason := Feature.WGMMA.missing_on(arch):
        yield f"No attention ceiling is given: {reason}."
    for precision in _PRODUCTS if ceilings else ():
        rows = [row for row in ceilings if row.precision == precision]
        by_dim = ", ".join(f"{row.tflops:.0f} at D={row.head_dim}" for row in rows)
        bound = [row.head_dim for row in rows if row.ex2_tflops < row.tensor_tflops]
        limit = (
            f"Up to D={max(bound)} the limit is ex2, unless the softmax avoids it." if bound else ""
        )
        yield f"The ceiling of {precision} attention in TFLOP/s is {by_dim}. {limit}".rstrip()
