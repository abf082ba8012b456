"""Turns our overrides on, each when the script imports what it replaces.

`vortex-kernels run` puts this folder on PYTHONPATH, so the script's child processes read it too.
"""

import importlib
import importlib.util
import json
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_LOADER = "torch.utils.cpp_extension"


class _Watcher:
    """A finder that finds nothing new, and acts once torch and its loader have been imported."""

    def __init__(self, settings: "dict[str, Any]") -> None:
        self._settings = settings
        self._importing: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "vortex_kernels", _LOADER):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._run(name, execute, module)
        return spec

    def _run(self, name: str, execute: Any, module: Any) -> None:
        self._importing.add(name)
        try:
            execute(module)
            if self._importing == {name}:  # Otherwise torch or our package is only half there.
                from vortex_kernels.integrations import script

                script.start(self._settings)
        finally:
            self._importing.discard(name)


def _start(settings: "dict[str, Any]") -> None:
    if "flash_attn" in settings["overrides"]:
        sys.meta_path.insert(0, importlib.import_module("vortex_stand_ins").Finder())
    sys.meta_path.insert(0, _Watcher(settings))
    if importlib.util.find_spec("vortex_kernels") is None:  # It is a checkout, and not installed.
        sys.path.append(os.path.dirname(os.path.dirname(_HERE)))


if __name__ == "sitecustomize":
    _settings = json.loads(os.environ.get("VORTEX_RUN", "{}"))
    if _settings.get("prefix") == sys.prefix:  # Another environment has other packages.
        _start(_settings)
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    _ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):  # This file has hidden the user's own.
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, _ours)
