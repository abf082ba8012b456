"""Measure what the GPU can do for an attention pipeline."""

from __future__ import annotations

import argparse
import dataclasses

from vortex_kernels import probes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--device", help="such as 1 or cuda:1 (default: the current GPU)")
    where.add_argument(
        "--arch", help="run nothing, and report what the compiler knows, as for sm_80"
    )
    geometry = parser.add_argument_group("the pipeline's geometry")
    for field in dataclasses.fields(probes.Geometry):
        flag = f"--{field.name.replace('_', '-')}"
        geometry.add_argument(
            flag, type=int, default=field.default, metavar="N", help="default: %(default)s"
        )


def run(options: argparse.Namespace) -> int:
    sizes = {
        field.name: getattr(options, field.name) for field in dataclasses.fields(probes.Geometry)
    }
    device = options.device
    report = probes.report(
        device=int(device) if device and device.isdecimal() else device,
        arch=options.arch,
        geometry=probes.Geometry(**sizes),
    )
    print(report.to_json() if options.json else report)
    return 0
