"""torch's `scaled_dot_product_attention`, on our kernels."""

from vortex_kernels.integrations.sdpa.api import route, sdpa
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.integrations.sdpa.override import override_sdpa

__all__ = ["SdpaCall", "override_sdpa", "route", "sdpa"]
