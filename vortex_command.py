"""Starts the `vortex-kernels` command. It stands outside the package, which imports torch.

`run` hands its process over to the script, so it would pay for that import twice.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Sequence
from typing import NoReturn

RUN = "Run a script or a module as Python would, with our kernels and loader in place of others."
OVERRIDES = "sdpa", "load", "flash_attn"


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    from vortex_kernels import cli

    return cli.main()


def run(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with a Python that finds our sitecustomize.py, as its children will."""
    usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]"
    parser = argparse.ArgumentParser("vortex-kernels run", usage, RUN, allow_abbrev=False)
    add = parser.add_argument
    add("--precision", choices=("exact", "int8", "auto"), default="exact", help="for SDPA's calls")
    add("--no-wait", action="store_true", help="let torch serve SDPA while a kernel is built")
    add("--without", action="append", choices=OVERRIDES, default=[], help="leave an override off")
    add("-m", action="store_true", dest="is_module", help="run a module, as `python -m` does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    script, *rest = options.command[options.command[:1] == ["--"] :] or parser.error(
        "name a script"
    )
    if "sdpa" in options.without and (options.no_wait or options.precision != "exact"):
        parser.error("--precision and --no-wait are for SDPA's override, which is left off")
    if not options.is_module and not os.path.exists(script):  # It may be a command, as torchrun is.
        path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        script = shutil.which(script, path=path) or script

    spec = importlib.util.find_spec("vortex_kernels")
    assert spec and spec.origin
    package = os.path.dirname(spec.origin)
    settings = {
        "overrides": [name for name in OVERRIDES if name not in options.without],
        "precision": options.precision,
        "wait": not options.no_wait,
        "prefix": sys.prefix,
        "process": os.getpid(),
    }
    paths = [os.path.join(package, "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"VORTEX_RUN": json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m" if options.is_module else "--", script, *rest]
    os.execve(sys.executable, command, os.environ | variables)
