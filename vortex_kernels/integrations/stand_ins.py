"""`override_flash_attn`, and the functions that the stand-in modules hold."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from vortex_kernels.integrations.sdpa import scopes
from vortex_kernels.startup.vortex_stand_ins import VERSIONS, Finder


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


def names_of(adapter: ModuleType) -> dict[str, Any]:
    """Returns an adapter's public names, with attention's functions counted in open reports."""
    found = {name: getattr(adapter, name) for name in adapter.__all__}
    return {k: _counted(x) if "attn" in k and "backward" not in k else x for k, x in found.items()}


@functools.cache
def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    kernel = "int8" if function.__name__.startswith("sage") else "exact"
    reason = f"called as {function.__name__}"

    @functools.wraps(function)
    def counted(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        out = result[0] if isinstance(result, tuple) else result
        scopes.count(kernel if out.is_cuda else "reference", reason)
        return result

    counted.__module__ = "sageattention" if kernel == "int8" else "flash_attn.flash_attn_interface"
    return counted


def _is_ours(module: object) -> bool:
    return hasattr(getattr(module, "__loader__", None), "stands_in")
