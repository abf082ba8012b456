"""One build of an extension, with the lean headers or with torch's.

Each unit's object file has a cache entry of its own, so an edit compiles only what it reaches.
"""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import re
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from vortex_kernels.jit.build import libraries, toolchain
from vortex_kernels.jit.build.folder import Build, BuildFailed, Flags, Folder
from vortex_kernels.jit.build.job import digest, named_files
from vortex_kernels.jit.build.text.directives import edited
from vortex_kernels.jit.cache import entries
from vortex_kernels.jit.cache.lookup import BuildInstead
from vortex_kernels.jit.extension import lean, shortfall
from vortex_kernels.jit.extension.request import Request, Source

_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python")
_STAND_INS = "stand_ins"
_START = '#line 1 "the source"\n'  # A file's path takes its place, but is no part of a key.


class _Unit(NamedTuple):
    """What a compiler is given. The lean runtime has no `source`."""

    text: str
    key: str
    source: Source | None


@dataclass(frozen=True)
class Job:
    """`arches` are those of all the GPUs that it may run on."""

    request: Request
    arches: tuple[str, ...]
    is_lean: bool
    # A lean job's fallback has a key of its own, so that lean=False does not affect later calls.
    replaces: str | None = None
    cause: str | None = None  # for messages

    @property
    def name(self) -> str:
        return self.request.name[:64]

    @property
    def arch(self) -> str:
        return self.arches[0]

    @property
    def root(self) -> Path | None:
        return self.request.root

    @cached_property
    def fallback(self) -> Job | None:
        return (
            dataclasses.replace(self, is_lean=False, replaces=self.key()) if self.is_lean else None
        )

    def because_of(self, cause: str) -> Job:
        assert self.fallback
        return dataclasses.replace(self.fallback, cause=cause)

    def __str__(self) -> str:
        why = f" with torch's headers, because of `{self.cause}`" if self.cause else ""
        return f"{self.request.name} for {' and '.join(self.arches)}{why}"

    def key(self) -> str:
        linked = self._flags.link, self.request.link_flags.digests
        return digest("extension", [unit.key for unit in self._units], linked, self.replaces)

    def compile(self, folder: Folder) -> Build:
        if self.is_lean and (cause := shortfall.in_conditions(self.request)):
            raise BuildInstead(self.because_of(cause))
        files = [self._write(folder, at, unit) for at, unit in enumerate(self._units)]
        needed, flags = libraries.link(self._nvidia, folder), self._prepared(folder)
        exports = {"headers": "lean" if self.is_lean else "torch", "libraries": needed}
        slots = {
            re.sub(r"\.cpp$", "", Path(file).name.replace(".cu", ".cuda")) + ".o": entries.Slot(
                folder.root, self.arch, self._label(unit), unit.key, entries.OBJECT
            )
            for file, unit in zip(files, self._units, strict=True)
        }
        reports = {name: _fetch(slot, folder, name) for name, slot in slots.items()}
        try:
            library = folder.compile_files(files, flags, torchs_headers=not self.is_lean)
        except BuildFailed as failure:
            if self.is_lean and (cause := shortfall.in_failure(failure.summary, self.request)):
                raise BuildInstead(self.because_of(cause)) from None
            raise
        finally:
            for name in folder.made:
                _store(slots[name], folder, name, exports)
        tools = {".cpp": ["c++", *flags.host], ".cu": ["nvcc", *flags.cuda]}
        command = "\n".join(" ".join([*tools[Path(x).suffix], "-c", x]) for x in files)
        text = "\n".join(unit.text for unit in self._units)
        return Build(library, text, command, "".join(reports.values()) + folder.log, exports, ())

    def _label(self, unit: _Unit) -> str:
        return f"{self.name}.unit" if unit.source else "lean.runtime"

    def _write(self, folder: Folder, at: int, unit: _Unit) -> str:
        """Writes a unit beside the copies of its headers, and returns its path in the folder."""
        text, alias = unit.text, f"from_source_{at}"
        if source := unit.source:
            snapshot, lines = source.snapshot, toolchain.has_line_info(self._flags.cuda)
            headers = {k: edited(x.scan.text, x.redirections) for k, x in snapshot.headers.items()}
            folder.add(snapshot, headers, alias, lines)
            for name, part in source.parts.items():
                folder.write(name, part)  # g++ reads it to show the line of an error.
                if lines and source.is_cuda:
                    text = text.replace(f'#line 1 "{name}"\n', folder.marker(name, part), 1)
            if not source.parts:
                text = text.replace(_START, folder.marker(snapshot.template.name, ""), 1)
        file = f"{alias}/vortex_unit_{at}.{'cu' if source and source.is_cuda else 'cpp'}"
        folder.write(file, text)
        return file

    def _prepared(self, folder: Folder) -> Flags:
        """Puts the headers and libraries in the folder, and returns all the flags."""
        for name, text in lean.files().items() if self.is_lean else ():
            folder.write(f"{_STAND_INS}/{name}", text)
        folder.link("torch_libraries", Path(torch.__file__).with_name("lib"))
        first = [f"-I{_STAND_INS}"] * self.is_lean + folder.includes
        last = ["-iquote.", *(f"-idirafter{each}" for each in libraries.header_folders(folder))]
        host, cuda, link = self._flags
        return Flags([*first, *host, *last], [*first, *cuda, f"-Xcompiler={','.join(last)}"], link)

    @cached_property
    def _units(self) -> list[_Unit]:
        # A lean binary holds nothing of torch's or Python's, so it serves all their versions.
        versions = [torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")]
        shared = toolchain.cuda_major(), platform.machine()
        common = lean.files_digest() if self.is_lean else versions, *shared
        host, cuda = self._flags.host, [*self._flags.cuda, *toolchain.added_flags()]
        units = []
        for source in self.request.sources:
            snapshot, name = source.snapshot, self.request.name
            opening, body = (
                edited(x.scan.text, x.redirections) for x in (snapshot.opening, snapshot.template)
            )
            text = f"#undef TORCH_EXTENSION_NAME\n#define TORCH_EXTENSION_NAME {name}\n"
            text += lean.macros(snapshot.mentioned) if self.is_lean else ""
            text += f"{opening}{_START}{body}\n"
            read = snapshot.digest, snapshot.prelude_digest, named_files(snapshot, self._flags.cuda)
            flags = source.is_cuda, cuda if source.is_cuda else host
            units.append(_Unit(text, digest(text, read, flags, common), source))
        runtime = self.request.host_flags.opening + lean.RUNTIME
        return units + [_Unit(runtime, digest(runtime, host, common), None)] * self.is_lean

    @cached_property
    def _nvidia(self) -> list[str]:
        """torch's modules can call these without asking, because torch has loaded them."""
        return sorted(libraries.used_by(self.request.mentioned) | self.request.link_flags.nvidia)

    @cached_property
    def _flags(self) -> Flags:
        request = self.request
        own = (
            []
            if request.cuda_flags.names_an_arch
            else map(toolchain.with_own_features, self.arches)
        )
        host = request.host_flags.words
        cuda = [*map(toolchain.target_flag, own), "-Xptxas=-v", *request.cuda_flags.words]
        link = ["-Ltorch_libraries", *request.link_flags.words, *(f"-l{x}" for x in self._nvidia)]
        if not self.is_lean:
            torchs = [name for name in _TORCH_LIBRARIES if torch.version.cuda or "cuda" not in name]
            return Flags(host, cuda, [*link, *(f"-l{name}" for name in torchs)])
        host, cuda = ([re.sub(r"\+\+(11|14)$", "++17", x) for x in each] for each in (host, cuda))
        # Function-local statics would otherwise be shared with an earlier version of the source.
        return Flags(
            ["-fno-gnu-unique", *host],
            ["-Xcompiler=-fno-gnu-unique", *cuda],
            [*lean.LINK_FLAGS, *link],
        )


def _fetch(slot: entries.Slot, folder: Folder, name: str) -> str:
    """Copies in a unit's object, if the cache has it. Returns what its compiler printed."""
    with contextlib.suppress(FileNotFoundError):  # A prune may remove it.
        if found := slot.find(compiler=folder.toolkit.version):
            report, data = found.with_name(entries.REPORT).read_text("utf-8"), found.read_bytes()
            (folder.path / name).write_bytes(data)
            return report
    return ""


def _store(slot: entries.Slot, folder: Folder, name: str, exports: Mapping[str, object]) -> None:
    # It only saves time later, so another writer or a full disk is no failure.
    with contextlib.suppress(OSError):
        slot.create()
        with entries.lock(slot.folder / entries.LOCK).acquire(timeout=0):
            notes = {entries.REPORT: folder.made[name]}
            slot.publish(folder.path / name, folder.toolkit.version, None, notes, exports)
