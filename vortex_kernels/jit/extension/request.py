"""The arguments of one `load_inline` call, checked."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build.source import KERNELS_DIR, File, Snapshot, check_size, clean_text
from vortex_kernels.jit.build.text.directives import edited
from vortex_kernels.jit.extension import flags


@dataclass(frozen=True)
class Request:
    """Each source lies under the name that messages give it, such as `cuda_sources[1]`."""

    name: str
    cpp_sources: Mapping[str, str]
    cuda_sources: Mapping[str, str]
    functions: Mapping[str, str] | None  # with their docstrings
    host_flags: flags.CompileFlags
    cuda_flags: flags.CompileFlags
    link_flags: flags.LinkFlags
    include_dirs: tuple[Path, ...]
    folder: Path  # where quoted includes start
    implicit_headers: bool
    translates_errors: bool
    gil_not_used: bool

    @cached_property
    def snapshot(self) -> Snapshot:
        """The snapshot of the C++ and then the CUDA, as one text."""
        text = _joined(self.cpp_sources) + _joined(self.cuda_sources)
        return Snapshot(text, self.name, self.folder, self.include_dirs, macro_includes=True)

    @property
    def files(self) -> list[File]:
        """The sources, and the user's own headers."""
        ours = str(KERNELS_DIR / "include")
        headers = (x for x in self.snapshot.headers.values() if not x.name.startswith(ours))
        return [self.snapshot.template, *headers]

    def texts(self) -> tuple[str, str]:
        """The C++ and the CUDA, as the compilers get them."""
        whole, cut = self.snapshot.template, len(_joined(self.cpp_sources))
        before = [edit for edit in whole.redirections if edit[0] < cut]
        after = [
            (start - cut, end - cut, new) for start, end, new in whole.redirections if start >= cut
        ]
        return edited(whole.scan.text[:cut], before), edited(whole.scan.text[cut:], after)

    def headers(self) -> dict[str, str]:
        """The text of each, under the path that the compiler looks for."""
        return {
            path: edited(x.scan.text, x.redirections) for path, x in self.snapshot.headers.items()
        }


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,200}", name, re.ASCII):
        raise UnsupportedInput(
            f"name is {name!r}; accepted: up to 200 letters, digits and underscores"
        )
    return name


def checked_sources(argument: str, given: object) -> dict[str, str]:
    texts = [given] if isinstance(given, str) else given or []
    if not isinstance(texts, list | tuple) or not all(isinstance(x, str) for x in texts):
        raise UnsupportedInput(
            f"{argument} is a {type(given).__name__}; accepted: a string, or a list of strings"
        )
    check_size(argument, sum(map(len, texts)))
    names = [argument] if len(texts) == 1 else [f"{argument}[{i}]" for i in range(len(texts))]
    return {name: clean_text(text) for name, text in zip(names, texts, strict=True) if text}


def checked_functions(given: object) -> dict[str, str] | None:
    if given is None:
        return None
    if not isinstance(given, str | list | tuple | dict):
        raise UnsupportedInput(f"functions is {given!r}; accepted: a name, a list or a dict")
    names = [given] if isinstance(given, str) else given
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w:]*(<[\w:, ]+>)?", name):
            raise UnsupportedInput(
                f"functions holds {name!r}; accepted: the name of a C++ function"
            )
    return {name: str(given[name]) if isinstance(given, dict) else name for name in names}


def checked_folder(build_directory: str | os.PathLike[str] | None) -> Path:
    if build_directory and not os.path.isdir(build_directory):
        raise UnsupportedInput(f"build_directory is {build_directory!r}, which is not a folder")
    return Path(build_directory or ".").resolve()


def _joined(sources: Mapping[str, str]) -> str:
    return "".join(f'#line 1 "{name}"\n{text}\n\n' for name, text in sources.items())
