"""Makes a Python module of a built extension, and registers its operators."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import threading
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from vortex_kernels.errors import CompileError
from vortex_kernels.jit import dlpack
from vortex_kernels.jit.build import libraries
from vortex_kernels.jit.cache import entries
from vortex_kernels.jit.extension import operators
from vortex_kernels.jit.extension.function import Function, Native, Parameters
from vortex_kernels.jit.extension.operators import Block, NeedsTorchsHeaders

_lock = threading.RLock()
_modules: dict[str, ModuleType] = {}  # Each is under its key, as are the blocks of a lean binary.
_blocks: dict[str, list[Block]] = {}


def load(name: str, library: Path, is_python_module: bool, remake: Any) -> ModuleType | str:
    """Returns what torch's loaders do. Loading the same code twice gives the same module.

    `remake` goes to the module's functions, to be pickled.
    """
    with _lock:
        try:
            manifest = entries.read_manifest(library)
            key, is_lean = manifest["key"], manifest["headers"] == "lean"
            if is_lean:
                dlpack.exchange_table()  # It may refuse, and native code could not pass that on.
            if key not in _blocks:
                libraries.load(manifest["libraries"])
                _blocks[key] = (
                    _open_lean(library) if is_lean else _open(name, library, is_python_module)
                )
            if is_python_module and key not in _modules:
                module = (
                    _lean_module(name, _blocks[key]) if is_lean else _module(name, key, library)
                )
                module.__name__, module.__spec__ = name, None
                for function in vars(module).values():
                    if isinstance(function, Function):
                        function.__module__, function.key, function.remake = name, key, remake
                _modules[key] = module
        except (OSError, ImportError) as error:
            raise CompileError(f"could not load {name}: {error.__cause__ or error}") from error
        # An edit that was undone gives the operators their earlier code again.
        if listed := [block for block in _blocks[key] if block.kind != "MODULE"]:
            operators.register(name, listed)
        if not is_python_module:
            return str(library)
        _modules[key].__file__ = str(library)
        return _modules[key]


def _open_lean(library: Path) -> list[Block]:
    blocks = ctypes.PyDLL(str(library)).vortex_blocks
    blocks.restype = ctypes.py_object
    return [Block(*block) for block in blocks()]


def _open(name: str, library: Path, is_python_module: bool) -> list[Block]:
    """Opens a binary with torch's headers, which registers its operators itself."""
    operators.refuse_a_clash(name, library)
    if is_python_module:
        ctypes.CDLL(str(library))
    else:
        torch.ops.load_library(str(library))
    return []


def _lean_module(name: str, blocks: list[Block]) -> ModuleType:
    own = [block for block in blocks if (block.kind, block.name) == ("MODULE", name)]
    if not own:
        raise ImportError(f"its sources have no PYBIND11_MODULE named {name}")
    module = ModuleType(name)
    for record in own[0].records:
        if isinstance(record, str):
            module.__doc__ = record
            continue
        function, native, extras = record[0], Native(*record[1]), record[2:]
        declared = [extra for extra in extras if isinstance(extra, tuple)]
        if function in vars(module) or len(declared) not in (0, native.count):
            raise NeedsTorchsHeaders(f"the overloads of {function}")
        # No keyword can have the name of a parameter that the source did not name.
        names = [x[0] for x in declared] or [f"#{at + 1}" for at in range(native.count)]
        parameters = Parameters(names, dict(x for x in declared if len(x) == 2))
        doc = next((extra for extra in extras if isinstance(extra, str)), None)
        setattr(module, function, Function(function, native, doc, parameters))
    return module


def _module(name: str, key: str, library: Path) -> ModuleType:
    unique = f"vortex_{key[:24]}.{name}"  # pybind11 would hand back any earlier one of that name.
    loader = importlib.machinery.ExtensionFileLoader(unique, str(library))
    spec = importlib.machinery.ModuleSpec(unique, loader, origin=str(library))
    loader.exec_module(module := importlib.util.module_from_spec(spec))
    for attribute, value in vars(module).items():
        if isinstance(value, BuiltinFunctionType):
            setattr(module, attribute, Function(attribute, value, value.__doc__))
    return module
