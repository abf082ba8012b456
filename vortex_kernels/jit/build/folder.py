"""Drives torch's `load_inline` in a build's private folder.

torch writes flags into a shell command unquoted, so no path of the user's goes into one: the
toolkit and the copied headers are reached through links with fixed, relative names.
"""

from __future__ import annotations

import inspect
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vortex_kernels.jit.build import diagnostics, torch_settings, watchdog
from vortex_kernels.jit.build.source import COPIES, TEMPLATE_ALIAS, Snapshot
from vortex_kernels.jit.build.toolchain import Toolkit

CUDA_UNIT, HOST_UNIT = "source.cu", "source.cpp"
_CUDA_LOG, _HOST_LOG = "nvcc.log", "cxx.log"
_LIBRARY = "module.so"


@dataclass(frozen=True)
class Build:
    """A finished build, still in its private folder. `exports` go into the entry's manifest."""

    library: Path
    unit: str
    command: str
    report: str
    exports: Mapping[str, object]
    warnings: Sequence[str]


@dataclass(frozen=True)
class Unit:
    """A translation unit. Its flags are ready for the shell."""

    text: str
    flags: Sequence[str]


class BuildFailed(Exception):
    """`summary` is for the user's eyes, `output` is everything that the tools printed."""

    def __init__(self, summary: str, output: str) -> None:
        super().__init__(summary)
        self.summary = summary
        self.output = output


class Folder:
    """Holds a copy of each header, and the links that the flags name."""

    def __init__(
        self, path: Path, toolkit: Toolkit, snapshot: Snapshot, headers: Mapping[str, str]
    ) -> None:
        self.path, self._template_name = path, snapshot.template.name
        included = {f"from_include_{i}": each for i, each in enumerate(snapshot.include_dirs)}
        self._included = [f"-I{alias}" for alias in included]
        self._our_headers = list(included)[-1]
        # The user's folder behind each link.
        self._aliases = {"from_template": snapshot.folder, **included}

        self.link("toolkit", toolkit.home)
        self.link("libcudart.so", toolkit.cudart())
        for each in (*self._aliases.values(), *snapshot.crossed_folders):
            (path / f"{COPIES}{each}").mkdir(parents=True, exist_ok=True)
        for alias, each in self._aliases.items():
            self.link(alias, f"{COPIES}{each}")
        for header, text in headers.items():
            self.write(f"{COPIES}{header}", text)

    @property
    def cuda_includes(self) -> list[str]:
        return ["-Xcompiler=-iquote,from_template,-iquote,.", *self._included]

    @property
    def host_includes(self) -> list[str]:
        return ["-iquote", "from_template", "-iquote", ".", *self._included]

    def link(self, name: str, target: Path | str) -> str:
        (self.path / name).symlink_to(target)
        return name

    def write(self, name: str, text: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8", errors="replace")

    def compile(self, cuda: Unit, host: Unit, link_flags: Sequence[str]) -> Path:
        """Returns the library, which has not been loaded. A `cuda` with no text is left out."""
        # torch would write them in the locale's encoding.
        self.write(CUDA_UNIT, cuda.text)
        self.write(HOST_UNIT, host.text)
        # torch renames a module whose name it has seen, and skips one whose text it has seen.
        name, seconds = f"vortex_{uuid.uuid4().hex}", watchdog.time_limit()
        library = self.path / _LIBRARY
        library.unlink(missing_ok=True)
        with (
            torch_settings.applied(self.path.parent) as cpp_extension,
            watchdog.watching(self.path, seconds) as expired,
        ):
            try:
                inspect.unwrap(cpp_extension.load_inline)(
                    name,
                    cpp_sources=f'#include "{HOST_UNIT}"  // {name}',
                    cuda_sources=f'#include "{CUDA_UNIT}"  // {name}' if cuda.text else None,
                    # torch drops the output of a build that succeeds.
                    extra_cflags=[*host.flags, f"2>{_HOST_LOG}"],
                    extra_cuda_cflags=[*cuda.flags, "--objdir-as-tempdir", f"2>{_CUDA_LOG}"],
                    # The # drops the rest of torch's command, which links libtorch.
                    extra_ldflags=["-L.", *link_flags, "-lcudart", f"-o {_LIBRARY}", "#"],
                    build_directory=str(self.path),
                    with_cuda=True,
                    is_python_module=False,
                    no_implicit_headers=True,
                )
            except (RuntimeError, OSError, UnicodeError) as error:
                # torch ends by loading the library, and fails to find it under the name above.
                if not (isinstance(error, OSError) and library.exists()):
                    log = self.log()
                    summary = diagnostics.summary(log, str(error), self.path)
                    if expired.is_set():
                        summary = f"stopped after {seconds:g} s. Raise {watchdog.SETTING} for more."
                    raise BuildFailed(summary, f"{log}\n{error}\n") from None
        return library

    def is_users(self, file: str) -> bool:
        """Whether the compiler's name for a header is that of one of the user's."""
        place = file.removeprefix(f"{self.path}/").removeprefix("./").partition("/")[0]
        return place in (*self._aliases, COPIES) and place != self._our_headers

    def log(self) -> str:
        logs = (self.path / name for name in (_CUDA_LOG, _HOST_LOG))
        return self.renamed("".join(x.read_text("utf-8", "replace") for x in logs if x.exists()))

    def renamed(self, text: str) -> str:
        """With the file names that the user knows."""
        names = {f"{alias}/": f"{path}/" for alias, path in self._aliases.items()}
        names |= {f"{start}/{COPIES}/": "/" for start in (self.path, ".")}
        names |= {TEMPLATE_ALIAS: self._template_name}
        return re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], text)
