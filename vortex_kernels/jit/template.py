"""A CUDA source with named constants."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import cache, target, toolchain
from vortex_kernels.jit.compiler import Job
from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.module import Module
from vortex_kernels.jit.source import Snapshot, check_size, clean_text

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
# These would bring in text that the cache key does not cover, or change the target.
_RESERVED_FLAG = re.compile(
    r"(^|[=,\s])--?(I|include|isystem|iquote|pre-include|system-include|optf|options-file|"
    r"arch|gencode|gpu-|generate-code)"
)

# More than a sweep over tile sizes or head dims takes.
_MANY_VALUES = 32

StrPath = str | os.PathLike[str]


class Template:
    """A CUDA source whose UPPER_CASE constants are baked in when it is compiled.

    Args:
        source: The CUDA text. Quoted includes are looked up from the current folder.
        name: Labels messages and cache entries.
        include_dirs: More folders of headers. Editing a header that is used causes a rebuild.
        flags: More nvcc flags, one argument each.
    """

    def __init__(
        self,
        source: str,
        name: str = "kernel",
        *,
        include_dirs: Iterable[StrPath] = (),
        flags: Iterable[str] = (),
    ) -> None:
        if not isinstance(source, str):
            raise UnsupportedInput(
                f"source is a {type(source).__name__}; accepted: CUDA text. "
                "For a file, use Template.from_file."
            )
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UnsupportedInput(
                f"name is {name!r}; accepted: up to 64 ASCII letters, digits, '_', '.' and '-', "
                "not starting with '.' or '-'"
            )
        check_size("source", len(source.encode("utf-8", "replace")))
        self.name = name
        self._origin: str | Path = clean_text(source)
        self._folder = Path.cwd()
        self._include_dirs = _checked_folders(include_dirs)
        self._flags = _checked_flags(flags)
        self._snapshot: Snapshot | None = None
        self._modules: dict[tuple[str, str, str], Module] = {}
        self._compiled_values: defaultdict[str, set[str]] | None = defaultdict(set)

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        name: str | None = None,
        *,
        include_dirs: Iterable[StrPath] = (),
        flags: Iterable[str] = (),
    ) -> Template:
        """A template that follows edits to the file. Quoted includes start at its folder."""
        file = Path(path).expanduser().absolute()
        if not file.is_file():
            raise UnsupportedInput(f"path is {str(path)!r}, which is not a file")
        if name is None:
            name = re.sub(r"[^A-Za-z0-9_]", "_", file.stem)[:64]
        template = cls("", name, include_dirs=include_dirs, flags=flags)
        template._origin, template._folder = file, file.parent.resolve()
        return template

    def specialize(
        self, *, device: torch.device | str | int | None = None, **constants: Constant
    ) -> Module:
        """The module for these constants on `device` (the current GPU), compiled on first use.

        Each call checks whether the source files have changed. In a hot loop, keep the module.
        """
        snapshot = self._current_snapshot()
        arch = target.current_arch(device)
        key = (snapshot.digest, arch, prelude(constants))
        if (module := self._modules.get(key)) is None:
            if toolchain.torch_cuda_major() is None:
                raise CompileError(toolchain.CPU_ONLY_TORCH)
            module = self._modules.setdefault(key, self._load(snapshot, arch, constants))
        return module

    def build(self, arch: str | None = None, **constants: Constant) -> Path:
        """Compiles into the cache, with or without a GPU, and returns the shared library.

        `arch` defaults to the current GPU's; with no GPU, to VORTEX_ARCH or else sm_90a.
        """
        arch = target.current_arch() if arch is None else target.checked_arch(arch)
        return self._library(self._current_snapshot(), arch, constants)

    def __repr__(self) -> str:
        return f"<vortex_kernels.Template {self.name}>"

    def _current_snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            self._snapshot = Snapshot(self._origin, self._folder, self._include_dirs)
        return self._snapshot

    def _load(self, snapshot: Snapshot, arch: str, constants: Mapping[str, Constant]) -> Module:
        library = self._library(snapshot, arch, constants)
        if library in cache.built:
            self._warn_of_many_values(constants)
        try:
            return Module(library, snapshot.entry_points, arch)
        except CompileError:  # A prune may have come between finding it and loading it.
            return Module(self._library(snapshot, arch, constants), snapshot.entry_points, arch)

    def _warn_of_many_values(self, constants: Mapping[str, Constant]) -> None:
        if (seen := self._compiled_values) is None:
            return
        for name, value in constants.items():
            seen[name].add(str(value))
            if len(seen[name]) > _MANY_VALUES:
                self._compiled_values = None
                warnings.warn(
                    f"{self.name} has been compiled for {len(seen[name])} values of {name}, and "
                    "each new one takes seconds. Pass what varies as a run-time argument.",
                    RuntimeWarning,
                    stacklevel=4,
                )
                return

    def _library(self, snapshot: Snapshot, arch: str, constants: Mapping[str, Constant]) -> Path:
        shown_as = str(self._origin) if isinstance(self._origin, Path) else f"{self.name}.cu"
        job = Job(self.name, shown_as, snapshot, snapshot.render(constants), arch, self._flags)
        # Switches that are off would bury the rest in a kernel that has many.
        values = ", ".join(f"{k}={v}" for k, v in constants.items() if v is not False)
        return cache.library_for(job, f"{self.name}({values}) for {arch}")


def _checked_folders(include_dirs: Iterable[StrPath]) -> tuple[Path, ...]:
    if isinstance(include_dirs, str | os.PathLike):
        raise UnsupportedInput("include_dirs is one path; accepted: a list of folders")
    folders = tuple(Path(folder).expanduser().resolve() for folder in include_dirs)
    for folder in folders:
        if not folder.is_dir():
            raise UnsupportedInput(f"include_dirs holds {folder}, which is not a folder")
    return folders


def _checked_flags(flags: Iterable[str]) -> tuple[str, ...]:
    if isinstance(flags, str):
        raise UnsupportedInput("flags is one string; accepted: a list of nvcc arguments")
    checked = tuple(flags)
    for flag in checked:
        # nvcc hands its arguments on through a shell of its own, which no quoting here reaches.
        if not isinstance(flag, str) or not re.fullmatch(r"[\w=,.:+/-]+", flag, re.ASCII):
            raise UnsupportedInput(
                f"flags holds {flag!r}; accepted: letters, digits and the characters _=,.:+/-"
            )
        if _RESERVED_FLAG.search(flag):
            raise UnsupportedInput(
                f"flags holds {flag!r}; give header folders as include_dirs, and the target as arch"
            )
    return checked
