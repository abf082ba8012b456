"""Hands a call to torch in a form that keeps it off its slow paths."""

from __future__ import annotations

import torch
from torch.backends import cuda

from vortex_kernels import torch_private
from vortex_kernels.integrations.sdpa import scopes
from vortex_kernels.integrations.sdpa.call import SdpaCall
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import Request, Tensors

_BIAS_ALIGNMENT = 16  # torch's memory-efficient kernel needs rows at multiples of this.


def in_torch(call: SdpaCall) -> torch.Tensor:
    """Returns torch's result. Where GQA alone would send it to the math path, K and V are repeated.

    That path keeps all the scores in memory.
    """
    q, k, v, mask = tensors = call.tensors
    plain = all(checks.is_plain(x) and not (x is not None and x.is_nested) for x in tensors)
    if call.enable_gqa is True and plain and all(x is not None and x.dim() == 4 for x in (q, k, v)):
        grouped = q.is_cuda and call.is_well_formed() and q.shape[1] > k.shape[1]
        if grouped and not _has_fused_kernel(q, k, v, mask, call):
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            call = SdpaCall(q, k, v, call.attn_mask, call.dropout_p, call.is_causal, call.scale)
    return scopes.call_torch(call)


def decode(call: SdpaCall) -> torch.Tensor:
    """Returns torch's result for a few queries, without cuDNN, which plans for each new length.

    A GQA group's heads become more queries, so K and V are not copied.
    """
    q, k, v, mask, *_ = call.on_four_axes()
    batch, heads, kv_heads, queries, keys, head_dim, _ = call.sizes
    rows, bias = heads // kv_heads * queries, None
    if mask is not None or call.causal:
        mask = None if mask is None else backend.compact_mask(mask)
        outer = (1, 1) if mask is None else mask.shape[:2]
        shape = outer[0], max(outer[1], heads // kv_heads), queries, keys + -keys % _BIAS_ALIGNMENT
        bias, options = q.new_zeros(shape)[..., :keys], Request(call.causal).check(head_dim)
        backend.apply_masks(bias, Tensors(q, k, v, mask), options.diagonal(queries, keys), options)
        bias = bias.view(outer[0], -1, rows, keys).expand(batch, kv_heads, rows, keys)
    q = q.reshape(batch, kv_heads, rows, head_dim)
    if not cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, bias, 0.0, False, False)):
        return in_torch(call)
    out = torch_private.efficient_attention(q, k, v, bias, False, scale=call.scale)[0]
    return call.shaped(out.reshape(batch, heads, queries, -1))


def _has_fused_kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, call: SdpaCall
) -> bool:
    given = cuda.SDPAParams(q, k, v, mask, float(call.dropout_p), call.is_causal, True)
    return cuda.can_use_flash_attention(given) or cuda.can_use_efficient_attention(given)
