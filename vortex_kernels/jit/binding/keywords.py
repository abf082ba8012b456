"""The keywords of a call: arguments given by name, `cluster` and `cooperative`."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from vortex_kernels.errors import UnsupportedInput

_LAUNCH_OPTIONS = ("cluster", "cooperative")
_MOST_CLUSTER_BLOCKS = 16


def in_order(
    function: Any, arguments: Sequence[Any], named: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Any, Any]:
    """All the arguments by position, then `cluster` and `cooperative`."""
    options = _LAUNCH_OPTIONS if function._is_kernel else ()
    given = {name: value for name, value in named.items() if name not in options}
    if given:
        names = [parameter.name for parameter in function._parameters]
        rest = names[len(arguments) :]
        for name in given:
            if name not in rest:
                why = "was given twice" if name in names else "is not one of its parameters"
                raise UnsupportedInput(f"in the call of {function!r}, {name} {why}")
        if missing := [name for name in rest if name not in given]:
            raise UnsupportedInput(f"the call of {function!r} lacks {', '.join(missing)}")
        arguments = [*arguments, *(given[name] for name in rest)]
    launch = named if options else {}
    return tuple(arguments), launch.get("cluster"), launch.get("cooperative", False)


def extras(cluster: Any, cooperative: Any, grid: Any, arch: str) -> int:
    """`Extras` of vortex/bind.cuh as one word, with no shared bytes."""
    if not isinstance(cooperative, bool):
        raise UnsupportedInput(f"cooperative is {cooperative!r}; accepted: True or False")
    blocks = [0, 0, 0] if cluster is None else _checked_cluster(cluster, grid, arch)
    return int.from_bytes(struct.pack("<4x3B?", *blocks, cooperative), "little")


def _checked_cluster(cluster: Any, grid: Any, arch: str) -> list[int]:
    blocks, whole = _three(cluster), _three(grid)
    if not blocks or min(blocks) < 1 or math.prod(blocks) > _MOST_CLUSTER_BLOCKS:
        raise UnsupportedInput(
            f"cluster is {cluster!r}; accepted: one to three positive integers, with at most "
            f"{_MOST_CLUSTER_BLOCKS} blocks in all"
        )
    if int(re.sub(r"\D", "", arch)) < 90:
        raise UnsupportedInput(f"cluster needs sm_90 or later, and this kernel is for {arch}")
    # The launcher refuses a grid that is no grid at all.
    if any(size % part for size, part in zip(whole, blocks, strict=False)):
        raise UnsupportedInput(f"grid is {grid!r}; accepted: a multiple of cluster, {cluster!r}")
    return blocks


def _three(dims: Any) -> list[int]:
    """Empty unless `dims` is one to three integers."""
    sizes = dims if isinstance(dims, tuple | list) else [dims]
    is_valid = 1 <= len(sizes) <= 3 and all(isinstance(size, Integral) for size in sizes)
    return [*map(int, sizes), 1, 1][:3] if is_valid else []
