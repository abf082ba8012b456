"""A loaded library: its entry points, and what the compiler made of them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from vortex_kernels.errors import CompileError
from vortex_kernels.jit import listing, report
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.function import Function
from vortex_kernels.jit.build import libraries, toolchain
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.build.text.bindings import Exports
from vortex_kernels.jit.cache import entries, lookup
from vortex_kernels.jit.constants import Constant, label
from vortex_kernels.tables import Displayed, Table


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a module was made from, and for which GPU (None where there is none)."""

    template: Any  # a Template, whose file imports this one
    job: Job
    device: int | None


class Module(Displayed):
    """One specialisation of a template. Its entry points are its attributes.

    An entry point hides an attribute of the same name, so those below are not plain properties.
    """

    def __init__(self, path: Path, origin: Origin) -> None:
        try:
            launcher.load(origin.job.arch)
            manifest = entries.read_manifest(path)
            libraries.load(manifest["libraries"])
            library = ctypes.CDLL(str(path))
            ptxas = report.read_report(path)  # Now, because a prune may remove it.
            exports: Exports = manifest
        except OSError as error:
            raise CompileError(
                f"could not load {error}. If the cache is on a noexec file system, "
                "set VORTEX_CACHE_DIR to another folder."
            ) from error
        functions = {
            name: Function(self, library, name, entry, origin.job)
            for name, entry in exports["entry_points"].items()
        }
        vars(self).update(functions)
        self._functions = functions
        self._left_out = exports["left_out"]
        self._origin = origin
        self._path = path
        self._resources = tuple(report.parse(ptxas))

    @functools.cached_property
    def template(self) -> Any:
        return self._origin.template

    @functools.cached_property
    def constants(self) -> Mapping[str, Constant]:
        return MappingProxyType(self._origin.job.constants)

    @functools.cached_property
    def resources(self) -> tuple[report.Resources, ...]:
        """The registers, static shared memory and spills of each kernel."""
        return self._resources

    def ptx(self) -> listing.Listing:
        """A library holds no PTX, so the first call compiles one that does."""
        job = self._origin.job
        virtual = toolchain.with_own_features(job.arch).replace("sm", "compute")
        flags = (*job.user_flags, f"-gencode=arch={virtual},code={virtual}")
        title = f"the PTX of {job.name}({label(job.constants)})"
        library = lookup.library_for(dataclasses.replace(job, user_flags=flags, title=title))
        return listing.dump(library, "--dump-ptx")

    def sass(self) -> listing.Listing:
        return listing.dump(lookup.library_for(self._origin.job), "--dump-sass")

    def __getattr__(self, name: str) -> Function:
        names = ", ".join(vars(self).get("_functions", ())) or "none"
        why = vars(self).get("_left_out", {}).get(name)
        why = f": it {why}" if why else ""
        raise AttributeError(f"no entry point is named {name}{why}. This module has: {names}")

    def __reduce__(self) -> tuple[Any, ...]:
        origin = self._origin
        return origin.template._unpickle_module, (origin.device, origin.job.constants)

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def _title(self) -> str:
        return str(self._origin.job)

    def _parts(self) -> list[str | Table]:
        rows = [
            (
                *(used.name, used.registers, used.static_shared_bytes, used.spilled_bytes),
                self._occupancy(used.name),
            )
            for used in self._resources
        ]
        header = ("kernel", "registers", "static shared bytes", "spilled bytes", "occupancy")
        entry_points = "; ".join(map(repr, self._functions.values())) or "none"
        table = [Table(header, "<>>><", rows)] if rows else []
        return [self._title(), *table, f"Entry points: {entry_points}", f"Library: {self._path}"]

    def _occupancy(self, kernel: str) -> str:
        kernel = kernel.partition("<")[0]
        function = self._functions.get(kernel) or self._functions.get(kernel.rpartition("::")[2])
        if function is None or not function._is_kernel:
            return "not an entry point"
        if self._origin.device is None:
            return "needs a GPU"
        return function._describe_occupancy(self._origin.device)
