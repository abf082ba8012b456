"""The `vortex-kernels` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import vortex_command
from vortex_kernels._version import __version__
from vortex_kernels.cli import bench, build, cache, demo, eval, info, probe, tune
from vortex_kernels.errors import CompileError, UnsupportedInput, WrongResult


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vortex-kernels", description="JIT-compiled CUDA kernels for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo, info, build, cache, probe, bench, tune, eval):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        if hasattr(command, "add_arguments"):
            command.add_arguments(subparser)
    commands.add_parser("run", help=vortex_command.RUN)
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] == ["run"]:
        vortex_command.run(arguments[1:])
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (CompileError, UnsupportedInput, WrongResult) as error:
        print(f"vortex-kernels: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
