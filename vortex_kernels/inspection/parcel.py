"""Saves a function and its inputs for another process, with the kernels that it calls."""

from __future__ import annotations

import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.extension import api as extensions


def save(contents: object, path: Path) -> None:
    """Saves what `load` reads. Tensors keep their strides, and those that share memory still do."""
    if importlib.util.find_spec("cloudpickle") is None:
        raise UnsupportedInput(
            "sending a function to another process needs cloudpickle. "
            "Run `pip install cloudpickle` (the `inspect` extra)."
        )
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            return _recipe(value) or super().reducer_override(value)

    module: Any = types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    # Libraries of operators are reached by name, so no reference to them is in the contents.
    libraries = [extensions.recipe(x) for key, x in extensions.made.items() if type(key) is str]
    torch.save(libraries, path.with_suffix(".libraries"))
    try:
        torch.save(contents, path, pickle_module=module, pickle_protocol=4)
    except Exception as error:
        raise UnsupportedInput(f"the function or an input cannot be sent: {error}") from error


def load(path: Path) -> Any:
    for make, arguments in torch.load(path.with_suffix(".libraries"), weights_only=False):
        make(*arguments)
    return torch.load(path, weights_only=False)


def _recipe(value: Any) -> tuple[Any, ...] | None:
    """Returns how to make a compiled extension or one of its functions again, or None."""
    if isinstance(value, types.ModuleType):
        if request := extensions.made.get(value):
            return extensions.recipe(request)
        file = str(vars(value).get("__file__"))
        if file.endswith(".so") and _was_built_by_torch(file):
            return _import, (value.__name__, file)
    elif isinstance(value, types.BuiltinFunctionType):
        name, module = value.__name__, sys.modules.get(value.__module__)
        if getattr(module, name, None) is value and _recipe(module):
            return getattr, (module, name)
    return None


def _was_built_by_torch(library: str) -> bool:
    return Path(library).with_name("build.ninja").exists()


def _import(name: str, file: str) -> types.ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
