"""The functions that the stand-ins for `flash_attn` and `sageattention` hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vortex_kernels.integrations.sdpa import scopes


def names_of(adapter: ModuleType) -> dict[str, Any]:
    """Returns an adapter's public names, with attention's functions counted in open reports."""
    found = {name: getattr(adapter, name) for name in adapter.__all__}
    return {
        k: _counted(x, k) if "attn" in k and "backward" not in k else x for k, x in found.items()
    }


@functools.cache
def _counted(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    kernel = "int8" if name.startswith("sage") else "exact"
    reason = f"called as {name}"

    @functools.wraps(function)
    def counted(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        out = result[0] if isinstance(result, tuple) else result
        scopes.count(kernel if out.is_cuda else "reference", reason)
        return result

    counted.__module__ = "sageattention" if kernel == "int8" else "flash_attn.flash_attn_interface"
    return counted
