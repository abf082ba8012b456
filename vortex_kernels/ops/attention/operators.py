"""Attention as torch operators, for torch.compile and whatever else traces."""

from __future__ import annotations

from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks, tracing
from vortex_kernels.ops.attention import backward, dispatch, layout
from vortex_kernels.ops.attention.inputs import Inputs, MaxLengths
from vortex_kernels.ops.attention.options import parse

_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? k_rope"
)
_OPTIONS = (
    "str? causal, float? scale, SymInt? left, SymInt? right, float? softcap, str precision, "
    "bool static, str? kernel, SymInt? max_seqlen_q, SymInt? max_seqlen_k"
)
_COUNT = len(Inputs._fields)


def attend(inputs: Inputs, given: tuple[Any, ...], max_lengths: MaxLengths) -> dispatch.Result:
    """Takes what `dispatch.run` does."""
    causal, scale, window, softcap, precision, _, static, kernel = given
    if not torch.compiler.is_compiling():  # The schema's own errors would not say what is accepted.
        parse(1, *given)
    checks.refuse_tangents(dict(zip(Inputs._fields, inputs, strict=True)))
    if tracing.needs_gradient(inputs):
        precision = backward.precision_for(precision)
    left, right = window or (None, None)
    alignment = causal if isinstance(causal, str) else "bottom_right" if causal else None
    options = alignment, scale, left, right, softcap, precision, static, kernel
    return _attention(*inputs, *options, *(max_lengths or (None, None)))


def _unpack(*arguments: Any) -> tuple[Inputs, tuple[Any, ...], MaxLengths]:
    inputs = Inputs(*arguments[:_COUNT])
    causal, scale, left, right, softcap, precision, static, kernel, *longest = arguments[_COUNT:]
    given = causal or False, scale, (left, right), softcap, precision, True, static, kernel
    packed = inputs.query_starts is not None or inputs.key_starts is not None
    return inputs, given, tuple(longest) if packed else None


def _forward(*arguments: Any) -> dispatch.Result:
    inputs, given, max_lengths = _unpack(*arguments)
    return dispatch.run(inputs, (*given, True), max_lengths)


def _fake_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> dispatch.Result:
    return layout.empty_output(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward(
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> list[torch.Tensor]:
    inputs, given, max_lengths = _unpack(*arguments)
    results = backward.Results(out, lse, grad_out, grad_lse)
    found = backward.gradients(inputs, given, max_lengths, results, wanted)
    pairs = zip(found, inputs, strict=True)
    return [
        _laid_out(gradient, x) for gradient, x in pairs if gradient is not None and x is not None
    ]


def _laid_out(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """As `_fake_backward` promises."""
    promised = torch.empty_like(like)
    found = gradient.stride(), gradient.dtype, gradient.storage_offset()
    return gradient if found == (promised.stride(), like.dtype, 0) else promised.copy_(gradient)


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    wanted, *rest = arguments[4:]
    return [torch.empty_like(x) for x, want in zip(rest, wanted, strict=False) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: dispatch.Result) -> None:
    if "int8" in inputs[_COUNT:] or "auto" in inputs[_COUNT:]:
        raise UnsupportedInput("an input requires a gradient; accepted precision: 'exact'")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_COUNT])
    ctx.options = inputs[_COUNT:]


def _differentiate(
    ctx: Any, grad_out: torch.Tensor | None, grad_lse: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    results = backward.Results.of(out, lse, grad_out, grad_lse)
    wanted = list(ctx.needs_input_grad[:_COUNT])
    found = iter(_attention_backward(*results, wanted, *tensors, *ctx.options))
    return tuple(next(found) if want else None for want in ctx.needs_input_grad)


_attention = tracing.operator(
    "attention", f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)", _forward, _fake_forward
)
_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward = tracing.operator(
    "attention_backward",
    "(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool[] wanted, "
    f"{_TENSORS}, {_OPTIONS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
