"""Drives `load_inline` in a private folder, and explains its failures.

torch writes flags into a shell command unquoted, so no path of the user's goes into one: the
toolkit and the copied headers are reached through links with fixed, relative names.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import re
import shlex
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vortex_kernels.jit.build import watchdog
from vortex_kernels.jit.build.source import TEMPLATE_ALIAS, Snapshot
from vortex_kernels.jit.build.toolchain import Toolkit, find_host_compiler, find_ninja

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
_LOG = "nvcc.log"
_DIAGNOSTIC_LINES = 16


@dataclass(frozen=True)
class Job:
    """Everything that decides what a binary holds."""

    name: str
    shown_as: str
    snapshot: Snapshot
    unit: str
    arch: str
    user_flags: tuple[str, ...]

    @property
    def flags(self) -> list[str]:
        target = f"-gencode=arch={self.arch.replace('sm', 'compute')},code={self.arch}"
        return [target, *_NVCC_FLAGS, *self.user_flags]


@dataclass(frozen=True)
class Build:
    """A finished build, still in its private folder."""

    library: Path
    command: str
    report: str


class BuildFailed(Exception):
    """`summary` is for the user's eyes, `output` is everything that the tools printed."""

    def __init__(self, summary: str, output: str) -> None:
        super().__init__(summary)
        self.summary = summary
        self.output = output


def run(job: Job, toolkit: Toolkit, folder: Path) -> Build:
    """Compiles `job` in `folder`, which is empty."""
    find_host_compiler()
    ninja = find_ninja()
    aliases = _lay_out(job.snapshot, toolkit, folder)
    flags = [*job.flags, "-Xcompiler=-iquote,from_template"]
    flags += [f"-I{alias}" for alias in aliases if alias != "from_template"]
    # torch renames a module whose name it has seen, and skips one whose text it has seen.
    name = f"vortex_{uuid.uuid4().hex}"
    library = folder / f"{name}.so"

    seconds = watchdog.time_limit()
    with (
        _torch_settings.applied(ninja) as cpp_extension,
        watchdog.watching(folder, seconds) as expired,
    ):
        try:
            cpp_extension.load_inline(
                name,
                cpp_sources="",
                cuda_sources=job.unit,
                extra_cuda_cflags=[
                    *flags,
                    "--objdir-as-tempdir",
                    f"2>{_LOG}",  # torch drops the output of a build that succeeds.
                ],
                # The shell comment drops the rest of torch's command, which links libtorch.
                extra_ldflags=["-Wl,--no-undefined", "-L.", "-lcudart", f"-o {library.name}", "#"],
                build_directory=str(folder),
                is_python_module=False,
                no_implicit_headers=True,
            )
        except (RuntimeError, OSError, UnicodeError) as error:
            # torch ends by loading the library. That may fail, and nothing here depends on it.
            if not (isinstance(error, OSError) and library.exists()):
                log = _log(job, folder, aliases)
                summary = _summary(log, str(error))
                if expired.is_set():
                    summary = f"stopped after {seconds:g} s. Raise {watchdog.SETTING} for more."
                raise BuildFailed(summary, f"{log}\n{error}\n") from None
    command = shlex.join(["nvcc", *flags, "-c", "source.cu"])
    return Build(library, command, _log(job, folder, aliases))


def _lay_out(snapshot: Snapshot, toolkit: Toolkit, folder: Path) -> dict[str, Path]:
    """Copies the headers into `folder`, and returns the user's folder behind each link."""
    (folder / "toolkit").symlink_to(toolkit.home)
    (folder / "libcudart.so").symlink_to(toolkit.cudart())
    for header, text in snapshot.headers.items():
        copy = folder / "copies" / header.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
    aliases = {"from_template": snapshot.folder}
    aliases |= {f"from_include_{i}": path for i, path in enumerate(snapshot.include_dirs)}
    for alias, path in aliases.items():
        copies = Path("copies", str(path).lstrip("/"))
        (folder / copies).mkdir(parents=True, exist_ok=True)
        (folder / alias).symlink_to(copies)
    return aliases


def _log(job: Job, folder: Path, aliases: dict[str, Path]) -> str:
    """What nvcc printed, under the file names that the user knows."""
    try:
        text = (folder / _LOG).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
    names = {f"{alias}/": f"{path}/" for alias, path in aliases.items()}
    names[TEMPLATE_ALIAS] = job.shown_as
    return re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], text)


def _summary(log: str, driver_output: str) -> str:
    everything = f"{log}\n{driver_output}"
    if re.search("No space left on device|Disk quota exceeded", everything):
        return "the disk that holds the temporary folder is full. Free some space, or set TMPDIR."
    killed = r"^Killed|signal 9\b|Killed signal|code=137\]|[Oo]ut of memory|std::bad_alloc"
    if re.search(killed, everything, re.MULTILINE):
        return (
            "the compiler was killed, most likely for lack of memory. "
            "Free some memory, or run fewer builds at once."
        )
    problem = re.compile(r"\berror\b|\bfatal\b|undefined reference")
    for output in (log, driver_output.partition("\n")[2]):
        lines = [line for line in output.splitlines() if line.strip() and "ptxas info" not in line]
        for at, line in enumerate(lines):
            if problem.search(line):
                return "\n" + "\n".join(lines[at : at + _DIAGNOSTIC_LINES])
    return "\n" + "\n".join(everything.strip().splitlines()[-_DIAGNOSTIC_LINES:])


class _TorchSettings:
    """Points torch at the `toolkit` link and at ninja while any thread is building.

    torch takes both from process-wide state. Every build wants the same values, so builds can
    overlap, and the last one out puts back what was there.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builds = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self, ninja: Path) -> Iterator[Any]:
        """Yields `torch.utils.cpp_extension`."""
        with self._lock:
            cpp_extension = _import_cpp_extension()
            if self._builds == 0:
                self._apply(cpp_extension, ninja)
            self._builds += 1
        try:
            yield cpp_extension
        finally:
            with self._lock:
                self._builds -= 1
                if self._builds == 0:
                    self._undo.close()

    def _apply(self, cpp_extension: Any, ninja: Path) -> None:
        self._undo.callback(setattr, cpp_extension, "CUDA_HOME", cpp_extension.CUDA_HOME)
        cpp_extension.CUDA_HOME = "toolkit"
        path = os.environ.get("PATH", os.defpath)
        for name, value in {"PATH": f"{path}:{ninja.parent}", "PYTORCH_NVCC": None}.items():
            self._undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)


def _import_cpp_extension() -> Any:
    """It is slow to import, and a warm load has no use for it.

    With no GPU, the import warns about torch's guess at CUDA_HOME, which is not the one used here.
    """
    logger = logging.getLogger("torch.utils.cpp_extension")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return importlib.import_module(logger.name)
    finally:
        logger.disabled = was_disabled


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


_torch_settings = _TorchSettings()
