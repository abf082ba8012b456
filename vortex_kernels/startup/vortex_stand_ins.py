"""`override_flash_attn`, and its finder of the modules of `flash_attn` and `sageattention`."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VERSIONS = {"flash_attn": "2.8.3", "sageattention": "2.2.0"}  # Those that the adapters follow.

# Each of their modules has the public names of these, under `vortex_kernels.integrations`.
_CONTENTS = {
    "flash_attn": ["flash_attn"],
    "flash_attn.flash_attn_interface": ["flash_attn", "flash_attn.passes"],
    "flash_attn.bert_padding": ["flash_attn.padding"],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": ["flash_attn.rotary"],
    "flash_attn.ops": [],
    "flash_attn.ops.triton": [],
    "flash_attn.ops.triton.rotary": ["flash_attn.rotary"],
    "sageattention": ["sageattention"],
    "sageattention.core": ["sageattention"],
}


@contextlib.contextmanager
def override_flash_attn() -> Iterator[None]:
    """Makes `flash_attn` and `sageattention` import as our adapters, until the block ends.

    It holds in all threads of this process. Enter it before importing a library that looks for
    those packages, since most look only once. What was imported in the block keeps working.
    """
    real = [name for name in VERSIONS if name in sys.modules and not _is_ours(sys.modules[name])]
    for name in real:
        message = f"{name} is already imported, so vortex_kernels does not stand in for it"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    finder: Any = Finder(VERSIONS.keys() - real)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if not any(hasattr(each, "stands_in") for each in sys.meta_path):
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in VERSIONS and _is_ours(module):
                    del sys.modules[name]


class Finder:
    """Answers imports and `importlib.metadata` for those packages, from `sys.meta_path`."""

    stands_in = True  # This file can be loaded under two names, so its class would not tell.

    def __init__(self, packages: Iterable[str] = VERSIONS) -> None:
        self.packages = tuple(packages)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (package := name.partition(".")[0]) not in self.packages:
            return None
        if name in _CONTENTS:  # `from package import lacking` then asks here too.
            return ModuleSpec(name, self, origin="vortex_kernels", is_package=True)  # type: ignore[arg-type]
        if sys._getframe(2).f_globals.get("__name__") == "importlib.util":  # It only asks.
            return None
        raise ModuleNotFoundError(f"vortex_kernels stands in for {package}, and has no {name}")

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from vortex_kernels.integrations import stand_ins

        for name in _CONTENTS[module.__name__]:
            ours = importlib.import_module(f"vortex_kernels.integrations.{name}")
            vars(module).update(stand_ins.names_of(ours))
        if module.__name__ in VERSIONS:
            vars(module)["__version__"] = VERSIONS[module.__name__]
            # The real packages import these themselves, so programs use them with no import.
            inner = "flash_attn_interface" if module.__name__ == "flash_attn" else "core"
            importlib.import_module(f"{module.__name__}.{inner}")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from importlib import metadata  # Whoever asks has paid for it.

        class Described(metadata.Distribution):
            def __init__(self, package: str) -> None:
                head = f"Metadata-Version: 2.1\nName: {package}\nVersion: {VERSIONS[package]}\n"
                summary = "Summary: The stand-in of vortex_kernels\n"
                self._texts = {"METADATA": head + summary, "top_level.txt": package}

            def read_text(self, filename: str) -> str | None:
                return self._texts.get(filename)

            def locate_file(self, path: Any) -> Any:
                return path

        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        return (Described(each) for each in self.packages if wanted in ("", each))


def _is_ours(module: object) -> bool:
    return hasattr(getattr(module, "__loader__", None), "stands_in")
