"""Registers an entry point as a torch operator, with a schema made from its C++ signature."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import keywords


class CustomOp:
    """Called as the entry point is. `op` is the operator, which takes `grid` and `block` as lists
    after the other arguments, and then `shared_bytes`."""

    def __init__(self, function: Any) -> None:
        self.op = _register(function, general=False)
        # Exported programs hold the schema of `op`, which has no place for what this one adds.
        self._general_op = _register(function, general=True)
        self._function = function
        self._is_kernel = function._is_kernel
        self._pointers = [
            i for i, p in enumerate(function._parameters) if p.takes_tensor and not p.rank
        ]

    def __call__(
        self,
        /,
        *arguments: Any,
        grid: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        **named: Any,
    ) -> None:
        # The dispatcher costs more than the launch, so it is used only where something traces.
        if not tracing.is_traced():
            self._function(*arguments, grid=grid, block=block, shared_bytes=shared_bytes, **named)
            return
        arguments, cluster, cooperative = keywords.in_order(self._function, arguments, named)
        geometry = [_as_list(grid), _as_list(block), shared_bytes] if self._is_kernel else []
        if (
            cluster is None
            and not cooperative
            and not any(x is None and i in self._pointers for i, x in enumerate(arguments))
        ):
            self.op(*arguments, *geometry)
        else:
            extras = [None if cluster is None else _as_list(cluster), cooperative]
            self._general_op(*arguments, *geometry, *(extras if self._is_kernel else []))

    def __repr__(self) -> str:
        return f"<custom op {self.op}: {self._function!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function.custom_op, ()

    def __deepcopy__(self, memo: object) -> CustomOp:
        return self


def _register(function: Any, general: bool) -> Any:
    """The `general` one takes None for a pointer, and `cluster` and `cooperative`."""
    parameters = function._parameters
    # A C++ name may be a Python keyword, and torch writes these names into Python code.
    declared = [f"{p.schema_type(f'a{i}', general)} arg{i}" for i, p in enumerate(parameters)]
    if function._is_kernel:
        declared += ["SymInt[] grid", "SymInt[] block", "SymInt shared_bytes"]
        declared += ["int[]? cluster", "bool cooperative"] if general else []
    written = [f"arg{i}" for i, parameter in enumerate(parameters) if parameter.writable]
    if not written:
        raise UnsupportedInput(
            f"{function!r} writes no tensor, so torch.compile would remove it; "
            "accepted: an entry point with a tensor parameter that is not const"
        )

    def run(*arguments: Any) -> None:
        count = len(parameters)
        geometry = zip(
            ("grid", "block", "shared_bytes", "cluster", "cooperative"),
            arguments[count:],
            strict=False,
        )
        function(*arguments[:count], **dict(geometry))

    name = _name(function) + "_general" * general
    if not hasattr(torch.ops.vortex_kernels, name):  # Another template may have the same code.
        torch.library.custom_op(
            f"vortex_kernels::{name}",
            run,
            mutates_args=written,
            schema=f"({', '.join(declared)}) -> ()",
            tags=[torch.Tag.needs_exact_strides],
        ).register_fake(lambda *arguments: None)
    return getattr(torch.ops.vortex_kernels, name).default


def _name(function: Any) -> str:
    """The same for the same code in any process and release, so that saved programs find it."""
    job = function._job
    identity = f"{job.name}-{job.code_key()[:24]}/{function._index}"
    digest = hashlib.sha256(identity.encode()).hexdigest()
    return f"{re.sub('[^A-Za-z0-9]+', '_', 'run_' + function.name)}_{digest[:16]}"


def _as_list(dims: Any) -> list[Any]:
    return list(dims) if isinstance(dims, (tuple, list)) else [dims]
