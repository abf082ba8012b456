"""Judge KernelBench answers, each in its own process. This runs their code, and is no sandbox."""

from __future__ import annotations

import argparse
import json
import signal
import sys

from vortex_kernels.evaluation import evaluate

_PASSED_ON = "timeout memory output rtol atol backward strict torch_loader".split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", metavar="PROBLEM", help="a file that defines Model, or a folder of them")
    add("answers", metavar="ANSWER", nargs="+", help="a file that defines ModelNew, or a folder")
    seconds = "seconds for one answer's build, and again for its run (default: %(default)g)"
    add("--timeout", type=float, default=300, metavar="S", help=seconds)
    add("--memory", type=float, metavar="GIB", help="for one answer (default: half the machine's)")
    add("--json", action="store_true", help="print JSON, and the table on stderr")
    add("--output", metavar="FILE", help="write the JSON there, anew after each answer")
    add("--rtol", type=float, help="as for compare")
    add("--atol", type=float, help="as for compare")
    add("--backward", action="store_true", help="also check and time the gradients")
    add("--strict", action="store_true", help="count each caution as a problem")
    add("--torch-loader", action="store_true", help="build with torch's own load_inline")


def run(options: argparse.Namespace) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        own = {name: getattr(options, name) for name in _PASSED_ON}
        found = evaluate(options.problem, options.answers, **own)
    finally:
        signal.signal(signal.SIGTERM, before)
    print(found, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(found.to_json(), indent=2))
    return 130 if found.pending else int(any(x.status != "correct" for x in found.results))
