"""torch's `scaled_dot_product_attention`, on our kernels."""

from vortex_kernels.integrations.sdpa.api import attend, sdpa
from vortex_kernels.integrations.sdpa.call import Call
from vortex_kernels.integrations.sdpa.override import override_sdpa

__all__ = ["Call", "attend", "override_sdpa", "sdpa"]
