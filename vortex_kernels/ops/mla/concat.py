"""Joins the two parts of the keys or the queries of DeepSeek's multi-head latent attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.steps import Step, View
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops import checks, overlap, shipped
from vortex_kernels.ops.mla import arguments
from vortex_kernels.ops.plans import remember

CONCAT_SOURCE = "mla/concat.cu"

_BAD_SCALE = "scale must be from 1e-37 to 1e38 in size"

Scale = float | torch.Tensor | None
# Takes the two parts; then for keys the output, and the scale if that is a tensor.
_Join = Callable[[tuple[Any, ...]], Any]

_plans: dict[Hashable, _Join] = {}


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
    on_device = scale if scale is not None and isinstance(scale, torch.Tensor) else None
    tensors = k_nope, k_rope, k, on_device
    key, _ = launcher.signature(tensors, None, (scale if on_device is None else None,))
    try:
        plan = _plans.get(key)
    except TypeError:  # The scale cannot be hashed, and will be refused.
        plan = None
    (plan or remember(_plans, key, _plan_keys(k, k_nope, k_rope, scale)))(tensors)
    torch.autograd.graph.increment_version(k)


def _concat_queries(q_nope: torch.Tensor, q_rope: torch.Tensor) -> torch.Tensor:
    key, _ = launcher.signature(tensors := (q_nope, q_rope), None)
    return (_plans.get(key) or remember(_plans, key, _plan_queries(*tensors)))(tensors)[0]


def _plan_keys(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor, scale: Scale) -> _Join:
    arguments.check_keys(k, k_nope, k_rope, scale)
    number = None if isinstance(scale, torch.Tensor) else scale

    def in_pytorch(tensors: tuple[Any, ...]) -> None:
        k_nope, k_rope, k, scale = tensors
        _reference(k, k_nope, k_rope, number if scale is None else scale)

    join: _Join = in_pytorch
    if _needs_a_kernel(k):
        step = _step(View.of_input(2, 3, k.dtype), k, k_nope, k_rope, scale)
        join = shipped.bind([step], [], k.device)
    if not any(isinstance(x, torch.Tensor) and overlap.meet(k, x) for x in (k_nope, k_rope, scale)):
        return join

    def checked(tensors: tuple[Any, ...]) -> None:
        k_nope, k_rope, k, scale = tensors
        arguments.refuse_overlap(k, {"k_nope": k_nope, "k_rope": k_rope, "scale": scale})
        join(tensors)

    return checked


def _plan_queries(q_nope: torch.Tensor, q_rope: torch.Tensor) -> _Join:
    arguments.check_queries(q_nope, q_rope)
    shape = *q_nope.shape[:2], q_nope.shape[2] + q_rope.shape[2]
    if not _needs_a_kernel(example := q_nope.new_empty(shape)):
        return lambda tensors: [_reference(tensors[0].new_empty(shape), *tensors)]
    out = View.of_buffer(shape, q_nope.dtype)
    return shipped.bind([_step(out, example, q_nope, q_rope, None)], [out], q_nope.device)


def _needs_a_kernel(out: torch.Tensor) -> bool:
    if (per_token := out.shape[1] * out.shape[2]) >= 2**31:
        raise UnsupportedInput(f"the output has {per_token} elements a token; accepted: under 2^31")
    return out.is_cuda and out.numel() > 0


def _step(
    out: View, like_out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor, scale: Scale
) -> Step:
    on_device = isinstance(scale, torch.Tensor)
    one_head = [False, rope.shape[1] == 1]
    values = {
        "out": out,
        "nope": View.of_input(0, 3, nope.dtype),
        "rope": View.of_input(1, 3, rope.dtype).compacted(one_head),
        "device_scale": View.of_input(3, 0, torch.float32).axes(None) if on_device else None,
        "scale": 1.0 if on_device or scale is None else float(scale),
    }
    title = f"MLA's concat ({str(out.dtype).removeprefix('torch.')}, {nope.shape[1]} heads)"
    return Step(CONCAT_SOURCE, "concat", concat_constants(like_out, nope, rope), values, title)


def _reference(
    out: torch.Tensor, nope: torch.Tensor, rope: torch.Tensor, scale: Scale = None
) -> torch.Tensor:
    if scale is not None:
        divisor = torch.as_tensor(scale, dtype=torch.float32, device=out.device).view(1)
        torch_private.assert_async((divisor.abs() >= 1e-37) & (divisor.abs() <= 1e38), _BAD_SCALE)
        largest = torch.finfo(out.dtype).max
        nope, rope = ((part.float() / divisor).clamp(-largest, largest) for part in (nope, rope))
    out[..., : nope.shape[2]] = nope
    out[..., nope.shape[2] :] = rope
    return out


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
