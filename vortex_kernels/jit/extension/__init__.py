"""torch's `load_inline`, on our cache and with lean headers."""

from vortex_kernels.jit.extension.api import load_inline, override_load_inline

__all__ = ["load_inline", "override_load_inline"]
