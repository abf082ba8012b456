"""Time the kernels beside their baselines."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import torch

from vortex_kernels._version import __version__
from vortex_kernels.bench import baselines, cases, plot, results
from vortex_kernels.cli.info import driver_version
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"any of: {', '.join(cases.DEFAULT)} (default: all of those); "
        f"or a group: {', '.join(cases.GROUPS)}",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and the table on stderr")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="run the `lengths` group, and draw speed against length to a .svg, .png or .pdf file",
    )


def run(options: argparse.Namespace) -> int:
    chosen = _select([*options.cases, "lengths"] if options.plot else options.cases)
    if options.plot:
        plot.check_target(options.plot)
    target.require_gpu("bench")
    table = sys.stderr if options.json else sys.stdout
    machine = {
        "gpu": torch.cuda.get_device_name(),
        "driver": driver_version() or "unknown",
        "torch": str(torch.__version__),
        "cudnn": str(torch.backends.cudnn.version()),
        "vortex_kernels": __version__,
    }
    ceilings = baselines.measure_ceilings()
    print(
        f"{machine['gpu']}, torch {machine['torch']}. Ceilings: bf16 GEMM "
        f"{ceilings.gemm_tflops:.0f} TFLOP/s, copy {ceilings.copy_gbps:.0f} GB/s\n{results.HEADER}",
        file=table,
    )
    measured = []
    for name, case in chosen.items():
        try:
            measured.append(case(name, ceilings))
        except (UnsupportedInput, torch.OutOfMemoryError) as error:
            print(f"{name:<18}not run: {str(error).splitlines()[0]}", file=table)
        else:
            print(results.row(measured[-1]), file=table, flush=True)
    if (mean := results.attention_mean(measured)) is not None:
        print(f"Geometric mean over the attention shapes: {mean:.2f}x SDPA", file=table)
    if options.json:
        print(json.dumps(results.document(machine, ceilings, measured), indent=2))
    if options.plot:
        plot.draw(measured, machine["gpu"], options.plot)
    return int(len(measured) < len(chosen))


def _select(names: list[str]) -> dict[str, cases.Case]:
    single = cases.DEFAULT | {n: c for group in cases.GROUPS.values() for n, c in group.items()}
    known = {name: {name: case} for name, case in single.items()} | cases.GROUPS
    chosen: dict[str, cases.Case] = {}
    for name in names or cases.DEFAULT:
        if name not in known:
            accepted = ", ".join([*cases.DEFAULT, *cases.GROUPS])
            raise UnsupportedInput(f"no case is named {name!r}; accepted: {accepted}")
        chosen |= known[name]
    return chosen
