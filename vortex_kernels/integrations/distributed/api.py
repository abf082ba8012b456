"""Checks a call on all ranks together, and chooses the method."""

from __future__ import annotations

import zlib
from typing import Literal, TypedDict, overload

import torch
import torch.distributed as dist
from typing_extensions import Unpack

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.distributed import methods
from vortex_kernels.integrations.distributed.transport import Transport
from vortex_kernels.ops.attention.api.backend import (
    BATCHED,
    Call,
    Causal,
    Pair,
    Precision,
    Request,
    Tensors,
    Window,
)

_METHODS = {"all_to_all": methods.all_to_all, "ring": methods.ring}
Method = Literal["auto", "all_to_all", "ring"]


class Keywords(TypedDict, total=False):
    group: dist.ProcessGroup | None
    causal: Causal
    scale: float | None
    window: Window
    softcap: float | None
    sinks: torch.Tensor | None
    dropout_p: float
    deterministic: bool | None
    precision: Precision
    method: Method


@overload
def sequence_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Keywords],
) -> torch.Tensor: ...
@overload
def sequence_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[Keywords],
) -> Pair: ...
@overload
def sequence_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    return_lse: bool,
    **options: Unpack[Keywords],
) -> torch.Tensor | Pair: ...
def sequence_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
    precision: Precision = "exact",
    return_lse: bool = False,
    method: Method = "auto",
) -> torch.Tensor | Pair:
    """This rank's rows of `attention` on the whole sequence. All ranks of the group must call it.

    Args:
        q: `[B, H, this rank's queries, D]`. The shards follow each other in the order of the ranks,
            and may have any lengths, zero too.
        k: `[B, Hkv, this rank's keys, D]`.
        v: `[B, Hkv, this rank's keys, Dv]`.
        group: Defaults to all ranks.
        method: "all_to_all", where the number of ranks divides `Hkv`; "ring", which has no
            gradient, window or dropout; or "auto", for the first that fits.

    The other options are those of `attention`, and must be the same on all ranks.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_rank(group) < 0:
        raise UnsupportedInput(
            "this process is in no such group; call torch.distributed.init_process_group first"
        )
    inputs = Tensors(q, k, v, sinks=sinks)
    request = Request(causal, scale, window, softcap, precision, return_lse)
    call = Call(inputs, request._replace(dropout_p=dropout_p, deterministic=deterministic), BATCHED)
    transport = Transport(group, q.device if isinstance(q, torch.Tensor) else torch.device("cpu"))

    # A rank that raised alone would leave the others waiting.
    try:
        method = _checked_method(call, method, transport.ranks)
    except UnsupportedInput:
        transport.gather([-1, 0, 0])
        raise
    gradients = [tracing.needs_gradient([x]) for x in inputs]
    common = q.device.type, q.shape[:2], k.shape[1], k.shape[3], v.shape[3], q.dtype, sinks is None
    digest = zlib.crc32(repr((common, gradients, call.request, method)).encode())
    digests, queries, keys = zip(*transport.gather([digest, q.shape[2], k.shape[2]]), strict=True)
    if -1 in digests:
        raise UnsupportedInput(f"rank {digests.index(-1)} refused its arguments; see its error")
    if len(set(digests)) > 1:
        raise UnsupportedInput(
            "the ranks differ in their batch, heads, head dims, dtype, kind of device, options or "
            "need for gradients; accepted: a difference in the lengths alone"
        )
    shards = methods.Shards(list(queries), list(keys))
    result = _METHODS[method](call, shards, transport)
    return result if return_lse else result[0]


def _checked_method(call: Call, method: Method, ranks: int) -> Method:
    (inputs, request, _), (sizes, _) = call, call.check()
    if method not in ("auto", *_METHODS):
        raise UnsupportedInput(f"method is {method!r}; accepted: 'auto', 'all_to_all' or 'ring'")
    divides = sizes.kv_heads % ranks == 0
    if method == "all_to_all" and not divides:
        raise UnsupportedInput(
            f"k has {sizes.kv_heads} heads; accepted for 'all_to_all': a multiple of {ranks} ranks"
        )
    if method == "auto":
        method = "all_to_all" if divides else "ring"
    for name in ("window", "dropout_p"):
        if method == "ring" and (value := getattr(request, name)):
            raise UnsupportedInput(
                f"{name} is {value!r}; accepted for that: 'all_to_all', "
                f"with a multiple of {ranks} K/V heads"
            )
    if tracing.needs_gradient(inputs) and (method == "ring" or request.precision == "int8"):
        raise UnsupportedInput(
            "an input requires a gradient; accepted for that: exact precision and 'all_to_all', "
            f"with a multiple of {ranks} K/V heads"
        )
    return method
