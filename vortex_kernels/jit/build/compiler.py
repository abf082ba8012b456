"""Drives `load_inline` in a private folder, and checks what the compiler saw.

torch writes flags into a shell command unquoted, so no path of the user's goes into one: the
toolkit and the copied headers are reached through links with fixed, relative names.
"""

from __future__ import annotations

import errno
import re
import shlex
import uuid
from dataclasses import dataclass
from pathlib import Path

from vortex_kernels.jit.build import bindings, diagnostics, shadows, torch_settings, watchdog
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.build.preprocessed import Preprocessed
from vortex_kernels.jit.build.source import COPIES, TEMPLATE_ALIAS
from vortex_kernels.jit.build.toolchain import Toolkit

_LOG = "nvcc.log"
_UNIT = "source.cu"
# What `nvcc --keep` leaves of the preprocessor's pass for the host, and of those for the GPU.
_HOST_PASS, _GPU_PASSES = "*.cpp4.ii", "*.cpp1.ii"


@dataclass(frozen=True)
class Build:
    """A finished build, still in its private folder."""

    library: Path
    unit: str
    command: str
    report: str
    exports: bindings.Exports


class BuildFailed(Exception):
    """`summary` is for the user's eyes, `output` is everything that the tools printed."""

    def __init__(self, summary: str, output: str) -> None:
        super().__init__(summary)
        self.summary = summary
        self.output = output


def run(job: Job, toolkit: Toolkit, folder: Path) -> Build:
    """Compiles `job` in `folder`, which is empty."""
    try:
        return _Builder(job, toolkit, folder).build()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BuildFailed(diagnostics.FULL_DISK, str(error)) from None


class _Builder:
    def __init__(self, job: Job, toolkit: Toolkit, folder: Path) -> None:
        self._job, self._folder = job, folder
        snapshot = job.snapshot
        included = {f"from_include_{i}": path for i, path in enumerate(snapshot.include_dirs)}
        self._flags = [*job.flags, "-Xcompiler=-iquote,from_template,-iquote,."]
        self._flags += [f"-I{alias}" for alias in included]
        self._our_headers = list(included)[-1]
        # The user's folder behind each link.
        self._aliases = {"from_template": snapshot.folder, **included}

        (folder / "toolkit").symlink_to(toolkit.home)
        (folder / "libcudart.so").symlink_to(toolkit.cudart())
        for path in (*self._aliases.values(), *snapshot.crossed_folders):
            (folder / f"{COPIES}{path}").mkdir(parents=True, exist_ok=True)
        for alias, path in self._aliases.items():
            (folder / alias).symlink_to(f"{COPIES}{path}")
        for header, text in job.headers().items():
            (folder / f"{COPIES}{header}").write_text(text, encoding="utf-8")

    def build(self) -> Build:
        unit = self._job.unit()
        try:
            library = self._compile(unit)
        except BuildFailed as failure:
            if not re.search(r"bindings\(\d+\)|of bindings", failure.summary):
                raise
            library = None
        source = self._preprocessed(next(self._folder.glob(_HOST_PASS)))
        found, left_out = bindings.find(source, self._job.snapshot.template.scan)
        if library is None or set(found) != source.bound:
            unit = self._job.unit(bindings.exact(found))
            library = self._compile(unit)
        for each in [source, *map(self._preprocessed, self._folder.glob(_GPU_PASSES))]:
            if errors := self._renamed("\n".join(shadows.errors(each, self._job.constants))):
                raise BuildFailed(f"\n{errors}", f"{errors}\n")
        command = shlex.join(["nvcc", *self._flags, "-c", _UNIT])
        return Build(library, unit, command, self._log(), bindings.exports(found, left_out))

    def _compile(self, unit: str) -> Path:
        folder, seconds = self._folder, watchdog.time_limit()
        # torch would write it in the locale's encoding.
        (folder / _UNIT).write_text(unit, encoding="utf-8", errors="replace")
        # torch renames a module whose name it has seen, and skips one whose text it has seen.
        name = f"vortex_{uuid.uuid4().hex}"
        library = folder / f"{name}.so"
        with (
            torch_settings.applied(folder.parent) as cpp_extension,
            watchdog.watching(folder, seconds) as expired,
        ):
            try:
                cpp_extension.load_inline(
                    name,
                    cpp_sources="",
                    cuda_sources=f'#include "{_UNIT}"  // {name}',
                    extra_cuda_cflags=[
                        *self._flags,
                        "--keep",
                        "--objdir-as-tempdir",
                        f"2>{_LOG}",  # torch drops the output of a build that succeeds.
                    ],
                    extra_ldflags=[
                        *("-Wl,--no-undefined", "-L.", "-lcudart", f"-o {library.name}"),
                        "#",  # Drops the rest of torch's command, which links libtorch.
                    ],
                    build_directory=str(folder),
                    is_python_module=False,
                    no_implicit_headers=True,
                )
            except (RuntimeError, OSError, UnicodeError) as error:
                # torch ends by loading the library. That may fail, and nothing here depends on it.
                if not (isinstance(error, OSError) and library.exists()):
                    log = self._log()
                    summary = diagnostics.summary(log, str(error), folder)
                    if expired.is_set():
                        summary = f"stopped after {seconds:g} s. Raise {watchdog.SETTING} for more."
                    raise BuildFailed(summary, f"{log}\n{error}\n") from None
        return library

    def _preprocessed(self, path: Path) -> Preprocessed:
        def is_users(file: str) -> bool:
            place = file.removeprefix(f"{self._folder}/").removeprefix("./").partition("/")[0]
            return place in (*self._aliases, COPIES) and place != self._our_headers

        return Preprocessed(path.read_text(encoding="utf-8", errors="replace"), is_users)

    def _log(self) -> str:
        try:
            return self._renamed((self._folder / _LOG).read_text("utf-8", "replace"))
        except OSError:
            return ""

    def _renamed(self, text: str) -> str:
        """With the file names that the user knows."""
        names = {f"{alias}/": f"{path}/" for alias, path in self._aliases.items()}
        names |= {f"{start}/{COPIES}/": "/" for start in (self._folder, ".")}
        names |= {TEMPLATE_ALIAS: self._job.snapshot.template.name}
        return re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], text)
