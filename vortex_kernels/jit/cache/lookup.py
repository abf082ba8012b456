"""Returns the library for a job: from the cache, or else by one build under a lock."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import functools
import hashlib
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from vortex_kernels.errors import CompileError
from vortex_kernels.jit.build import diagnostics, toolchain
from vortex_kernels.jit.build.folder import Build, BuildFailed, Folder
from vortex_kernels.jit.cache import entries
from vortex_kernels.log import logger

_BUILD_PREFIX = "vortex-build-"
_ABANDONED_AFTER_S = 24 * 3600
_TRIES = 3
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)

built: list[Path] = []
"""The libraries that this process has compiled."""

_stand_ins: dict[Path, tempfile.TemporaryDirectory[str]] = {}
_stand_ins_lock = threading.Lock()
_quiet = contextvars.ContextVar("quiet", default=False)


class Buildable(Protocol):
    """A template with its constants, or a call of `load_inline`. Its `str` is for messages."""

    @property
    def name(self) -> str: ...

    @property
    def arch(self) -> str: ...

    @property
    def root(self) -> Path | None:
        """The cache that holds it, if that is not the usual one."""

    @property
    def fallback(self) -> Buildable | None:
        """What `compile` may ask for in its place."""

    def key(self) -> str: ...

    def compile(self, folder: Folder) -> Build: ...


class BuildInstead(Exception):
    """Asks for a job's fallback. The job stays locked, so that others wait and do not try it."""

    def __init__(self, job: Buildable) -> None:
        self.job = job


def find(job: Buildable) -> Path | None:
    """The path of a checked binary for `job`, if there is one without a compile."""
    root, key = job.root or entries.cache_root(), job.key()
    roots = [root, Path(_stand_ins[root].name)] if root in _stand_ins else [root]
    slots = (entries.Slot(each, job.arch, job.name, key) for each in roots)
    return next(filter(None, map(_look_up, slots)), None) or _find_fallback(job)


def library_for(job: Buildable) -> Path:
    """The same, built if need be."""
    if library := find(job):
        return library
    root = job.root or entries.cache_root()
    slot_under = functools.partial(entries.Slot, arch=job.arch, name=job.name, key=job.key())
    if never_compile():
        raise CompileError(
            f"{job} is not in the cache at {root}, and VORTEX_NO_COMPILE is set. "
            "Build it beforehand, or unset the variable."
        )
    toolkit = toolchain.find_toolkit()

    def build() -> Path:
        own = slot_under(root)
        if not _can_write(own):
            own = slot_under(_stand_in_for(root))
            own.create()
        with _locked(own, job):
            try:
                found = own.find(compiler=toolkit.version) or _find_fallback(job)
                return found or _build(job, toolkit, own)
            except BuildInstead as instead:
                fallback = instead.job
            return library_for(fallback)

    try:
        for _ in range(_TRIES - 1):
            with contextlib.suppress(FileNotFoundError):  # A prune has just removed the folder.
                return build()
        return build()
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Try again"
        raise CompileError(
            f"could not store {job} in {root}: {error}. "
            f"{remedy}, or set VORTEX_CACHE_DIR to another folder."
        ) from error


def writable_root() -> Path:
    """The cache, or its private stand-in if it is read-only."""
    root = entries.cache_root()
    nearest = next(folder for folder in (root, *root.parents) if folder.exists())
    return root if os.access(nearest, os.W_OK) else _stand_in_for(root)


def environment(**variables: str) -> dict[str, str]:
    """Returns the environment for a child Python that has the same modules and the same cache."""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**os.environ, "PYTHONPATH": path, "VORTEX_CACHE_DIR": str(writable_root()), **variables}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Logs this thread's compiles at DEBUG, for a caller that shows progress itself."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def never_compile() -> bool:
    return os.environ.get("VORTEX_NO_COMPILE", "").lower() not in ("", "0", "false")


def _find_fallback(job: Buildable) -> Path | None:
    return find(job.fallback) if job.fallback else None


def _look_up(slot: entries.Slot) -> Path | None:
    """An entry from this machine's compiler or, where it has none, from any."""
    for nvcc in toolchain.candidates():
        fingerprint = toolchain.fingerprint(nvcc)
        if fingerprint and (library := slot.find(compiler_fingerprint=fingerprint)):
            return library
    if (any_library := slot.find()) is None:
        return None
    try:
        version = toolchain.find_toolkit().version
        toolchain.host_commands()
    except CompileError:
        return any_library
    return slot.find(compiler=version) or (any_library if never_compile() else None)


def _can_write(slot: entries.Slot) -> bool:
    try:
        slot.create()
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        return False
    return os.access(slot.folder, os.W_OK)


def _stand_in_for(root: Path) -> Path:
    """A private cache that lasts as long as the process."""
    with _stand_ins_lock:
        if root not in _stand_ins:
            _stand_ins[root] = tempfile.TemporaryDirectory(
                prefix="vortex-cache-", ignore_cleanup_errors=True
            )
            warnings.warn(
                f"the kernel cache {root} is read-only, so new kernels go to a temporary folder "
                "and are compiled again by each process. Set VORTEX_CACHE_DIR to keep them.",
                RuntimeWarning,
                stacklevel=2,
            )
        return Path(_stand_ins[root].name)


@contextlib.contextmanager
def _locked(slot: entries.Slot, job: Buildable) -> Iterator[None]:
    lock = entries.lock(slot.folder / entries.LOCK)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        _say(f"waiting for another build of {job} (lock: {lock.lock_file})")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(job: Buildable, toolkit: toolchain.Toolkit, slot: entries.Slot) -> Path:
    prefix = f"{_BUILD_PREFIX}{hashlib.sha256(bytes(slot.folder)).hexdigest()[:12]}-"
    entries.remove_all(_abandoned_builds(prefix))
    _say(f"compiling {job}")
    started = time.perf_counter()
    log = slot.folder / entries.FAILURE_LOG
    with tempfile.TemporaryDirectory(
        prefix=prefix, dir=_build_root(), ignore_cleanup_errors=True
    ) as folder:
        try:
            build, kept = _compile(job, toolkit, Path(folder), slot)
        except BuildFailed as failure:
            message = f"could not compile {job}: {failure.summary}"
            try:
                log.write_text(failure.output, encoding="utf-8", errors="replace")
            except OSError:
                raise CompileError(message) from None
            raise CompileError(f"{message}\nThe whole log is in {log}", log) from None
        notes = {
            entries.SOURCE: build.unit,
            entries.COMMAND: build.command,
            entries.REPORT: build.report,
            **kept,
        }
        fingerprint = toolchain.fingerprint(toolkit.nvcc)
        library = slot.publish(build.library, toolkit.version, fingerprint, notes, build.exports)
    log.unlink(missing_ok=True)
    built.append(library)
    logger.debug("compiled %s in %.1f s: %s", job, time.perf_counter() - started, library)
    if build.warnings:
        warnings.warn("\n".join([f"in {job.name}:", *build.warnings]), RuntimeWarning, stacklevel=1)
    return library


def _compile(
    job: Buildable, toolkit: toolchain.Toolkit, path: Path, slot: entries.Slot
) -> tuple[Build, dict[str, str]]:
    try:
        folder = Folder(path, toolkit, slot.root, slot.entry(toolkit.version))
        return job.compile(folder), folder.kept
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BuildFailed(diagnostics.FULL_DISK, str(error)) from None


def _build_root() -> Path:
    """The temporary folder, unless ninja or nvcc's shell would read part of its path as syntax."""
    usual = tempfile.gettempdir()
    return Path("/tmp" if set(usual) & set('$:|`"\\\n') else usual)


def _abandoned_builds(locked_prefix: str) -> Iterator[Path]:
    """Folders of killed builds: any for the key whose lock is held, and old ones for the rest."""
    for folder in _build_root().glob(f"{_BUILD_PREFIX}*"):
        try:
            status = folder.lstat()
        except OSError:
            continue
        old = time.time() - status.st_mtime > _ABANDONED_AFTER_S
        if status.st_uid == os.getuid() and (old or folder.name.startswith(locked_prefix)):
            yield folder


def _say(message: str) -> None:
    (logger.debug if _quiet.get() else logger.info)("%s", message)
