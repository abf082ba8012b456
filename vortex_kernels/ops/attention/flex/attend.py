"""Attention with a traced variant: its checks, its way to the planner, and its torch operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention import operators, planner
from vortex_kernels.ops.attention.flex.bounds import checks_for
from vortex_kernels.ops.attention.flex.program import Blocks, Variant, parse
from vortex_kernels.ops.attention.gradients import backward
from vortex_kernels.ops.attention.options import parse as parse_options
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.tensors import Result, Tensors

MOST_CAPTURED = 20  # Each takes two of the launcher's inputs, and room among a kernel's parameters.


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    text: str,
    block_size: Sequence[int],
    given: dict[str, Any],
) -> Result:
    """`text` is a Program's. `tensors` are its own, and with a `block_size` a BlockMask's lists."""
    if not tracing.is_traced():
        learned = [i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
        return _run(*_with_variant(Tensors(q, k, v), tensors, text, block_size, learned, given))
    if not torch.compiler.is_compiling():  # The schema's own errors would not say what is accepted.
        parse_options(1, **given)
    checks.refuse_tangents({"query": q, "key": k, "value": v})
    if tracing.needs_gradient([q, k, v, *tensors]):
        backward.precision_for(given["precision"])
    options = [given[name] for name in _OPTIONS]
    return _attention(q, k, v, list(tensors), text, list(block_size), *options)


def check_captured(text: str, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    """Kernels read them with no other check."""
    if len(tensors) > MOST_CAPTURED:
        raise UnsupportedInput(
            f"the functions read {len(tensors)} tensors; accepted: up to {MOST_CAPTURED}"
        )
    if tuple([(x.dtype, x.dim()) for x in tensors]) != parse(text).tensors:
        raise UnsupportedInput(
            "the tensors are not of the kinds that the functions were traced with"
        )
    for tensor in tensors:
        checks.check_tensors({"a captured tensor": tensor})
        if tensor.device != device:
            raise UnsupportedInput(f"a captured tensor is on {tensor.device}; accepted: {device}")
        if tensor.numel() == 0 or max(tensor.shape, default=0) >= 2**31:
            raise UnsupportedInput(
                f"a captured tensor has shape {list(tensor.shape)}; accepted: axes of 1 to 2^31 - 1"
            )


def _with_variant(
    qkv: Tensors,
    tensors: Sequence[torch.Tensor],
    text: str,
    block_size: Sequence[int],
    learned: Sequence[int],
    given: dict[str, Any],
) -> tuple[Tensors, dict[str, Any]]:
    count = len(parse(text).tensors)
    check_captured(text, tensors[:count], qkv.q.device)
    blocks = _checked_blocks(qkv.q, tensors[count:], *block_size) if block_size else None
    needed = checks_for(parse(text), tensors, (*qkv.q.shape[:3], qkv.k.shape[2]))
    variant = Variant(text, blocks, tuple(learned), needed)
    return qkv._replace(variant=tuple(tensors) or None), given | {"variant": variant}


def _checked_blocks(
    q: torch.Tensor, lists: Sequence[torch.Tensor], queries: int, keys: int
) -> Blocks:
    """Their values are checked where they are read."""
    outer, rows = lists[0].shape[:2], ceil_div(q.shape[2], max(1, queries))
    if not 0 < min(queries, keys) <= max(queries, keys) <= 2**30:
        raise UnsupportedInput(f"block_mask's BLOCK_SIZE is {queries, keys}; accepted: 1 to 2^30")
    for i, x in enumerate(lists):
        if x.device != q.device:
            raise UnsupportedInput(f"block_mask is on {x.device}, but query is on {q.device}")
        if (x.dtype, x.dim(), x.shape[:2]) != (torch.int32, 3 + i % 2, outer) or x.shape[2] < rows:
            raise UnsupportedInput(
                f"block_mask holds {x.dtype} of shape {list(x.shape)}; accepted: int32, with "
                f"counts of shape {[*outer, rows]} and lists of one more axis"
            )
    if outer[0] not in (1, q.shape[0]) or outer[1] not in (1, q.shape[1]):
        raise UnsupportedInput(
            f"block_mask is for a batch and heads of {list(outer)}; "
            f"accepted: any that broadcast to {list(q.shape[:2])}"
        )
    return Blocks(queries, keys, (outer[0] == 1, outer[1] == 1), len(lists) == 4)


def _run(tensors: Tensors, given: dict[str, Any]) -> Result:
    # The variant says all that a plan depends on in its own tensors.
    return planner.plan_for(Tensors(tensors.q, tensors.k, tensors.v), None, given).run(tensors)


# Exported programs hold the schemas, so only append to this, and give what is new a default.
_OPTIONS = {"scale": "float?", "precision": "str", "kernel": "str?"}
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, str program, int[] block_size, "
_ARGUMENTS += ", ".join(f"{kind} {name}" for name, kind in _OPTIONS.items())


def _unpack(arguments: Sequence[Any], learned: Sequence[int]) -> tuple[Tensors, dict[str, Any]]:
    q, k, v, tensors, text, block_size, *options = arguments
    given = dict(zip(_OPTIONS, options, strict=True), return_lse=True, in_operator=True)
    return _with_variant(Tensors(q, k, v), tensors, text, block_size, learned, given)


def _backward(*arguments: Any) -> list[torch.Tensor]:
    """Of q, k, v and the learned tensors."""
    results, learned = Results(*arguments[:4]), arguments[4]
    tensors, given = _unpack(arguments[5:], learned)
    options, flat = parse_options(tensors.q.shape[-1], **given), tensors.flat()
    found = backward.gradients(tensors, None, options, results, [x is not None for x in flat])
    pairs = zip(found, flat, strict=True)
    return [operators.laid_out(gradient, x) for gradient, x in pairs if gradient is not None]


def _fake_backward(*arguments: Any) -> list[torch.Tensor]:
    learned, q, k, v, tensors = arguments[4:9]
    return [torch.empty_like(x) for x in (q, k, v, *(tensors[slot] for slot in learned))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    q, k, v, tensors, *ctx.options = inputs
    backward.precision_for(ctx.options[2:][list(_OPTIONS).index("precision")])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, q, k, v, *tensors)
    ctx.learned = [slot for slot, x in enumerate(tensors) if x.requires_grad]


def _differentiate(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Any, ...]:
    out, lse, q, k, v, *tensors = ctx.saved_tensors
    results = Results.of(out, lse, grad_out, grad_lse)
    found = _attention_backward(*results, ctx.learned, q, k, v, tensors, *ctx.options)
    by_slot = dict(zip(ctx.learned, found[3:], strict=True))
    nothing: list[Any] = [[] if option == [] else None for option in ctx.options]
    return *found[:3], [by_slot.get(slot) for slot in range(len(tensors))], *nothing


_attention = tracing.operator(
    "flex_attention",
    f"({_ARGUMENTS}) -> (Tensor, Tensor)",
    lambda *arguments: _run(*_unpack(arguments, ())),
    operators.fake_forward,
)
_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward = tracing.operator(
    "flex_attention_backward",
    "(Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse, int[] learned, "
    f"{_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
