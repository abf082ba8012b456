"""Lists what the cache holds, and removes it. Whatever else lies there is left alone."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vortex_kernels.jit.build.source import KEPT_SUFFIX
from vortex_kernels.jit.cache import entries

_SLOT = re.compile(r"(?P<name>.+)-(?P<key>[0-9a-f]{24})")


@dataclass(frozen=True)
class Item:
    """One key's folder. `files` are the ones in it that a build wrote, apart from the lock."""

    folder: Path
    arch: str
    name: str
    key: str
    compilers: tuple[str, ...]
    files: tuple[Path, ...]
    size: int
    last_used: float


def items(root: Path) -> list[Item]:
    """The least recently used first."""
    found = []
    for arch in _folders(root / f"v{entries.FORMAT}", "sm_"):
        for folder in _folders(arch):
            with contextlib.suppress(FileNotFoundError):  # Another process is removing it.
                if item := _read(folder):
                    found.append(item)
    return sorted(found, key=lambda item: item.last_used)


def surplus(held: Sequence[Item], max_size: float, used_since: float) -> list[Item]:
    """What must go, of `held` in the order of `items`, to meet both limits."""
    total, going = sum(item.size for item in held), []
    for item in held:
        if total > max_size or item.last_used < used_since:
            going.append(item)
            total -= item.size
    return going


def remove(item: Item) -> bool:
    """Returns False, with nothing removed, while it is being built.

    A process that has loaded the library keeps it, and one that is about to builds it again.
    """
    lock = item.folder / entries.LOCK
    try:
        with entries.lock(lock).acquire(timeout=0):
            # An entry without its manifest is never used, so none is seen half removed.
            for file in sorted(item.files, key=lambda file: file.name != entries.MANIFEST):
                file.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)
            for folder in (*_entries(item.folder), item.folder):
                with contextlib.suppress(OSError):  # It holds something else.
                    folder.rmdir()
    except TimeoutError:
        return False
    except FileNotFoundError:
        pass
    return True


def _read(folder: Path) -> Item | None:
    if not (slot := _SLOT.fullmatch(folder.name)):
        return None
    builds = list(_entries(folder))
    candidates = [entry / name for entry in builds for name in entries.ENTRY_FILES]
    candidates += [path for entry in builds for path in entry.glob(f"*{KEPT_SUFFIX}")]
    files = {
        path: status
        for path in (folder / entries.FAILURE_LOG, *candidates)
        if os.path.lexists(path) and stat.S_ISREG((status := path.lstat()).st_mode)
    }
    if not files and not (folder / entries.LOCK).exists():
        return None
    # A load writes nothing, but it reads the library.
    reads = [status.st_atime for path, status in files.items() if path.suffix in (".so", ".o")]
    writes = [status.st_mtime for status in files.values()] or [folder.stat().st_mtime]
    return Item(
        folder=folder,
        arch=folder.parent.name,
        name=slot["name"],
        key=slot["key"],
        compilers=tuple(e.name for e in builds if e.name.startswith(entries.ENTRY_PREFIX)),
        files=tuple(files),
        size=sum(status.st_size for status in files.values()),
        last_used=max(reads + writes),
    )


def _entries(slot: Path) -> Iterator[Path]:
    return _folders(slot, (entries.ENTRY_PREFIX, entries.STAGING_PREFIX))


def _folders(parent: Path, prefix: str | tuple[str, ...] = "") -> Iterator[Path]:
    """Never through a link, which could lead out of the cache."""
    try:
        children = sorted(parent.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        children = []
    return (c for c in children if c.name.startswith(prefix) and c.is_dir() and not c.is_symlink())
