"""Points torch's `load_inline` at our tools while any thread is building.

torch takes them from process-wide state. Every build wants the same values, so builds can overlap,
and the last one out puts back what was there.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import shlex
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vortex_kernels.jit.build import toolchain

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_builds = 0


@contextlib.contextmanager
def applied(temporary_root: Path) -> Iterator[Any]:
    """Yields `torch.utils.cpp_extension`. Each build has a link named `toolkit` in its folder."""
    global _builds
    try:
        with _lock:
            _builds += 1
            cpp_extension = import_cpp_extension()
            if _builds == 1:
                _apply(cpp_extension, temporary_root)
        yield cpp_extension
    finally:
        with _lock:
            _builds -= 1
            if _builds == 0:
                _undo.close()


def _apply(cpp_extension: Any, temporary_root: Path) -> None:
    path = os.environ.get("PATH", os.defpath)
    variables: dict[str, str | None] = {
        "PATH": f"{path}:{toolchain.find_ninja().parent}",
        "PYTORCH_NVCC": None,
        # sccache cannot run nvcc through a relative path, and our own cache comes first anyway.
        "TORCH_NO_COMPILER_WRAPPER": "1",
        # Each build starts from an empty folder, and links nothing of torch's.
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
    }
    for name, command in toolchain.host_commands().items():
        if name in os.environ:
            line = shlex.join(command)
            variables[name] = line if line == command[0] else _script(line, name, temporary_root)
    _undo.callback(setattr, cpp_extension, "CUDA_HOME", cpp_extension.CUDA_HOME)
    cpp_extension.CUDA_HOME = "toolkit"
    for name, value in variables.items():
        _undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)


def _script(command: str, variable: str, temporary_root: Path) -> str:
    """A script that runs `command`. torch and nvcc take a compiler's name to be one plain word."""
    root = temporary_root if shlex.quote(str(temporary_root)) == str(temporary_root) else "/tmp"
    folder = _undo.enter_context(tempfile.TemporaryDirectory(prefix="vortex-build-", dir=root))
    script = Path(folder, "g++" if variable == "CXX" else "gcc")
    script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
    script.chmod(0o700)
    return str(script)


def import_cpp_extension() -> Any:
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
