"""The key concat of DeepSeek's multi-head latent attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops import checks, overlap
from vortex_kernels.ops.plans import NO_SIGNATURE, remember, shipped_module, signature

CONCAT_SOURCE = "mla/concat.cu"

_Plan = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]
_plans: dict[Hashable, _Plan] = {}


def concat_mla_k(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    """Fills `k` in place with `k[t, h] = k_nope[t, h] ++ k_rope[t, 0]`.

    Args:
        k: `[tokens, heads, nope + rope]`. It must not overlap the inputs or itself.
        k_nope: `[tokens, heads, nope]`.
        k_rope: `[tokens, 1, rope]`.

    The three share a dtype and a device, and may have any strides. CPU tensors are copied by torch.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_concat)(k, k_nope, k_rope)
    return _concat(k, k_nope, k_rope)


def concat_constants(
    k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor
) -> dict[str, Constant]:
    size = k.element_size()
    unit = 16
    for tensor in (k, k_nope, k_rope):
        if tensor.shape[2] == 0:
            continue
        steps = [
            stride for stride, n in zip(tensor.stride(), tensor.shape[:2], strict=False) if n > 1
        ]
        row = tensor.shape[2] if tensor.stride(2) == 1 else 1
        unit = math.gcd(unit, tensor.data_ptr(), *(size * n for n in (row, *steps)))
    return {
        "HEADS": k.shape[1],
        "NOPE_DIM": k_nope.shape[2],
        "ROPE_DIM": k_rope.shape[2],
        "ELEMENT_BYTES": size,
        "UNIT_BYTES": max(unit, size),
    }


def _concat(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    try:
        key = signature(k), signature(k_nope), signature(k_rope)
    except NO_SIGNATURE:
        key = None
    plan = _plans.get(key) or remember(_plans, key, _plan(k, k_nope, k_rope))
    plan(k, k_nope, k_rope)


def _plan(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> _Plan:
    _check(k, k_nope, k_rope)
    if not k.is_cuda or k.numel() == 0:
        return _reference
    module = shipped_module(CONCAT_SOURCE, k.device, **concat_constants(k, k_nope, k_rope))
    launch = module.concat.prepare(k, k_nope, k_rope)
    k_bytes, nope_bytes, rope_bytes = map(overlap.extent, (k, k_nope, k_rope))

    def run(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
        to, nope, rope = k.data_ptr(), k_nope.data_ptr(), k_rope.data_ptr()
        if -nope_bytes < nope - to < k_bytes or -rope_bytes < rope - to < k_bytes:
            _refuse_overlap(k, k_nope, k_rope)
        launch(to, nope, rope)
        torch.autograd.graph.increment_version(k)

    return run


def _reference(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    _refuse_overlap(k, k_nope, k_rope)
    nope = k_nope.shape[2]
    k[..., :nope] = k_nope
    k[..., nope:] = k_rope


def _check(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    tensors = {"k": k, "k_nope": k_nope, "k_rope": k_rope}
    checks.check_tensors(tensors)
    checks.check_same_dtype(tensors)
    checks.check_axes("k", k, "tokens", "heads", "nope + rope")
    checks.check_axes("k_nope", k_nope, "tokens", "heads", "nope")
    checks.check_axes("k_rope", k_rope, "tokens", "1", "rope")
    tokens, heads, width = k.shape
    if k_nope.shape[:2] != (tokens, heads):
        raise UnsupportedInput(
            f"k_nope has shape {list(k_nope.shape)}; accepted: [{tokens}, {heads}, nope], as in k"
        )
    if k_rope.shape[:2] != (tokens, 1):
        raise UnsupportedInput(
            f"k_rope has shape {list(k_rope.shape)}; accepted: [{tokens}, 1, rope]"
        )
    if width != k_nope.shape[2] + k_rope.shape[2]:
        raise UnsupportedInput(
            f"k is {width} wide, but k_nope and k_rope are {k_nope.shape[2]} + {k_rope.shape[2]}"
        )
    if heads * width >= 2**31:
        raise UnsupportedInput(f"k has {heads * width} elements a token; accepted: under 2^31")
    if overlap.overlaps_itself(k):
        raise UnsupportedInput(
            f"k has strides {k.stride()}, so its elements overlap; accepted: distinct elements"
        )
    checks.refuse_gradients(tensors)


def _refuse_overlap(k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    for name, tensor in (("k_nope", k_nope), ("k_rope", k_rope)):
        if overlap.overlaps(k, tensor):
            raise UnsupportedInput(f"k overlaps {name} in memory; accepted: a separate output")
