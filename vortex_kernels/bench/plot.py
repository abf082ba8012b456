"""Draws attention's speed against sequence length."""

from __future__ import annotations

import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path

from vortex_kernels.bench.results import Result
from vortex_kernels.bench.shapes import LENGTHS
from vortex_kernels.errors import UnsupportedInput

_SUFFIXES = (".svg", ".png", ".pdf")


def check_target(path: Path) -> None:
    """So that a long measurement does not end in an error that could have come first."""
    if path.suffix.lower() not in _SUFFIXES or not path.parent.is_dir():
        raise UnsupportedInput(
            f"--plot is {path}; accepted: a {', '.join(_SUFFIXES)} file in a folder that exists"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedInput("--plot needs matplotlib. Run `pip install matplotlib`.")


def draw(results: Sequence[Result], gpu: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    named = {result.name: result for result in results}
    times: dict[str, dict[int, list[float]]] = {"int8": {}, "exact": {}, "SDPA": {}}
    for length in LENGTHS:
        for precision in ("int8", "exact"):
            if result := named.get(f"{precision}-len-{length}"):
                times[precision][length] = [result.ours_ms]
                times["SDPA"].setdefault(length, []).append(result.baseline_ms)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (label, line), marker in zip(times.items(), "os^", strict=True):
        rates = [LENGTHS[length].flops / statistics.mean(ms) / 1e9 for length, ms in line.items()]
        axes.plot(list(line), rates, marker=marker, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(LENGTHS), [f"{n // 1024}k" if n >= 1024 else str(n) for n in LENGTHS])
    axes.set(xlabel="Sequence length", ylabel="TFLOP/s, whole call", ylim=(0, None))
    axes.set_title(f"{gpu}: 16 heads, D=128, not causal", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
