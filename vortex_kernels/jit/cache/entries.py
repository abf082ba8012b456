"""Cache entries on disk: where they lie, how they are checked, and how they are published.

    <root>/v1/<arch>/<name>-<key>/nvcc-<version>/{module.so, manifest.json, source.cu, ...}

An entry appears whole, by one rename, or not at all.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs

from vortex_kernels.errors import CompileError

if TYPE_CHECKING:
    import filelock

FORMAT = 1
LIBRARY = "module.so"
OBJECT = "unit.o"  # An entry for one file of an extension has this in place of a library.
REPORT = "ptxas.txt"
MANIFEST = "manifest.json"
SOURCE = "source.cu"
COMMAND = "command.txt"
ENTRY_FILES = (LIBRARY, OBJECT, REPORT, MANIFEST, SOURCE, COMMAND)
ENTRY_PREFIX = "nvcc-"
STAGING_PREFIX = ".staging-"
# These two lie beside the entries.
LOCK = "build.lock"
FAILURE_LOG = "failure.log"

# What loading reads from the manifest of a template, and from that of an extension.
_LOADED_FIELDS = {"libraries", "entry_points", "left_out"}, {"libraries", "headers"}

# The umask decides whether the group may write. Other users never may.
FOLDER_MODE = 0o775

_T = TypeVar("_T")


def cache_root() -> Path:
    chosen = os.environ.get("VORTEX_CACHE_DIR") or platformdirs.user_cache_dir("vortex_kernels")
    return Path(chosen).expanduser().absolute()


def libraries(root: Path) -> list[Path]:
    return sorted(root.glob(f"v{FORMAT}/*/*/{ENTRY_PREFIX}*/{LIBRARY}"))


def read_manifest(library: Path) -> Any:
    return json.loads(_retrying(library.with_name(MANIFEST).read_bytes))


def file_mode(folder: Path) -> int:
    """A file in the cache is as open as its folder."""
    return folder.stat().st_mode & 0o664


def lock(path: Path) -> filelock.BaseFileLock:
    import filelock  # It brings asyncio with it, which a warm load need not pay for.

    return filelock.FileLock(path, mode=file_mode(path.parent))


def refuse_if_world_writable(path: Path) -> None:
    try:
        mode = path.stat().st_mode
    except OSError:
        return
    if mode & stat.S_IWOTH:
        raise CompileError(
            f"any user can write to {path}, and the binaries in the cache are executed. "
            "Remove that permission with `chmod o-w`, or set VORTEX_CACHE_DIR to a private folder."
        )


class Slot:
    """The folder for one key. It holds an entry for each compiler version that has built it."""

    def __init__(self, root: Path, arch: str, name: str, key: str, product: str = LIBRARY) -> None:
        self.root, self.key, self._product = root, key, product
        self.folder = root / f"v{FORMAT}" / arch / f"{name}-{key[:24]}"
        self._levels = (root, self.folder.parents[1], self.folder.parent, self.folder)
        for level in self._levels:
            refuse_if_world_writable(level)

    def create(self) -> None:
        self._levels[0].parent.mkdir(parents=True, exist_ok=True)
        for level in self._levels:
            level.mkdir(mode=FOLDER_MODE, exist_ok=True)

    def entry(self, compiler: str) -> Path:
        return self.folder / f"{ENTRY_PREFIX}{compiler}"

    def find(self, **wanted: object) -> Path | None:
        """The library of an intact entry whose manifest has the `wanted` values."""
        try:
            entries = _retrying(lambda: sorted(self.folder.glob(f"{ENTRY_PREFIX}*"), reverse=True))
        except OSError:
            return None
        expected = {"format": FORMAT, "key": self.key, **wanted}
        return next((x for e in entries if _is_intact(x := e / self._product, expected)), None)

    def publish(
        self,
        library: Path,
        compiler: str,
        fingerprint: str | None,
        notes: Mapping[str, str],
        exports: Mapping[str, object],
    ) -> Path:
        """Stores a copy of `library`, with `notes` as text files. The caller holds the lock."""
        remove_all(self.folder.glob(f"{STAGING_PREFIX}*"))
        entry, binary = self.entry(compiler), library.read_bytes()
        manifest = {
            "format": FORMAT,
            "key": self.key,
            "compiler": compiler,
            "compiler_fingerprint": fingerprint,
            "sha256": hashlib.sha256(binary).hexdigest(),
            **exports,
        }
        texts = {**notes, MANIFEST: json.dumps(manifest, indent=2) + "\n"}
        files = {name: text.encode("utf-8", "replace") for name, text in texts.items()}
        staging = self.folder / f"{STAGING_PREFIX}{uuid.uuid4().hex}"
        try:
            staging.mkdir(mode=FOLDER_MODE)
            for name, data in {**files, self._product: binary}.items():
                (staging / name).write_bytes(data)
                (staging / name).chmod(file_mode(staging))
            if os.path.lexists(entry):
                _retrying(lambda: os.rename(entry, f"{staging}-damaged"))
            _retrying(lambda: os.rename(staging, entry))
        finally:
            remove_all(self.folder.glob(f"{STAGING_PREFIX}*"))
        return entry / self._product


def remove_all(folders: Iterable[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _is_intact(product: Path, expected: Mapping[str, object]) -> bool:
    entry = product.parent
    try:
        manifest = read_manifest(product)
        if not isinstance(manifest, dict) or any(manifest.get(k) != v for k, v in expected.items()):
            return False
        if not any(manifest.keys() >= fields for fields in _LOADED_FIELDS):
            return False
        binary = _retrying(product.read_bytes)
        _retrying((entry / REPORT).stat)
    except (OSError, ValueError):
        return False
    refuse_if_world_writable(entry)
    refuse_if_world_writable(product)
    return hashlib.sha256(binary).hexdigest() == manifest.get("sha256")


def _retrying(action: Callable[[], _T]) -> _T:
    """Rides out the stale handles that NFS returns while another machine renames an entry."""
    for pause in (0.01, 0.1, 0.5):
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause)
    return action()
