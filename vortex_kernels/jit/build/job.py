"""A template's compile: the compiler's text and flags, and the keys that stand for them."""

from __future__ import annotations

import hashlib
import json
import platform
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build import diagnostics, libraries, toolchain
from vortex_kernels.jit.build.folder import CUDA_UNIT, Build, BuildFailed, Flags, Folder
from vortex_kernels.jit.build.source import KERNELS_DIR, TEMPLATE_ALIAS, Snapshot
from vortex_kernels.jit.build.text import bindings, directives, shadows
from vortex_kernels.jit.build.text.directives import Edit, edited
from vortex_kernels.jit.build.text.preprocessed import Preprocessed
from vortex_kernels.jit.constants import Constant, label, prelude

_NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "-Xptxas=-v",
    # Function-local statics would otherwise be shared between loaded specialisations.
    "-Xcompiler=-fvisibility=hidden,-fno-gnu-unique",
    # torch turns these operators off.
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
)
_IMPLIED_HEADERS = {"cuda_fp16.h": r"half2?|__\w*half\w*", "cuda_bf16.h": r"(nv_|__\w*)bfloat16\w*"}
FOR_THE_LINKER = re.compile(r"-L|-l(?!ineinfo$|to$|cutlass$)")
_START = f'#line 1 "{TEMPLATE_ALIAS}"\n'
# What `nvcc --keep` leaves of the preprocessor's pass for the host, and of those for the GPU.
_HOST_PASS, _GPU_PASSES = "*.cpp4.ii", "*.cpp1.ii"


@dataclass(frozen=True)
class Job:
    """Everything that decides what a binary holds."""

    name: str
    snapshot: Snapshot
    constants: Mapping[str, Constant]
    arch: str
    user_flags: tuple[str, ...]
    title: str | None = None  # for messages, in place of the name and the constants
    libraries: tuple[str, ...] = ()
    root = fallback = None  # See `lookup.Buildable`.

    def __post_init__(self) -> None:
        prelude(self.constants)  # Refuses a bad name or value.
        for name in self.constants:
            if name not in self.snapshot.mentioned:
                raise UnsupportedInput(f"constant {name} was given, but the template never uses it")

    def __str__(self) -> str:
        return f"{self.title or f'{self.name}({label(self.constants)})'} for {self.arch}"

    @property
    def flags(self) -> list[str]:
        target = toolchain.target_flag(toolchain.with_own_features(self.arch))
        return [target, *_NVCC_FLAGS, *self.user_flags]

    def unit(self, exact_bindings: str | None = None) -> str:
        """The translation unit: constants, the template, and a binding for each entry point."""
        marks, guessed = self._guess
        guessed += bindings.guess_instances(self.snapshot.template.scan, self.constants)
        text = self._around(
            [*marks, *self._edits[id(self.snapshot.template)]],
            guessed if exact_bindings is None else exact_bindings,
        )
        return directives.opening(self.constants) + text + directives.closing(self.constants)

    def headers(self) -> dict[str, str]:
        """The text of each, under the path that the compiler looks for."""
        return {
            path: edited(file.scan.text, self._edits.get(id(file), file.redirections))
            for path, file in self.snapshot.headers.items()
        }

    def key(self) -> str:
        """The key of the job's cache entry."""
        parts = self.code_key(), self.snapshot.prelude_digest, self.unit(), platform.machine()
        return digest(*parts, *named_files(self.snapshot, self.user_flags))

    def code_key(self) -> str:
        """A key for the user's code alone, whatever the loader's version and the CPU.

        The names of custom operators hold it, and exported programs hold those: it must not change.
        """
        text, major = self._around(*self._guess), toolchain.cuda_major()
        return digest(
            1,
            text,
            self.snapshot.digest,
            [toolchain.target_flag(self.arch), *self.flags[1:]],
            toolchain.added_flags(),
            major,
            *self.libraries,
        )

    def compile(self, folder: Folder) -> Build:
        """Builds in an empty folder, and checks what the compiler saw."""
        path, template = folder.path, self.snapshot.template
        lines = toolchain.has_line_info(self.user_flags)
        folder.add(self.snapshot, self.headers(), "from_template", lines)
        needed = libraries.link(self.libraries, folder)
        wheels = libraries.header_folders(folder) if self.libraries else []
        flags = [*self.flags, "-Xcompiler=-iquote,from_template,-iquote,.", *folder.includes]
        flags += [f"-Xcompiler=-idirafter,{x}" for x in wheels]
        link_flags = ["-Wl,--no-undefined", *(f"-l{name}" for name in self.libraries)]
        link_flags += filter(FOR_THE_LINKER.match, self.user_flags)
        unit, includes = self.unit(), ""
        named = _START + folder.marker(template.name, template.scan.text) if lines else _START

        def library_of(unit: str) -> Path:
            nonlocal includes
            text = includes + unit.replace(_START, named, 1)
            try:
                return folder.compile_text(text, Flags((), [*flags, "--keep"], link_flags))
            except BuildFailed as failure:
                if includes or not (includes := self._forgotten_includes(failure.summary)):
                    raise
            return library_of(unit)

        def preprocessed(file: Path) -> Preprocessed:
            return Preprocessed(file.read_text("utf-8", "replace"), folder.is_users)

        try:
            library = library_of(unit)
        except BuildFailed as failure:
            if not re.search(r"bindings\(\d+\)|of bindings", failure.summary):
                raise
            library = None
        source = preprocessed(next(path.glob(_HOST_PASS)))
        found, left_out = bindings.find(source, self.snapshot.template.scan, self.constants)
        if library is None or set(found) != source.bound:
            unit = self.unit(bindings.exact(found))
            library = library_of(unit)
        filled = {name for each in found.values() for name in each.template_parameters}
        for each in [source, *map(preprocessed, path.glob(_GPU_PASSES))]:
            if errors := folder.renamed("\n".join(shadows.errors(each, self.constants, filled))):
                raise BuildFailed(f"\n{errors}", f"{errors}\n")
        command, log = shlex.join(["nvcc", *flags, "-c", CUDA_UNIT]), folder.log
        is_shipped = Path(self.snapshot.template.name).is_relative_to(KERNELS_DIR)
        warnings = [] if is_shipped else diagnostics.warnings(log)
        exports = {**bindings.exports(found, left_out), "libraries": needed}
        return Build(library, includes + unit, command, log, exports, warnings)

    def _forgotten_includes(self, summary: str) -> str:
        """Added only once a build has failed: they are slow, and `half` may be the user's name."""
        if not re.search(r"is undefined|incomplete|not declared", summary):
            return ""
        return "".join(
            f"#include <{header}>\n"
            for header, names in _IMPLIED_HEADERS.items()
            if any(map(re.compile(names).fullmatch, self.snapshot.mentioned))
        )

    @cached_property
    def _guess(self) -> tuple[list[Edit], str]:
        return bindings.guess(self.snapshot.template.scan)

    @cached_property
    def _edits(self) -> dict[int, list[Edit]]:
        """The edits of the template and of each header, under the id of its `File`."""
        files = self.snapshot.files
        pairs = zip(files, directives.edits(files, self.constants), strict=True)
        return {id(file): file.redirections + edits for file, edits in pairs}

    def _around(self, edits: Iterable[Edit], bound: str) -> str:
        body = edited(self.snapshot.template.scan.text, edits)
        head = prelude(self.constants)
        return f'{head}{_START}{body}\n\n#line 1 "bindings"\n{bound}'


def named_files(snapshot: Snapshot, flags: Iterable[str]) -> list[str]:
    """Returns the paths that belong in a key, which are none unless line numbers refer to them."""
    return [file.name for file in snapshot.files] if toolchain.has_line_info(flags) else []


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
