"""List the compiled kernels, or remove some or all of them."""

from __future__ import annotations

import argparse
import functools
import math
import re
import time
from collections.abc import Mapping, Sequence

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit.cache import entries, pruning
from vortex_kernels.tables import Table

_BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="show each kernel, the least recently used first")
    prune = actions.add_parser("prune", help="remove the least recently used kernels")
    size, age = (functools.partial(_quantity, units) for units in (_BYTES, _SECONDS))
    prune.add_argument("--max-size", type=size, metavar="SIZE", help="such as 500M or 2G")
    prune.add_argument("--max-age", type=age, metavar="AGE", help="unused for, such as 12h or 30d")
    actions.add_parser("clear", help="remove all kernels")


def run(options: argparse.Namespace) -> int:
    root = entries.cache_root()
    try:
        held = pruning.items(root)
        if options.action == "list":
            _show(held)
        else:
            _remove(held if options.action == "clear" else _surplus(held, options))
        print(f"{root} holds {_amount(pruning.items(root))}.")
    except OSError as error:
        raise CompileError(f"could not {options.action} the cache at {root}: {error}") from error
    return 0


def _show(held: Sequence[pruning.Item]) -> None:
    rows = [
        (
            *(item.name, item.key[:8], item.arch, ", ".join(item.compilers) or "not built"),
            f"{item.size / 2**10:.0f}",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(item.last_used)),
        )
        for item in held
    ]
    if rows:
        print(Table(("name", "key", "arch", "compiler", "KiB", "last used"), "<<<<><", rows).text())


def _surplus(held: Sequence[pruning.Item], options: argparse.Namespace) -> list[pruning.Item]:
    limits = options.max_size, options.max_age
    if limits == (None, None):
        raise UnsupportedInput("prune got no limit; accepted: --max-size, --max-age or both")
    size, age = (math.inf if limit is None else limit for limit in limits)
    return pruning.surplus(held, size, time.time() - age)


def _remove(going: Sequence[pruning.Item]) -> None:
    removed = [item for item in going if pruning.remove(item)]
    print(f"Removed {_amount(removed)}.")
    if busy := len(going) - len(removed):
        print(f"Kept {busy} that a running process is building.")


def _amount(items: Sequence[pruning.Item]) -> str:
    size = sum(item.size for item in items) / 2**20
    return f"{len(items)} kernel{'' if len(items) == 1 else 's'}, {size:.1f} MiB"


def _quantity(units: Mapping[str, int], text: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)(\w?)", text)
    if not match or match[2] not in units:
        accepted = ", ".join(filter(None, units))
        raise argparse.ArgumentTypeError(
            f"got {text!r}; accepted: a number, then one of {accepted}"
        )
    return float(match[1]) * units[match[2]]
