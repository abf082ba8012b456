"""The route that a call takes, and what it should give."""

import torch
import torch.nn.functional as F

import vortex_kernels as vk


def routed(*arguments, precision="exact", **keywords):
    """The result, and the one `(kernel, reason)` that it took."""
    with vk.override_sdpa(precision) as report:
        out = F.scaled_dot_product_attention(*arguments, **keywords)
    (route,) = report.calls
    return out, route


def in_float64(q, k, v, mask=None, **keywords):
    mask = mask if mask is None or mask.dtype == torch.bool else mask.double()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, **keywords)
