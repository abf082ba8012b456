"""A snapshot of a template and every header of ours or the user's that it includes.

The key is a hash of the snapshot and the compiler is given a copy of it, so a file that is edited
during a build cannot put new code under an old key.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit.build.scan import Scan
from vortex_kernels.jit.constants import Constant, prelude

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the folder inside the package; a checkout holds it beside the package.
KERNELS_DIR = (_PACKAGE if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent) / "kernels_cu"
_OUR_HEADERS = KERNELS_DIR / "include"

# What the compiler calls the template. Diagnostics are given the user's own path afterwards.
TEMPLATE_ALIAS = "vortex_template.cu"

# File systems round timestamps, so a second edit soon after the first can leave the same stamp.
_STAMP_SETTLES_NS = 2 * 10**9

MAX_SOURCE_BYTES = 16 * 2**20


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


class Snapshot:
    """The text of a template and its headers at one moment."""

    def __init__(self, origin: str | Path, folder: Path, include_dirs: Sequence[Path]) -> None:
        """`origin` is the template's text or its file; quoted includes start at `folder`."""
        self.folder = folder
        self.include_dirs = (*include_dirs, _OUR_HEADERS)
        self.headers: dict[str, str] = {}
        self._taken_ns = time.time_ns()
        self._stamps: dict[str, tuple[int, int, int] | None] = {}
        self._hash = hashlib.sha256()
        self.text = self._watch(str(origin)) if isinstance(origin, Path) else origin

        scan = Scan(self.text)
        self.entry_points = scan.entry_points()
        self._mentioned: set[str] = set()
        self._tested: set[str] = set()
        here = _Folder(str(folder), str(folder))
        self._follow(Scan(prelude({})), here, "the prelude")
        self._mentioned.clear()
        self._follow(scan, here, str(origin) if isinstance(origin, Path) else "the template")
        self._hash.update(self.text.encode("utf-8", "replace"))
        self.digest = self._hash.hexdigest()

    def is_current(self) -> bool:
        """Whether the files are certainly unchanged."""
        settled = self._taken_ns - _STAMP_SETTLES_NS
        return all(
            _stamp(path) == stamp and (stamp is None or stamp[0] < settled)
            for path, stamp in self._stamps.items()
        )

    def render(self, constants: Mapping[str, Constant]) -> str:
        """The translation unit: constants, the template, and a binding for each entry point."""
        head = prelude(constants)
        for name in constants:
            if name not in self._mentioned:
                raise UnsupportedInput(f"constant {name} was given, but the template never uses it")
            if name in self._tested:
                raise UnsupportedInput(
                    f"constant {name} is tested by the preprocessor, which cannot see it: "
                    "constants are constexpr values, so use `if constexpr`"
                )
        body, bindings = self.text, ""
        for index, entry in reversed(list(enumerate(self.entry_points))):
            macro = "VORTEX_BIND_KERNEL" if entry.is_kernel else "VORTEX_BIND_HOST"
            binding = f"{macro}({index}, {entry.qualified_name})\n"
            if entry.conditional:
                line = body.count("\n", 0, entry.offset) + 1
                marker = f"\n#define VORTEX_DEFINED_{index}\n#line {line}\n"
                body = body[: entry.offset] + marker + body[entry.offset :]
                binding = f"#ifdef VORTEX_DEFINED_{index}\n{binding}#endif\n"
            bindings = binding + bindings
        return f'{head}#line 1 "{TEMPLATE_ALIAS}"\n{body}\n\n#line 1 "bindings"\n{bindings}'

    def _watch(self, path: str) -> str:
        self._stamps[path] = _stamp(path)
        try:
            return _read(path)
        except OSError as error:
            raise CompileError(f"cannot read {path}: {error.strerror}") from error

    def _follow(self, scan: Scan, folder: _Folder, shown_as: str) -> None:
        self._mentioned |= scan.identifiers()
        self._tested |= scan.preprocessor_conditions()
        search_path = [_Folder(str(path), str(path)) for path in self.include_dirs]
        for include in scan.includes():
            if include.name is None:
                raise CompileError(
                    f"{shown_as}:{include.line}: a macro names this #include, so an edit to the "
                    "header could not be noticed; write the header's name out"
                )
            for candidate in [folder, *search_path] if include.quoted else search_path:
                real = os.path.join(candidate.real, include.name)
                if os.path.isfile(real):
                    copy = os.path.normpath(os.path.join(candidate.copy, include.name))
                    self._add_header(real, copy)
                    break
                if include.quoted:
                    self._stamps[real] = _stamp(real)  # A header created here would take over.

    def _add_header(self, real: str, copy: str) -> None:
        first_visit = copy not in self.headers
        if first_visit:
            self.headers[copy] = self._watch(real)
        self._hash.update(hashlib.sha256(self.headers[copy].encode()).digest())
        if first_visit:
            folder = _Folder(os.path.dirname(real), os.path.dirname(copy))
            self._follow(Scan(self.headers[copy]), folder, real)
