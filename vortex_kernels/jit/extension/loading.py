"""Makes a Python module of a built extension."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import threading
from pathlib import Path
from types import ModuleType

import torch

from vortex_kernels.errors import CompileError
from vortex_kernels.jit import dlpack
from vortex_kernels.jit.build import libraries
from vortex_kernels.jit.cache import entries

_lock = threading.RLock()
_loaded: dict[tuple[Path, bool], ModuleType | str] = {}


def load(name: str, library: Path, is_python_module: bool) -> ModuleType | str:
    """As torch's `load_inline` returns it. Loading a library twice gives the same module."""
    with _lock:
        if (library, is_python_module) not in _loaded:
            try:
                _loaded[library, is_python_module] = _load(name, library, is_python_module)
            except (OSError, ImportError) as error:
                raise CompileError(f"could not load {name}: {error.__cause__ or error}") from error
        return _loaded[library, is_python_module]


def _load(name: str, library: Path, is_python_module: bool) -> ModuleType | str:
    manifest = entries.read_manifest(library)
    libraries.load(manifest["libraries"])
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    if manifest["headers"] == "torch":
        # pybind11 would hand back any earlier module of the same name.
        unique = f"vortex_{manifest['key'][:24]}.{name}"
        loader = importlib.machinery.ExtensionFileLoader(unique, str(library))
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec(unique, loader, origin=str(library))
        )
        loader.exec_module(module)
    else:
        dlpack.exchange_table()  # It may refuse, and native code could not pass that on.
        functions = ctypes.PyDLL(str(library)).vortex_functions
        functions.restype = ctypes.py_object
        module = ModuleType(name)
        for function in functions():
            function.__module__ = name
            setattr(module, function.__name__, function)
    module.__name__, module.__file__, module.__spec__ = name, str(library), None
    return module
