"""A CUDA source with named constants."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.build import diagnostics, toolchain
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.build.libraries import NAMES, cutlass_folders
from vortex_kernels.jit.build.source import Snapshot, check_size, clean_text
from vortex_kernels.jit.cache import lookup
from vortex_kernels.jit.constants import Constant, prelude
from vortex_kernels.jit.module import Module, Origin

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
# These would bring in text that the cache key does not cover, or change the target.
_RESERVED_FLAG = re.compile(
    r"(^|[=,\s])--?(I|include|isystem|iquote|pre-include|system-include|optf|options-file|"
    r"arch|gencode|gpu-|generate-code)"
)
_CUTLASS = "cutlass"  # It has headers alone.
_LIBRARIES = (*NAMES, _CUTLASS)

# More than a sweep over tile sizes or head dims takes.
_MANY_VALUES = 32
_NOT_IN_A_GRAPH = (
    "Template.specialize() may compile, so it cannot be part of a graph. Call it in __init__ for "
    "each dtype, keep each kernel's custom_op() in a dict, and pick from that in forward."
)
_PICKLE_VERSION = 2
_PICKLED = ("name", "_origin", "_folder", "_include_dirs", "_flags", "_libraries", "_allow_spills")

StrPath = str | os.PathLike[str]


class Template:
    """A CUDA source whose UPPER_CASE constants are baked in when it is compiled.

    Args:
        source: The CUDA text. Quoted includes are looked up from the current folder.
        name: Labels messages and cache entries.
        include_dirs: More folders of headers. Editing a header that is used causes a rebuild.
        flags: More nvcc flags, one argument each.
        libraries: NVIDIA libraries to link, such as "cublas", from the toolkit or from pip.
            "cutlass" brings the headers of CUTLASS and CuTe from pip's nvidia-cutlass.
        allow_spills: Do not warn when a kernel spills registers.
    """

    def __init__(
        self,
        source: str,
        name: str = "kernel",
        *,
        include_dirs: Iterable[StrPath] = (),
        flags: Iterable[str] = (),
        libraries: Iterable[str] = (),
        allow_spills: bool = False,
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
        linked = [x[2:] for x in self._flags if x.startswith("-l") and x[2:] in _LIBRARIES]
        self._libraries = tuple(sorted({*_checked_libraries(libraries), *linked}))
        self._allow_spills = allow_spills
        self._start_afresh()

    @classmethod
    def from_file(
        cls,
        path: StrPath,
        name: str | None = None,
        *,
        include_dirs: Iterable[StrPath] = (),
        flags: Iterable[str] = (),
        libraries: Iterable[str] = (),
        allow_spills: bool = False,
    ) -> Template:
        """A template that follows edits to the file. Quoted includes start at its folder."""
        file = Path(path).expanduser().absolute()
        if not file.is_file():
            raise UnsupportedInput(f"path is {str(path)!r}, which is not a file")
        if name is None:
            name = re.sub(r"[^A-Za-z0-9_]", "_", file.stem)[:64]
        template = cls(
            "",
            name,
            include_dirs=include_dirs,
            flags=flags,
            libraries=libraries,
            allow_spills=allow_spills,
        )
        template._origin, template._folder = file, file.parent.resolve()
        return template

    def specialize(
        self, *, device: torch.device | str | int | None = None, **constants: Constant
    ) -> Module:
        """The module for these constants on `device` (the current GPU), compiled on first use.

        Each call checks whether the source files have changed. In a hot loop, keep the module.
        """
        if torch.compiler.is_dynamo_compiling():
            torch_private.graph_break(_NOT_IN_A_GRAPH)
            return torch.compiler.disable(self.specialize)(device=device, **constants)
        return self._module(device, constants, warn=True)

    def build(self, arch: str | None = None, **constants: Constant) -> Path:
        """Compiles into the cache, with or without a GPU, and returns the shared library.

        `arch` defaults to the current GPU's; with no GPU, to VORTEX_ARCH or else sm_90a.
        """
        arch = target.current_arch() if arch is None else target.checked_arch(arch)
        return library_for(self._job(arch, constants))

    def __repr__(self) -> str:
        return f"<vortex_kernels.Template {self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """What it was made from. Whatever has been read or loaded since belongs to this process."""
        return {"version": _PICKLE_VERSION, **{name: getattr(self, name) for name in _PICKLED}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise UnsupportedInput(
                f"this saved template has version {version}; accepted: {_PICKLE_VERSION}. "
                "For a later one, upgrade vortex_kernels."
            )
        vars(self).update({name: state[name] for name in _PICKLED})
        self._start_afresh()

    def _unpickle_module(self, device: int | None, constants: Mapping[str, Constant]) -> Module:
        """Saved modules name this method. The machine that loads one may have fewer GPUs."""
        exists = device is not None and device < torch.cuda.device_count()
        return self._module(device if exists else None, constants, warn=False)

    def _start_afresh(self) -> None:
        self._snapshot: Snapshot | None = None
        self._modules: dict[tuple[str, str, str], Module] = {}
        self._compiled_values: defaultdict[str, set[str]] | None = defaultdict(set)

    def _current_snapshot(self) -> Snapshot:
        if self._snapshot is None or not self._snapshot.is_current():
            cutlass = cutlass_folders() if _CUTLASS in self._libraries else ()
            if _CUTLASS in self._libraries and not cutlass:
                raise CompileError(f"CUTLASS was not found. {diagnostics.GET_CUTLASS}")
            folders = *self._include_dirs, *cutlass
            self._snapshot = Snapshot(self._origin, self.name, self._folder, folders)
        return self._snapshot

    def _job(self, arch: str, constants: Mapping[str, Constant], title: str | None = None) -> Job:
        return Job(
            self.name,
            self._current_snapshot(),
            dict(constants),
            arch,
            self._flags + ("--expt-relaxed-constexpr",) * (_CUTLASS in self._libraries),
            title,
            tuple(name for name in self._libraries if name != _CUTLASS),
        )

    def _fingerprint(self) -> list[object]:
        """What decides the code, apart from the constants and the target."""
        return [self._current_snapshot().digest, self._flags, *self._libraries]

    def _module(
        self, device: torch.device | str | int | None, constants: Mapping[str, Constant], warn: bool
    ) -> Module:
        snapshot = self._current_snapshot()
        arch = target.current_arch(device)
        key = (snapshot.digest, arch, prelude(constants))
        if (module := self._modules.get(key)) is not None:
            return module
        if toolchain.torch_cuda_major() is None:
            raise CompileError(toolchain.CPU_ONLY_TORCH)
        job = self._job(arch, constants)
        index = target.device_index(device) if target.has_gpu() else None
        origin = Origin(self, job, index)
        library = library_for(job)
        try:
            module = Module(library, origin)
        except CompileError:  # A prune may have come between finding it and loading it.
            module = Module(library_for(job), origin)
        if warn and library in lookup.built:
            self._warn_of_many_values(constants)
        if warn and not self._allow_spills:
            _warn_of_spills(module)
        return self._modules.setdefault(key, module)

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


def library_for(job: Job) -> Path:
    """A cache that is shipped must hold the launcher too."""
    job.unit()  # Whatever is wrong with the constants is refused before anything is built.
    with launcher.built_meanwhile(job.arch):
        return lookup.library_for(job)


def _warn_of_spills(module: Module) -> None:
    for used in module._resources:
        if used.spilled_bytes:
            warnings.warn(
                f"{used.name} in {module._title()} spills {used.spilled_bytes} bytes from its "
                f"{used.registers} registers to memory, which is slow. Keep less live at once, "
                "loosen __launch_bounds__, or give the template allow_spills=True.",
                RuntimeWarning,
                stacklevel=4,
            )


def _checked_folders(include_dirs: Iterable[StrPath]) -> tuple[Path, ...]:
    if isinstance(include_dirs, str | os.PathLike):
        raise UnsupportedInput("include_dirs is one path; accepted: a list of folders")
    folders = tuple(Path(folder).expanduser().resolve() for folder in include_dirs)
    for folder in folders:
        if not folder.is_dir():
            raise UnsupportedInput(f"include_dirs holds {folder}, which is not a folder")
    return folders


def _checked_libraries(libraries: Iterable[str]) -> list[str]:
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    if isinstance(libraries, str) or any(name not in _LIBRARIES for name in names):
        raise UnsupportedInput(
            f"libraries is {libraries!r}; accepted: a list of {', '.join(_LIBRARIES)}"
        )
    return names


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
