"""Makes a torch operator of each row in the table, and records calls as those operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.dense import TOKENS_FIRST
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.keys.paged import Paged, check_out
from vortex_kernels.ops.attention.call.options import precision_with_gradient
from vortex_kernels.ops.attention.call.tensors import EXTRAS, SINGLE, Result, Tensors
from vortex_kernels.ops.attention.call.variant import with_variant
from vortex_kernels.ops.attention.operators.checkpointing import save_as_torchs
from vortex_kernels.ops.attention.operators.schemas import (
    FIELDS,
    SCHEMAS,
    Named,
    arguments_of,
    call_of,
)
from vortex_kernels.ops.attention.planning import append
from vortex_kernels.ops.attention.planning.forward import plan_for
from vortex_kernels.ops.attention.planning.gradients import gradients
from vortex_kernels.ops.attention.reference import dropout
from vortex_kernels.ops.buffers import laid_out

# Each is told which kernel a `counted` call takes, when its graph runs.
listeners: list[Callable[[str], None]] = []


def record(call: Call, **functions: Any) -> Result:
    """Runs a call through its operator. Score and mask `functions` are a program and block_size."""
    if call.keys is TOKENS_FIRST:
        out, lse = record(call.heads_first())
        return out.transpose(1, 2), lse
    tensors, request, keys = call
    if (into := tensors.into) is not None:
        out, lse = record(call.with_tensors(tensors._replace(into=None)))
        checks.refuse_gradients({"out": into})
        check_out(into, tensors.q, out.shape[-1])
        return into.copy_(out), lse
    if not torch.compiler.is_compiling():  # The schema's own errors would not say what is accepted.
        request.check(1)
    checks.refuse_tangents(tensors._asdict())
    checks.refuse_gradients({x.name: getattr(tensors, x.name) for x in EXTRAS if x.is_bias})
    name = "flex_attention" if functions else "attention"
    if isinstance(keys, Paged):
        name = "paged_attention"
        checks.refuse_gradients(tensors._asdict())
    elif isinstance(keys, Gathered):
        name = "sparse_attention"
    elif tracing.needs_gradient(tensors.flat()):
        call = call.with_options(precision=precision_with_gradient(request.precision))
    if request.dropout_p and tensors.seed is None:
        call = call.with_tensors(tensors._replace(seed=_traced_seed(tensors.q.device)))
    return _OPERATORS[name](*arguments_of(name, call, functions))


def record_write(call: Call, k: torch.Tensor, v: Any, zero_pads: bool) -> None:
    """Runs `append.write` through its operator."""
    checks.refuse_gradients(call.tensors._asdict() | {"k": k, "v": v})
    others = {"new_k": k, "new_v": v, "zero_pads": zero_pads}
    name = "append_to_cache" if call.tensors.indices is None else "write_to_cache"
    _OPERATORS[name](*arguments_of(name, call, others))


def _traced_seed(device: torch.device) -> torch.Tensor:
    """Returns dropout's seed, drawn so that a compiled backward pass gets the same one.

    To meet a memory budget, torch.compile may draw it again there. It only puts the generator back
    for draws that stand inside a checkpoint.
    """
    if torch.compiler.is_dynamo_compiling() and tracing.has_memory_budget():
        return checkpoint(dropout.new_seed, device, use_reentrant=False)
    return dropout.new_seed(device)


def _whole_call(named: Named) -> Call:
    call = call_of(named)
    if "program" not in named:
        return call
    return with_variant(call, named["program"], named["block_size"], named.get("learned", ()))


def _forward(named: Named) -> Result:
    run, kernel, _ = plan_for(call := _whole_call(named))
    for listener in listeners if call.request.counted else ():
        listener(kernel)
    return run(call.tensors)


def _fake_forward(named: Named) -> Result:
    tensors, _, keys = call_of(named)
    return keys.empty_results(tensors)


def _needed(named: Named, flat: Sequence[Any]) -> list[bool]:
    """Returns which of a call's flat tensors a backward operator gives a gradient for."""
    if "wanted" in named:
        return [*named["wanted"], *[False] * (len(flat) - len(named["wanted"]))]
    return [i < 3 or i - SINGLE in named["learned"] for i in range(len(flat))]


def _backward(named: Named) -> list[torch.Tensor]:
    flat = (call := _whole_call(named)).tensors.flat()
    needed = _needed(named, flat)
    found = gradients(call, Upstream._make(map(named.get, Upstream._fields)), needed)
    return [laid_out(found[i], flat[i]) for i, need in enumerate(needed) if need]


def _fake_backward(named: Named) -> list[torch.Tensor]:
    flat = call_of(named).tensors.flat()
    return [torch.empty_like(x) for x, need in zip(flat, _needed(named, flat), strict=True) if need]


def _write(named: Named) -> None:
    append.write(call_of(named), named["new_k"], named["new_v"], named.get("zero_pads", True))


def _save(name: str, ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    named = dict(zip(FIELDS[name], inputs, strict=True))
    if named.get("precision", "exact") != "exact":
        raise UnsupportedInput("an input requires a gradient; accepted precision: 'exact'")
    flat = call_of(named).tensors.flat()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *flat)
    ctx.named = {field: x for field, x in named.items() if field not in Tensors._fields}
    needs = [x is not None and x.requires_grad for x in flat]
    if "program" in named:
        ctx.named["learned"] = [slot for slot, need in enumerate(needs[SINGLE:]) if need]
    else:
        ctx.named["wanted"] = needs


def _differentiate(name: str, ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Any, ...]:
    out, lse, *flat = ctx.saved_tensors
    named = ctx.named | Upstream.of(out, lse, grad_out, grad_lse)._asdict()
    named |= Tensors.of_flat(flat)._asdict() | {"variant": flat[SINGLE:]}
    found = iter(_OPERATORS[f"{name}_backward"](*map(named.get, FIELDS[f"{name}_backward"])))
    each = [next(found) if need else None for need in _needed(named, flat)]
    by_field = Tensors.of_flat(each)._asdict() | {"variant": each[SINGLE:]}
    # torch takes an empty list of ints for one of tensors, and expects a list of gradients.
    by_field["block_size"] = [] if named.get("block_size") == [] else None
    return tuple(map(by_field.get, FIELDS[name][: len(ctx.needs_input_grad)]))


def _define(name: str, run: Callable[[Named], Any], fake: Callable[[Named], Any]) -> Any:
    def by_name(function: Callable[[Named], Any]) -> Callable[..., Any]:
        # The dispatcher leaves out last arguments that have their default.
        return lambda *arguments: function(dict(zip(FIELDS[name], arguments, strict=False)))

    mutates = ["k_cache", "v_cache"] if run is _write else []
    defined = tracing.operator(name, SCHEMAS[name], by_name(run), by_name(fake), mutates)
    if f"{name}_backward" in SCHEMAS:
        save = functools.partial(_save, name)
        defined.register_autograd(functools.partial(_differentiate, name), setup_context=save)
    return defined


_OPERATORS = {
    **{x: _define(x, _forward, _fake_forward) for x in SCHEMAS if x.endswith("attention")},
    **{x: _define(x, _backward, _fake_backward) for x in SCHEMAS if x.endswith("backward")},
    **{x: _define(x, _write, lambda named: None) for x in SCHEMAS if x.endswith("cache")},
}
save_as_torchs(_OPERATORS["attention"], FIELDS["attention"].index("seed"))
