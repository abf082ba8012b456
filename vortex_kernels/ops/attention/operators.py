"""Attention as torch operators, for torch.compile and whatever else traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention import layout, planner
from vortex_kernels.ops.attention.gradients import backward
from vortex_kernels.ops.attention.options import parse
from vortex_kernels.ops.attention.reference import dropout
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.tensors import Longest, Result, Tensors

_TENSORS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? cu_seqlens_q, "
    "Tensor? cu_seqlens_k, Tensor? k_rope"
)
# Exported programs hold the schemas, so only append to this, and give what is new a default.
_OPTIONS: dict[str, tuple[str, Any]] = {
    "causal": ("str? causal", None),
    "scale": ("float? scale", None),
    "left": ("SymInt? left", None),
    "right": ("SymInt? right", None),
    "softcap": ("float? softcap", None),
    "precision": ("str precision", "exact"),
    "static": ("bool static", False),
    "kernel": ("str? kernel", None),
    "max_seqlen_q": ("SymInt? max_seqlen_q", None),
    "max_seqlen_k": ("SymInt? max_seqlen_k", None),
    "wait": ("bool wait=True", True),
    "deterministic": ("bool? deterministic=None", None),
    "dropout_p": ("float dropout_p=0.0", 0.0),
    "seed": ("Tensor? seed=None", None),
    "alibi_slopes": ("Tensor? alibi_slopes=None", None),
    "counted": ("bool counted=False", False),
}
_ARGUMENTS = ", ".join([_TENSORS, *(declared for declared, _ in _OPTIONS.values())])
_COUNT = Tensors._fields.index("seed")  # The tensors that come before the options.

# Each is told which kernel a `counted` call takes, when its graph runs.
listeners: list[Callable[[str], None]] = []


def band_for_schema(given: dict[str, Any]) -> dict[str, Any]:
    """With `causal` as a name or None, and `window` as `left` and `right`."""
    named = dict(given)
    if isinstance(causal := named["causal"], bool):
        named["causal"] = "bottom_right" if causal else None
    named["left"], named["right"] = named.pop("window", None) or (None, None)
    return named


def attend(tensors: Tensors, longest: Longest | None, given: dict[str, Any]) -> Result:
    """Takes what `planner.plan_for` does."""
    if "tokens_first" in given:
        others = {name: value for name, value in given.items() if name != "tokens_first"}
        return planner.through_views(lambda views: attend(views, longest, others), tensors)
    if not torch.compiler.is_compiling():  # The schema's own errors would not say what is accepted.
        parse(1, **given)
    checks.refuse_tangents(tensors._asdict())
    checks.refuse_gradients({"alibi_slopes": tensors.alibi_slopes})
    named = {name: value for name, value in given.items() if name != "return_lse"}
    named["alibi_slopes"] = tensors.alibi_slopes
    if tracing.needs_gradient(tensors):
        named["precision"] = backward.precision_for(named.get("precision", "exact"))
    named = band_for_schema(named)
    named["max_seqlen_q"], named["max_seqlen_k"] = longest or (None, None)
    if named.get("dropout_p"):
        named["seed"] = _traced_seed(tensors.q.device) if tensors.seed is None else tensors.seed
    options = [named.pop(name, default) for name, (_, default) in _OPTIONS.items()]
    if named:
        raise UnsupportedInput(f"{', '.join(named)} cannot be traced")
    return _attention(*tensors[:_COUNT], *options)


def _traced_seed(device: torch.device) -> torch.Tensor:
    """Returns dropout's seed, drawn so that a compiled backward pass gets the same one.

    To meet a memory budget, torch.compile may draw it again there. It only puts the generator back
    for draws that stand inside a checkpoint.
    """
    if torch.compiler.is_dynamo_compiling() and tracing.has_memory_budget():
        return checkpoint(dropout.new_seed, device, use_reentrant=False)
    return dropout.new_seed(device)


def _unpack(arguments: Sequence[Any]) -> tuple[Tensors, Longest | None, dict[str, Any]]:
    """The reverse of `attend`. The dispatcher leaves out last arguments that have their default."""
    given = dict(zip(_OPTIONS, arguments[_COUNT:], strict=False))
    seed, slopes = given.pop("seed", None), given.pop("alibi_slopes", None)
    given.pop("counted", None)
    tensors = Tensors(*arguments[:_COUNT])._replace(seed=seed, alibi_slopes=slopes)
    if bool(given.get("dropout_p")) != (tensors.seed is not None):
        raise UnsupportedInput("accepted: a seed where dropout_p is above 0, and only there")
    longest = Longest(given.pop("max_seqlen_q"), given.pop("max_seqlen_k"))
    given["window"] = given.pop("left"), given.pop("right")
    given |= {"causal": given["causal"] or False, "return_lse": True, "in_operator": True}
    packed = tensors.query_starts is not None or tensors.key_starts is not None
    return tensors, longest if packed else None, given


def _forward(*arguments: Any) -> Result:
    tensors, longest, given = _unpack(arguments)
    run, kernel, _ = planner.plan_for(tensors, longest, given)
    if dict(zip(_OPTIONS, arguments[_COUNT:], strict=False)).get("counted"):
        for listener in listeners:
            listener(kernel)
    return run(tensors)


def fake_forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> Result:
    return layout.empty_output(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _backward(
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    wanted: list[bool],
    *arguments: Any,
) -> list[torch.Tensor]:
    tensors, longest, given = _unpack(arguments)
    options, results = parse(tensors.q.shape[-1], **given), Results(out, lse, grad_out, grad_lse)
    pairs = zip(
        backward.gradients(tensors, longest, options, results, [*wanted, False, False]),
        tensors.flat(),
        strict=True,
    )
    return [laid_out(found, x) for found, x in pairs if found is not None and x is not None]


def laid_out(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With the strides of `torch.empty_like`, which compiled code has been promised."""
    promised = torch.empty_like(like)
    found = result.stride(), result.dtype, result.storage_offset()
    return result if found == (promised.stride(), like.dtype, 0) else promised.copy_(result)


def _fake_backward(
    out: Any, lse: Any, grad_out: Any, grad_lse: Any, wanted: list[bool], *arguments: Any
) -> list[torch.Tensor]:
    return [torch.empty_like(x) for x, want in zip(arguments, wanted, strict=False) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    tensors, _, given = _unpack(inputs)
    if given["precision"] != "exact":
        raise UnsupportedInput("an input requires a gradient; accepted precision: 'exact'")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *tensors.flat())
    ctx.options = inputs[_COUNT : _COUNT + list(_OPTIONS).index("seed")]


def _differentiate(
    ctx: Any, grad_out: torch.Tensor | None, grad_lse: torch.Tensor | None
) -> tuple[torch.Tensor | None, ...]:
    out, lse, *tensors, seed, slopes = ctx.saved_tensors
    results = Results.of(out, lse, grad_out, grad_lse)
    wanted = list(ctx.needs_input_grad[:_COUNT])
    found = iter(_attention_backward(*results, wanted, *tensors, *ctx.options, seed, slopes))
    return tuple(next(found) if want else None for want in ctx.needs_input_grad)


_attention = tracing.operator(
    "attention", f"({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, fake_forward
)
_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward = tracing.operator(
    "attention_backward",
    "(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, bool[] wanted, "
    f"{_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
