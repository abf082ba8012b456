"""Drives torch's `load_inline` and `load` in a build's private folder.

torch writes flags into a shell command unquoted, so no path of the user's goes into one: the
toolkit and the copied headers are reached through links with fixed, relative names.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vortex_kernels.jit.build import diagnostics, toolchain, torch_loader, watchdog
from vortex_kernels.jit.build.source import (
    COPIES,
    LIBRARY_FOLDERS,
    TEMPLATE_ALIAS,
    Snapshot,
    kept_name,
)

CUDA_UNIT = "source.cu"
_LIBRARY = "module.so"
_STEP = "[step] "  # ninja writes this and the command before the output of each.


@dataclass(frozen=True)
class Build:
    """A finished build, still in its private folder. `exports` go into the entry's manifest."""

    library: Path
    unit: str
    command: str
    report: str
    exports: Mapping[str, object]
    warnings: Sequence[str]


class Flags(NamedTuple):
    """The words for each tool, ready for the shell."""

    host: Sequence[str]
    cuda: Sequence[str]
    link: Sequence[str]


class BuildFailed(Exception):
    """`summary` is for the user's eyes, `output` is everything that the tools printed."""

    def __init__(self, summary: str, output: str) -> None:
        super().__init__(summary)
        self.summary = summary
        self.output = output


class Folder:
    """Holds a copy of each header, and the links that the flags name.

    The result will be stored as `entry`, in the cache at `root`.
    """

    def __init__(self, path: Path, toolkit: toolchain.Toolkit, root: Path, entry: Path) -> None:
        self.path, self.toolkit, self.root, self._entry = path, toolkit, root, entry
        self.includes: list[str] = []  # The flags for the include folders. Ours is the last.
        self.kept: dict[str, str] = {}  # Sources with no file, which the entry must hold.
        self.made: dict[str, str] = {}  # What each step that has succeeded wrote and printed.
        self.log = ""
        self._users_names: dict[str, str] = {}  # Each is under the compiler's name.
        self.link("toolkit", toolkit.home)
        self.link("libcudart.so", toolkit.cudart())

    def add(self, snapshot: Snapshot, headers: Mapping[str, str], alias: str, lines: bool) -> None:
        """Copies a source's headers, and makes `alias` the link to its own folder's copy.

        With `lines`, the binary's line numbers will name the headers and not their copies.
        """
        folders = {alias: snapshot.folder}
        if not self.includes:
            included = {f"from_include_{i}": x for i, x in enumerate(snapshot.include_dirs)}
            self.includes = [f"-I{name}" for name in included]
            self._users_names |= {f"{start}/{COPIES}/": "/" for start in (self.path, ".")}
            folders |= included
        for each in (*folders.values(), *snapshot.crossed_folders):
            (self.path / f"{COPIES}{each}").mkdir(parents=True, exist_ok=True)
        for name, each in folders.items():
            self.link(name, f"{COPIES}{each}")
            self._users_names |= {f"{start}{name}/": f"{each}/" for start in (f"{self.path}/", "")}
        self._users_names[TEMPLATE_ALIAS] = snapshot.template.name
        markers: dict[str, str] = {}  # `#pragma once` takes files with one text for one file.
        for path, text in headers.items():
            marker = self.marker(snapshot.headers[path].name, text) if lines else ""
            self.write(f"{COPIES}{path}", markers.setdefault(text, marker) + text)

    def marker(self, name: str, text: str) -> str:
        """Returns a `#line` that names a source by a file which will outlast the build."""
        path = name
        if not os.path.isabs(name):
            self.kept[kept_name(name)] = text
            path = str(self._entry / kept_name(name))
        path = re.sub(r'[\\"\n]', "_", path)  # ptxas cannot read these, even when escaped.
        self._users_names[path] = name
        return f'#line 1 "{path}"\n'

    def link(self, name: str, target: Path | str) -> str:
        (self.path / name).symlink_to(target)
        return name

    def write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8", errors="replace")

    def compile_text(self, text: str, flags: Flags) -> Path:
        """Returns the library of one CUDA source. It has not been loaded."""
        self.write(CUDA_UNIT, text)  # torch would write it in the locale's encoding.
        for stale in ("cuda.cuda.o", _LIBRARY):
            (self.path / stale).unlink(missing_ok=True)
        sources = {"cpp_sources": "", "cuda_sources": f'#include "{CUDA_UNIT}"'}
        return self._compile("load_inline", flags, False, no_implicit_headers=True, **sources)

    def compile_files(self, names: Iterable[str], flags: Flags, torchs_headers: bool) -> Path:
        """Does the same for files in the folder. One whose object is there is only linked."""
        sources = [str(self.path / name) for name in names]
        return self._compile("load", flags, torchs_headers, sources=sources)

    def is_users(self, file: str) -> bool:
        """Returns whether the compiler's name for a header is that of one of the user's."""
        place, _, name = file.removeprefix(f"{self.path}/").removeprefix("./").partition("/")
        is_library = f"-I{place}" == self.includes[-1] or name.startswith(LIBRARY_FOLDERS)
        return place.startswith(("from_", COPIES)) and not is_library

    def renamed(self, text: str) -> str:
        """Returns the text with the file names that the user knows."""
        names = self._users_names
        return re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], text)

    def _compile(self, loader: str, flags: Flags, torchs_headers: bool, **sources: Any) -> Path:
        cpp_extension = torch_loader.private_copy(self._compilers, self._run_ninja, torchs_headers)
        link = ["-L.", *flags.link, *self._device_link(flags.cuda), "-lcudart"]
        with contextlib.suppress(_Built):
            getattr(cpp_extension, loader)(
                "vortex",
                extra_cflags=list(flags.host),
                extra_cuda_cflags=[*flags.cuda, "--objdir-as-tempdir"],
                # The # drops the rest of torch's command, which links libtorch.
                extra_ldflags=[*link, f"-o {_LIBRARY}", "#"],
                build_directory=str(self.path),
                with_cuda=True,
                **sources,
            )
        return self.path / _LIBRARY

    def _run_ninja(self, command: Sequence[str], env: Mapping[str, str], **others: object) -> None:
        plan = self.path / "build.ninja"
        done = b"|".join(re.escape(os.fsencode(x.name)) for x in self.path.glob("*.o"))
        plan.write_bytes(re.sub(rb"(?m)^build (%b): .*" % done, b"", plan.read_bytes()))
        try:
            status, output = watchdog.run(
                [str(toolchain.find_ninja()), *command[1:]],
                self.path,
                {**env, "NINJA_STATUS": _STEP, "LANGUAGE": "en"},  # Errors are read in English.
                max(1, plan.read_bytes().count(b"build vortex_unit")),
            )
        except TimeoutError as error:
            raise BuildFailed(str(error), f"{error}\n") from None
        self.log = ""
        for step in self.renamed(output).split(_STEP)[1:]:
            line, _, printed = step.partition("\n")
            printed, failed = re.subn(r"\AFAILED: .*\n.*\n", "", printed)
            self.log += (printed := re.sub(r"(?m)^ninja: .*\n", "", printed))
            if not failed and (written := re.search(r" -o (\S+\.o) *$", line)):
                self.made[written[1]] = printed
        if status or not (self.path / _LIBRARY).exists():
            raise BuildFailed(diagnostics.summary(self.log, output, self.path), output)
        raise _Built

    @functools.cached_property
    def _compilers(self) -> dict[str, str]:
        """CC and CXX, where they are set. torch and nvcc take each to be one plain word."""
        found = {}
        for variable, command in toolchain.host_commands().items():
            found[variable] = line = shlex.join(command)
            if line != command[0]:
                found[variable] = script = "host/g++" if variable == "CXX" else "host/gcc"
                self.write(script, "")
                (self.path / script).write_bytes(os.fsencode(f'#!/bin/sh\nexec {line} "$@"\n'))
                (self.path / script).chmod(0o700)
        return {variable: x for variable, x in found.items() if variable in os.environ}

    def _device_link(self, flags: Sequence[str]) -> list[str]:
        """Returns link flags that first link relocatable device code, which torch never does."""
        line = " ".join([*flags, *toolchain.added_flags()])
        if not re.search(
            r"-(rdc|relocatable-device-code)[= ]true|(^| )(-dc|--device-c)( |$)", line
        ):
            return []
        self.link("libcudadevrt.a", self.toolkit.cudart().with_name("libcudadevrt.a"))
        targets = [x[0] for x in re.finditer(rf"(?<!\S){toolchain.TARGET_OPTION}[= ]\S+", line)]
        host = ["-ccbin", self._compilers["CC"]] if "CC" in self._compilers else []
        nvlink = ["toolkit/bin/nvcc -dlink -L. -Xcompiler=-fPIC", *host, *targets, "*.cuda.o"]
        return ["$$(", *nvlink, "-o device.obj >&2)", "device.obj", "-lcudadevrt"]


class _Built(Exception):
    """Leaves torch's loader before it loads the library from the private folder."""
