"""A snapshot of a template and every header of ours or the user's that it includes.

The key is a hash of the snapshot and the compiler is given a copy of it, so a file that is edited
during a build cannot put new code under an old key.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit.build.text.scan import IDENTIFIER, Include, Scan
from vortex_kernels.jit.constants import prelude

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the folder inside the package; a checkout holds it beside the package.
KERNELS_DIR = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"
_OUR_HEADERS = KERNELS_DIR / "include"

# What the compiler calls the template. Diagnostics are given the user's own path afterwards.
TEMPLATE_ALIAS = "vortex_template.cu"
# In a build's folder, the copy of each header lies at its own path under this one.
COPIES = "copies"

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
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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


@dataclass(frozen=True)
class _Folder:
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
        macro_includes: bool = False,
    ) -> None:
        """`origin` is the template's text or its file; quoted includes start at `folder`.

        `macro_includes` lets a macro name a header. The compiler will find it only if it is the
        toolkit's or the system's, since no copy is made.
        """
        self._macro_includes = macro_includes
        self.folder = folder
        self.include_dirs = (*include_dirs, _OUR_HEADERS)
        self.headers: dict[str, File] = {}  # under the paths of their copies
        self.crossed_folders: set[str] = set()  # Includes lead through these, if only to leave.
        self.mentioned: set[str] = set()
        self._taken_ns = time.time_ns()
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        if isinstance(origin, Path):
            self.template = File(str(origin), Scan(self._watch(str(origin))))
        else:
            self.template = File(f"{name}.cu", Scan(origin))

        here = _Folder(str(folder), str(folder))
        self._hash = hashlib.sha256()
        self._follow(File("the prelude", Scan(prelude({}))), here)
        self.prelude_digest = self._hash.hexdigest()
        self.mentioned.clear()
        self._hash = hashlib.sha256(_DIGEST_SEED)
        self._follow(self.template, here)
        self._hash.update(self.template.scan.text.encode("utf-8", "replace"))
        self.digest = self._hash.hexdigest()

    def is_current(self) -> bool:
        """Whether the files are certainly unchanged."""
        settled = self._taken_ns - _STAMP_SETTLES_NS
        return all(
            _stamp(path) == stamp and (stamp is None or stamp[0] < settled)
            for path, stamp in self._stamps.items()
        )

    def _watch(self, path: str) -> str:
        self._stamps[path] = _stamp(path)
        try:
            return _read(path)
        except OSError as error:
            raise CompileError(f"cannot read {path}: {error.strerror}") from error

    def _follow(self, file: File, folder: _Folder, depth: int = 0) -> None:
        self.mentioned.update(IDENTIFIER.findall(file.scan.code))
        for include in file.scan.includes():
            if not (found := self._find(file, include, folder)):
                continue
            real, copy = found
            known = self.headers.get(copy)
            text = known.scan.text if known and known.name == real else self._watch(real)
            self._hash.update(hashlib.sha256(text.encode()).digest())
            if known and known.scan.text != text:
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
                header = self.headers[copy] = File(real, Scan(text))
                beside = _Folder(os.path.dirname(real), os.path.dirname(copy))
                self._follow(header, beside, depth + 1)

    def _find(self, file: File, include: Include, folder: _Folder) -> tuple[str, str] | None:
        """The header's path and that of its copy. None for the toolkit's and the system's."""
        directive = include.directive
        if include.name is None and self._macro_includes:
            return None
        if include.name is None:
            raise CompileError(
                f"{file.place(directive.start)}: a macro names this #include, so an edit to the "
                "header could not be noticed; write the header's name out"
            )
        name = os.fsdecode(include.name.encode("utf-8", "replace"))  # The bytes that gcc will open.
        search_path = [_Folder(str(path), str(path)) for path in self.include_dirs]
        for candidate in [folder, *search_path] if include.quoted else search_path:
            real, copy = (os.path.join(start, name) for start in (candidate.real, candidate.copy))
            if os.path.isfile(real):
                self.crossed_folders.update(map(os.path.normpath, Path(copy).parents))
                if os.path.isabs(name):
                    line = f'#include "{COPIES}{include.name}"'
                    file.redirections.append((directive.start, directive.end, line))
                return real, os.path.normpath(copy)
            if include.quoted:
                self._stamps[real] = _stamp(real)  # A header created here would take over.
        return None
