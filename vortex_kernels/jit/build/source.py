"""A snapshot of a template and every header of ours or the user's that it includes.

The key is a hash of the snapshot and the compiler is given a copy of it, so a file that is edited
during a build cannot put new code under an old key.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit.build.text.scan import Include, Scan
from vortex_kernels.jit.constants import prelude

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the folder inside the package; a checkout holds it beside the package.
KERNELS_DIR = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"
_OUR_HEADERS = KERNELS_DIR / "include"

# What the compiler calls the template. Diagnostics are given the user's own path afterwards.
TEMPLATE_ALIAS = "vortex_template.cu"
# In a build's folder, the copy of each header lies at its own path under this one.
COPIES = "copies"
KEPT_SUFFIX = ".src.cu"
# CUTLASS has hundreds of headers. They are watched for edits, but their words are not read.
LIBRARY_FOLDERS = ("cutlass/", "cute/")
_BY_A_MACRO = (
    "#error a macro names this include, so an edit to the header could not be noticed. "
    "Write its name out"
)

# File systems round timestamps, so a second edit soon after the first can leave the same stamp.
_STAMP_SETTLES_NS = 2 * 10**9

MAX_SOURCE_BYTES = 16 * 2**20
_MAX_INCLUDE_DEPTH = 200  # gcc's own limit

# Users' tuning files and exported programs hold keys that are made from a snapshot's `digest`. So
# that those outlast an upgrade, this stands in it for the headers that every template gets.
_DIGEST_SEED = bytes.fromhex(
    "c177665e53c2191f9ec64da96e52f5f5e08be1bd3f7fb21f73981454a03ce793"
    "d1904c1009e40b1af043dc233bf25c8122e413209edc8821659d21c811d6f346"
    "12ff5bd58e880de5b7d6a4ad6be6c6cb2124b564f92d2cd6202f65787e80ccfb"
)


def check_size(shown_as: str, size: int) -> None:
    if size > MAX_SOURCE_BYTES:
        raise UnsupportedInput(
            f"{shown_as} has {size:,} bytes; accepted: up to {MAX_SOURCE_BYTES:,} in a source or a "
            "header. Pass large tables as tensors."
        )


def clean_text(text: str) -> str:
    """The same source, whichever editor saved it."""
    text = text.removeprefix("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def kept_name(name: str) -> str:
    """Returns the file in a cache entry that holds a source which was given as text."""
    return name.removesuffix(".cu") + KEPT_SUFFIX


def _read(path: str) -> str:
    with open(path, "rb") as file:
        check_size(path, os.fstat(file.fileno()).st_size)
        data = file.read()
    try:
        return clean_text(data.decode("utf-8"))
    except UnicodeDecodeError:
        return clean_text(data.removeprefix(b"\xef\xbb\xbf").decode("latin-1"))


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


class _Folder(NamedTuple):
    """Where headers are read from, and where the compiler will look for their copies.

    The two differ when `..` follows a symbolic link.
    """

    real: str
    copy: str


@dataclass(frozen=True)
class File:
    """A template or a header. `redirections` point its absolute includes at the copies."""

    name: str  # for messages
    scan: Scan
    redirections: list[tuple[int, int, str]] = field(default_factory=list)
    in_library: bool = False

    def place(self, offset: int) -> str:
        return f"{self.name}:{self.scan.line_at(offset)}"


class Snapshot:
    """The text of a template and its headers at one moment."""

    def __init__(
        self,
        origin: str | Path,
        name: str,
        folder: Path,
        include_dirs: Sequence[Path],
        opening: str | None = None,
        scans: dict[str, Scan] | None = None,
    ) -> None:
        """`origin` is the template's text or its file; quoted includes start at `folder`.

        An extension gives the `opening` that stands before its source, in place of a template's
        prelude. Snapshots that share their `scans` read each file once.
        """
        self._is_extension, self._scans = opening is not None, {} if scans is None else scans
        self.folder = folder
        self.include_dirs = (*include_dirs, _OUR_HEADERS)
        self._search_path = [_Folder(str(path), str(path)) for path in self.include_dirs]
        self.headers: dict[str, File] = {}  # under the paths of their copies
        self.crossed_folders: set[str] = set()  # Includes lead through these, if only to leave.
        self.mentioned: set[str] = set()
        self._taken_ns = time.time_ns()
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        self._is_file = functools.cache(os.path.isfile)
        if isinstance(origin, Path):
            self.template = File(str(origin), self._watch(str(origin)))
        else:
            self.template = File(f"{name}.cu", Scan(origin))
        self.opening = File("the prelude", Scan(prelude({}) if opening is None else opening))

        here = _Folder(str(folder), str(folder))
        self._hash = hashlib.sha256()
        self._follow(self.opening, here)
        self.prelude_digest = self._hash.hexdigest()
        if not self._is_extension:
            self.mentioned.clear()
        self._hash = hashlib.sha256(_DIGEST_SEED)
        self._follow(self.template, here)
        self._hash.update(self.template.scan.text.encode("utf-8", "replace"))
        self.digest = self._hash.hexdigest()

    @property
    def files(self) -> list[File]:
        """The source and its headers, but for CUTLASS's."""
        return [self.template, *(x for x in self.headers.values() if not x.in_library)]

    def is_current(self) -> bool:
        """Whether the files are certainly unchanged."""
        settled = self._taken_ns - _STAMP_SETTLES_NS
        return all(
            _stamp(path) == stamp and (stamp is None or stamp[0] < settled)
            for path, stamp in self._stamps.items()
        )

    def _watch(self, path: str) -> Scan:
        if path not in self._scans:
            self._stamps[path] = _stamp(path)
            try:
                self._scans[path] = Scan(_read(path))
            except OSError as error:
                raise CompileError(f"cannot read {path}: {error.strerror}") from error
        return self._scans[path]

    def _follow(self, file: File, folder: _Folder, depth: int = 0) -> None:
        if not file.in_library:
            self.mentioned |= file.scan.identifiers
        for include in file.scan.likely_includes() if file.in_library else self._includes(file):
            if not (found := self._find(file, include, folder)):
                continue
            real, copy = found
            known, scan = self.headers.get(copy), self._watch(real)
            self._hash.update(scan.digest)
            if known and known.scan.digest != scan.digest:
                raise CompileError(
                    f"{file.place(include.directive.start)}: this leads to another file than "
                    f"{known.name} does, by `..` after a symbolic link; write the path without it"
                )
            if depth >= _MAX_INCLUDE_DEPTH:
                raise CompileError(
                    f"{file.place(include.directive.start)}: includes are nested over "
                    f"{_MAX_INCLUDE_DEPTH} deep, which is the compiler's limit"
                )
            if not known:
                in_library = file.in_library or str(include.name).startswith(LIBRARY_FOLDERS)
                header = self.headers[copy] = File(real, scan, [], in_library)
                beside = _Folder(os.path.dirname(real), os.path.dirname(copy))
                self._follow(header, beside, depth + 1)

    def _includes(self, file: File) -> Iterator[Include]:
        """Yields those that name their header. Where a macro does, the compiler may yet skip it."""
        for include in file.scan.includes():
            directive = include.directive
            if include.name is not None:
                yield include
            elif not self._is_extension:
                file.redirections.append((directive.start, directive.end, _BY_A_MACRO))
            else:  # Any header that some macro spells out may be meant.
                text = "\n".join(x.scan.text for x in (self.opening, *self.files))
                for mark, name in re.findall(r'#\s*define\s+\w+\s+(["<])([^">/][^">\n]*)', text):
                    yield Include(name, mark == '"', directive)

    def _find(self, file: File, include: Include, folder: _Folder) -> tuple[str, str] | None:
        """Returns the header's path and its copy's, or None for the toolkit's and the system's."""
        name = os.fsdecode(str(include.name).encode("utf-8", "replace"))  # What gcc will open.
        for start in [folder, *self._search_path] if include.quoted else self._search_path:
            real, copy = (name, name) if name[0] == "/" else (f"{x}/{name}" for x in start)
            if self._is_file(real):
                if ".." in name:
                    self.crossed_folders.update(map(os.path.normpath, Path(copy).parents))
                if name[0] == "/":
                    line = f'#include "{COPIES}{include.name}"'
                    file.redirections.append((include.directive.start, include.directive.end, line))
                return real, os.path.normpath(copy)
            if include.quoted and not file.in_library:
                self._stamps[real] = _stamp(real)  # A header created here would take over.
        return None
