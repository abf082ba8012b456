"""A backward pass that is called by hand, in FlashAttention's layouts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import Call, Packed, Tensors, Upstream

_QKV = [name in ("q", "k", "v") for name in Tensors._fields[: backend.SINGLE]]


def gradients(call: Call, out: Tensor, lse: Tensor, grad_out: Tensor) -> list[Tensor]:
    """Returns the gradients of q, k and v. All but the call's own tensors have tokens first.

    In a ring, `out` and `lse` are those of all keys, and k holds only some. The backward kernels go
    by what they are given, so they return these keys' share.
    """
    if packed := isinstance(call.keys, Packed):
        upstream = Upstream(out, lse.T.contiguous(), grad_out, None)
    else:
        upstream = Upstream(out.transpose(1, 2), lse, grad_out.transpose(1, 2), None)
    _check_upstream(call, upstream)
    found: Any = backend.gradients(call, upstream, _QKV)[:3]
    return [x if packed else x.transpose(1, 2) for x in found]


def _check_upstream(call: Call, upstream: Upstream) -> None:
    """Checks all, as anyone can call the backward operator, and kernels trust what they get."""
    call.keys.check(call.tensors)
    q = call.tensors.q
    like_q = q.shape, q.dtype, q.device
    expected = like_q, (q.shape[:-1], torch.float32, q.device), like_q
    for name, x, fitting in zip(("out", "logsumexp", "grad_out"), upstream, expected, strict=False):
        if x is None or (x.shape, x.dtype, x.device) != fitting:
            raise UnsupportedInput(f"{name} is not what the forward pass gives for this query")
