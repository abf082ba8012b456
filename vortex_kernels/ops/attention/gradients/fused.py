"""Feeds our output and LSE to the backward kernels behind torch's SDPA.

Sinks need nothing of them: they are already in the LSE.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.backends import cuda as backends

from vortex_kernels.ops.attention import gpus, layout
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.tensors import Tensors
from vortex_kernels.ops.buffers import empty_in_order

_aten = torch.ops.aten
# The memory-efficient kernel reads whole runs of the LSE and of a mask's row.
_LSE_RUN, _MASK_RUN = 32, 16


_FEATURES = {"left", "right", "top_left", "return_lse", "static", "portable"}

Backward = Callable[[Tensors, Results], Sequence[torch.Tensor]]
# Takes grad_out, q, k, v and out; the LSE; the mask; and the options.
_Kernel = Callable[
    [Sequence[torch.Tensor], torch.Tensor, torch.Tensor | None, Options], Sequence[torch.Tensor]
]


def choose(tensors: Tensors, options: Options, results: Results) -> Backward | None:
    """What takes tensors and results that are laid out as these to dq, dk and dv.

    None where no kernel fits. fp32 is left out: our output is too coarse for its gradients to be as
    good as SDPA's.
    """
    q, k, v, mask, *_ = tensors
    if not q.is_cuda or q.element_size() != 2 or not options.features <= _FEATURES:
        return None
    if q.shape[3] % 8 or v.shape[3] % 8 or 0 in (q.numel(), k.numel()) or options.scale <= 0:
        return None
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        return None  # Rounded to q's dtype, it would not be the bias that made the LSE.
    copied = [not _is_readable(x) for x in (q, k, v)]
    q, k, v = map(_contiguous_if, (q, k, v), copied)
    if (kernel := _kernel(q, k, v, mask, options)) is None:
        return None
    # torch files cuDNN's plans under q's strides, and takes it that these two follow them.
    usual = empty_in_order(q, results.out.shape).stride()
    in_order = [_is_readable(x) and x.stride() == usual for x in (results.grad_out, results.out)]
    no_row_is_empty = mask is None and (
        q.shape[2] == k.shape[2] or options.left is options.right is None
    )

    def run(tensors: Tensors, results: Results) -> Sequence[torch.Tensor]:
        lse = results.lse
        if not no_row_is_empty:  # They take +inf for such a row.
            lse = lse.masked_fill(lse == -math.inf, math.inf)
        q, k, v = map(_contiguous_if, tensors, copied)
        grad_out, out = (
            x if as_it_lies else empty_in_order(q, x.shape).copy_(x)
            for x, as_it_lies in zip((results.grad_out, results.out), in_order, strict=True)
        )
        return kernel((grad_out, q, k, v, out), lse.contiguous(), tensors.mask, options)

    return run


def _kernel(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> _Kernel | None:
    query_len, key_len, causal = q.shape[2], k.shape[2], options.right == 0
    windowed = options.left is not None or options.right not in (None, 0)
    either_corner = query_len == key_len or not (causal or windowed)
    if mask is None:
        on_hopper = gpus.describe(q.device).is_hopper  # Elsewhere torch prefers FlashAttention.
        suits_cudnn = on_hopper and not windowed and (either_corner or options.top_left)
        if suits_cudnn and _can_use(backends.can_use_cudnn_attention, q, k, v, causal):
            return _cudnn
        # Its windows reach no further right than the number of keys.
        right = math.inf if options.right is None else options.right
        too_wide = windowed and key_len <= right and key_len < query_len
        suits_flash = (either_corner or not options.top_left) and not too_wide
        if suits_flash and _can_use(backends.can_use_flash_attention, q, k, v):
            return _flash
    q, k, v = (x[:, :1] for x in (q, k, v))  # It is given K and V repeated.
    fits = not windowed and _can_use(backends.can_use_efficient_attention, q, k, v)
    return _efficient if fits else None


def _is_readable(tensor: torch.Tensor) -> bool:
    steps = tensor.stride()[:3]
    return layout.has_aligned_rows(tensor, 8) and all(n > 0 and n % 8 == 0 for n in steps)


def _contiguous_if(tensor: Any, copied: bool) -> torch.Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor) if copied else tensor


def _can_use(
    ask: Callable[[backends.SDPAParams], bool],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
) -> bool:
    with torch.enable_grad():  # Some limits hold for the backward pass alone.
        q = q.detach().requires_grad_()
        return ask(backends.SDPAParams(q, k, v, None, 0.0, causal, q.shape[1] != k.shape[1]))


def _cudnn(
    tensors: Sequence[torch.Tensor], lse: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> Sequence[torch.Tensor]:
    grad_out, q, k, v, out = tensors
    no_seed = q.new_empty((), dtype=torch.int64)
    return _aten._scaled_dot_product_cudnn_attention_backward(
        *(grad_out, q, k, v, out, lse[..., None], no_seed, no_seed, None, None, None),
        *(q.shape[2], k.shape[2], 0.0, options.right == 0),
        scale=options.scale,
    )


def _flash(
    tensors: Sequence[torch.Tensor], lse: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> Sequence[torch.Tensor]:
    query_len, key_len = tensors[1].shape[2], tensors[2].shape[2]
    left = -1 if options.left is None or options.left >= key_len else options.left
    right = -1 if options.right is None or options.right >= key_len else options.right
    no_seed = lse.new_empty(2, dtype=torch.uint64)
    found = _aten._flash_attention_backward(
        *(x.transpose(1, 2) for x in tensors),
        *(lse, None, None, query_len, key_len, 0.0, right == 0, no_seed, no_seed),
        scale=options.scale,
        window_size_left=left,
        window_size_right=right,
    )
    return [gradient.transpose(1, 2) for gradient in found]


def _efficient(
    tensors: Sequence[torch.Tensor], lse: torch.Tensor, mask: torch.Tensor | None, options: Options
) -> Sequence[torch.Tensor]:
    grad_out, q, k, v, out = tensors
    (batch, heads, query_len), (kv_heads, key_len) = q.shape[:3], k.shape[1:3]
    if heads != kv_heads:
        k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    bias = (
        None if mask is None else _bias(mask, key_len, q.dtype).expand(batch, heads, query_len, -1)
    )
    lse = torch.nn.functional.pad(lse, (0, -query_len % _LSE_RUN), value=math.inf)
    corner = 0 if options.right is None else 1 if options.top_left else 2
    no_seed = torch.empty((), dtype=torch.int64)
    found = _aten._efficient_attention_backward(
        *(x.transpose(1, 2) for x in (grad_out, q, k, v)),
        *(bias, out.transpose(1, 2).contiguous(), None, None, query_len, key_len, lse),
        *(0.0, no_seed, no_seed, corner, False),
        scale=options.scale,
    )
    dq, dk, dv = (gradient.transpose(1, 2) for gradient in found[:3])
    if heads != kv_heads:
        dk, dv = (x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dk, dv))
    return dq, dk, dv


def _bias(mask: torch.Tensor, key_len: int, dtype: torch.dtype) -> torch.Tensor:
    mask = layout.compact_mask(mask)
    rows = mask.new_zeros((*mask.shape[:3], key_len + -key_len % _MASK_RUN), dtype=dtype)
    bias = rows[..., :key_len]
    return bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.copy_(mask)
