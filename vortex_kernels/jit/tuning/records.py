"""Tuning results on disk, in `<cache>/tuning/<GPU model>.json`.

A writer takes a lock, reads the file again, and replaces it by one rename. Readers take no lock.
"""

from __future__ import annotations

import functools
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.jit.cache import entries
from vortex_kernels.jit.tuning.results import Tuning, from_record, to_record

FORMAT = "vortex_kernels.tuning"
VERSION = 1

# Those that could not be written still serve this process.
_unsaved: dict[Path, dict[str, Any]] = {}


class _Damaged(Exception):
    pass


class _Newer(Exception):
    pass


def gpu_model(device: torch.device | None) -> str:
    return "CPU" if device is None else torch.cuda.get_device_name(device)


def known_gpus() -> list[str]:
    """Names that lead to the files that are there."""
    return sorted(path.stem for path in _folder().glob("*.json"))


def keys(gpu: str) -> list[str]:
    return list(_records(_file(gpu)))


def recall(gpu: str, key: str) -> Tuning | None:
    return from_record(_records(_file(gpu)).get(key), gpu)


def remember(key: str, tuning: Tuning) -> None:
    path, record = _file(tuning.gpu), to_record(tuning)
    try:
        entries.cache_root().parent.mkdir(parents=True, exist_ok=True)
        for level in (path.parents[1], path.parent):
            level.mkdir(mode=entries.FOLDER_MODE, exist_ok=True)
        with entries.lock(path.with_suffix(".lock")):
            try:
                results = _read(path)
            except _Damaged:
                results = {}
                kept = path.replace(path.with_suffix(f".damaged-{path.stat().st_mtime_ns}"))
                _warn(f"{path} was damaged, and has been moved to {kept.name}")
            document = {"format": FORMAT, "version": VERSION, "gpu": tuning.gpu}
            _replace(path, json.dumps(document | {"results": results | {key: record}}, indent=1))
        _unsaved.get(path, {}).pop(key, None)
    except (OSError, _Newer) as error:
        _unsaved.setdefault(path, {})[key] = record
        _warn(f"this tuning result lasts only as long as the process: {error}")


def _folder() -> Path:
    return entries.cache_root() / "tuning"


def _file(gpu: str) -> Path:
    return _folder() / f"{re.sub('[^A-Za-z0-9]+', '-', gpu).strip('-')}.json"


def _records(path: Path) -> dict[str, Any]:
    try:
        status = path.stat()
        saved = _read_once(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError:
        saved = {}
    return saved | _unsaved[path] if path in _unsaved else saved


@functools.lru_cache(maxsize=8)
def _read_once(path: Path, stamp: object) -> dict[str, Any]:
    try:
        return _read(path)
    except (_Damaged, _Newer) as error:
        _warn(f"tuning results are ignored: {error}")
        return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] == FORMAT and document["version"] > VERSION:
            raise _Newer(f"{path} is of version {document['version']}; upgrade vortex_kernels")
        if (document["format"], document["version"]) == (FORMAT, VERSION):
            return {**document["results"]}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        pass
    raise _Damaged(f"{path} is damaged")


def _replace(path: Path, text: str) -> None:
    staging = path.with_suffix(".staging")  # The lock makes it ours.
    try:
        with staging.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        staging.chmod(entries.file_mode(path.parent))
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
