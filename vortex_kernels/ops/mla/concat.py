"""Joins the two parts of the keys or the queries of DeepSeek's multi-head latent attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops import checks, overlap, tracing
from vortex_kernels.ops.buffers import Buffer
from vortex_kernels.ops.mla import arguments
from vortex_kernels.ops.plans import NO_SIGNATURE, remember, shipped_module, signature, typed

CONCAT_SOURCE = "mla/concat.cu"

Scale = float | torch.Tensor | None
# Takes the output, its two parts and the scale.
_Join = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Scale], None]

_key_plans: dict[Hashable, _Join] = {}
_query_plans: dict[Hashable, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {}


def concat_mla_k(
    k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Scale = None
) -> None:
    """Fills `k` in place with `k[t, h] = k_nope[t, h] ++ k_rope[t, 0]`.

    Args:
        k: `[tokens, heads, nope + rope]`. It must not overlap the inputs or itself.
        k_nope: `[tokens, heads, nope]`.
        k_rope: `[tokens, 1, rope]`.
        scale: For an FP8 `k` from bf16 or fp16 parts: each value is divided by it, and saturates.
            A positive number, or a float32 tensor of one element, which is not read on the host.

    The tensors share a device and, without a scale, a dtype. They may have any strides. CPU tensors
    are copied by torch.
    """
    if tracing.is_traced():
        checks.refuse_gradients({"k": k, "k_nope": k_nope, "k_rope": k_rope, "scale": scale})
        scales = (None, scale) if isinstance(scale, torch.Tensor) else (scale, None)
        return _keys_operator(k, k_nope, k_rope, *scales)
    return _concat_keys(k, k_nope, k_rope, scale)


def concat_mla_absorb_q(q_nope: torch.Tensor, q_rope: torch.Tensor) -> torch.Tensor:
    """Returns a new, contiguous `q[t, h] = q_nope[t, h] ++ q_rope[t, h]`, for decoding.

    Args:
        q_nope: `[tokens, heads, nope]`; 512 wide in DeepSeek-V3.
        q_rope: `[tokens, heads, rope]`; 64 wide there.

    The two share a dtype and a device, and may have any strides. CPU tensors are copied by torch.
    """
    if tracing.is_traced():
        checks.refuse_gradients({"q_nope": q_nope, "q_rope": q_rope})
        return _queries_operator(q_nope, q_rope)
    return _concat_queries(q_nope, q_rope)


def concat_constants(
    out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor
) -> dict[str, Constant]:
    unit = max(1, 16 // out.element_size())
    for tensor in (out, nope, rope):
        if tensor.shape[2] == 0:
            continue
        steps = [
            stride for stride, n in zip(tensor.stride(), tensor.shape[:2], strict=False) if n > 1
        ]
        row = tensor.shape[2] if tensor.stride(2) == 1 else 1
        unit = math.gcd(unit, tensor.data_ptr() // tensor.element_size(), row, *steps)
    converts = out.dtype != nope.dtype
    return {
        "HEADS": out.shape[1],
        "NOPE_DIM": nope.shape[2],
        "ROPE_DIM": rope.shape[2],
        "FROM_T": nope.dtype if converts else torch.uint8,
        "TO_T": out.dtype if converts else torch.uint8,
        "ELEMENT_BYTES": out.element_size(),
        "UNIT": unit,
    }


def _concat_keys(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Scale) -> None:
    key: Hashable
    try:
        of_scale = signature(scale) if isinstance(scale, torch.Tensor) else typed((scale,))
        key = signature(k), signature(k_nope), signature(k_rope), of_scale
        plan = _key_plans.get(key)
    except NO_SIGNATURE:
        key = plan = None
    plan = plan or remember(_key_plans, key, _plan_keys(k, k_nope, k_rope, scale))
    plan(k, k_nope, k_rope, scale)


def _concat_queries(q_nope: torch.Tensor, q_rope: torch.Tensor) -> torch.Tensor:
    try:
        key = signature(q_nope), signature(q_rope)
    except NO_SIGNATURE:
        key = None
    plan = _query_plans.get(key) or remember(_query_plans, key, _plan_queries(q_nope, q_rope))
    return plan(q_nope, q_rope)


def _plan_keys(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Scale) -> _Join:
    arguments.check_keys(k, k_nope, k_rope, scale)
    join = _plan_join(k, k_nope, k_rope, scale)
    k_bytes, nope_bytes, rope_bytes = map(overlap.extent, (k, k_nope, k_rope))

    def run(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Scale) -> None:
        to = k.data_ptr()
        if (
            -nope_bytes < k_nope.data_ptr() - to < k_bytes
            or -rope_bytes < k_rope.data_ptr() - to < k_bytes
            or (isinstance(scale, torch.Tensor) and -4 < scale.data_ptr() - to < k_bytes)
        ):
            arguments.refuse_overlap(k, {"k_nope": k_nope, "k_rope": k_rope, "scale": scale})
        join(k, k_nope, k_rope, scale)
        torch.autograd.graph.increment_version(k)

    return run


def _plan_queries(
    q_nope: torch.Tensor, q_rope: torch.Tensor
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    arguments.check_queries(q_nope, q_rope)
    output = Buffer(
        (*q_nope.shape[:2], q_nope.shape[2] + q_rope.shape[2]), q_nope.dtype, q_nope.device
    )
    join = _plan_join(output.allocate(), q_nope, q_rope, None)

    def run(q_nope: torch.Tensor, q_rope: torch.Tensor) -> torch.Tensor:
        q = output.allocate()
        join(q, q_nope, q_rope, None)
        return q

    return run


def _plan_join(out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor, scale: Scale) -> _Join:
    if (per_token := out.shape[1] * out.shape[2]) >= 2**31:
        raise UnsupportedInput(f"the output has {per_token} elements a token; accepted: under 2^31")
    if not out.is_cuda or out.numel() == 0:
        return _reference
    module = shipped_module(CONCAT_SOURCE, out.device, **concat_constants(out, nope, rope))
    scales = (scale.view(1), 1) if isinstance(scale, torch.Tensor) else (None, scale or 1)
    launch = module.concat.prepare(out, nope, rope.expand(*out.shape[:2], -1), *scales)

    def join(out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor, scale: Scale) -> None:
        on_device = scale.data_ptr() if isinstance(scale, torch.Tensor) else 0
        launch(out.data_ptr(), nope.data_ptr(), rope.data_ptr(), on_device)

    return join


def _reference(out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor, scale: Scale) -> None:
    if scale is not None:
        divisor = torch.as_tensor(scale, dtype=torch.float32, device=out.device).view(1)
        largest = torch.finfo(out.dtype).max
        nope, rope = ((part.float() / divisor).clamp(-largest, largest) for part in (nope, rope))
    out[..., : nope.shape[2]] = nope
    out[..., nope.shape[2] :] = rope


_keys_operator = tracing.operator(
    "concat_mla_k",
    "(Tensor(a!) k, Tensor k_nope, Tensor k_rope, float? scale, Tensor? scale_tensor) -> ()",
    lambda k, nope, rope, number, tensor: _concat_keys(
        k, nope, rope, number if tensor is None else tensor
    ),
    lambda *_: None,
    mutates=["k"],
)
_queries_operator = tracing.operator(
    "concat_mla_absorb_q",
    "(Tensor q_nope, Tensor q_rope) -> Tensor",
    _concat_queries,
    lambda nope, rope: nope.new_empty(*nope.shape[:2], nope.shape[2] + rope.shape[2]),
)
