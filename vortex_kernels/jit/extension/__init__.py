"""torch's `load` and `load_inline`, on our cache and with lean headers."""

from vortex_kernels.jit.extension.api import load, load_inline, override_load_inline

__all__ = ["load", "load_inline", "override_load_inline"]
