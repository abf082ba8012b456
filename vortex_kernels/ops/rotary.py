"""The rotary embedding of new queries and keys, in one launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.launcher import LiveAxes, pack_live_axes
from vortex_kernels.jit.binding.steps import Argument, Step, View
from vortex_kernels.ops import checks, plans, shipped
from vortex_kernels.ops.attention.call.layout import readable_indices

SOURCE = "cache/rotary.cu"


class Inputs(NamedTuple):
    """q and k are `[B, tokens, heads, D]`, and the tables `[positions, pairs of columns]`."""

    q: Tensor
    k: Tensor
    rotary_cos: Tensor
    rotary_sin: Tensor
    first_positions: Tensor  # Where each sequence's new tokens begin.


_Run = Callable[[Inputs], tuple[Tensor, Tensor]]
_LIVE_AXES = pack_live_axes(LiveAxes(third_last=1), LiveAxes(third_last=2), *[LiveAxes()] * 3)
_plans: dict[Hashable, _Run] = {}


def rotate(inputs: Inputs, interleaved: bool, queries_advance: bool) -> tuple[Tensor, Tensor]:
    """Returns contiguous copies of q and k, whose first columns are turned in pairs.

    Args:
        interleaved: A pair is two neighbouring columns. Otherwise it has one column from each half
            of those that turn.
        queries_advance: Otherwise all of a sequence's queries are at its first position.
    """
    if not tracing.is_traced():
        return _eager(inputs, interleaved=interleaved, queries_advance=queries_advance)
    checks.refuse_gradients(inputs._asdict())
    return _operator(*inputs, interleaved, queries_advance)


def program(inputs: Inputs, **switches: bool) -> Callable[[Any], Any]:
    q, k = (View.of_input(i, 4, inputs.q.dtype) for i in (0, 1))
    cos, sin = (View.of_input(i, 2, inputs.rotary_cos.dtype) for i in (2, 3))
    turned = [View.of_buffer(x.sizes, x.dtype) for x in (q, k)]
    arguments: dict[str, Argument] = {
        "q": q,
        "k": k,
        "turned_q": turned[0],
        "turned_k": turned[1],
        "cos": cos,
        "sin": sin,
        "first_positions": View.of_input(4, 1, torch.int32),
        **switches,
    }
    title = f"the rotary embedding ({str(q.dtype).removeprefix('torch.')})"
    step = Step(SOURCE, "rotate", {"T": q.dtype, "TABLE_T": cos.dtype}, arguments, title)
    return shipped.bind([step], turned, inputs.q.device)


def _eager(inputs: Inputs, **switches: bool) -> tuple[Tensor, Tensor]:
    key, _ = launcher.signature(inputs, _LIVE_AXES, tuple(switches.values()))
    return (_plans.get(key) or plans.remember(_plans, key, _plan(inputs, switches)))(inputs)


def _plan(inputs: Inputs, switches: dict[str, bool]) -> _Run:
    _check(inputs)
    if not inputs.q.is_cuda:
        return lambda given: _in_pytorch(given, **switches)
    launch = program(inputs, **switches)
    if inputs.first_positions.dtype == torch.int32:
        return launch
    return lambda given: launch((*given[:-1], readable_indices(given.first_positions)))


def _check(inputs: Inputs) -> None:
    q, k, cos, sin, positions = inputs
    checks.check_tensors(inputs._asdict())
    checks.refuse_gradients(inputs._asdict())
    checks.check_same_dtype({"q": q, "k": k})
    checks.check_same_dtype({"rotary_cos": cos, "rotary_sin": sin})
    checks.check_axes("rotary_cos", cos, "positions", "rotary dim / 2")
    if q.dtype not in (torch.bfloat16, torch.float16) or cos.dtype not in (q.dtype, torch.float32):
        raise UnsupportedInput(
            f"q is {q.dtype} and rotary_cos {cos.dtype}; accepted: bfloat16 or float16, "
            "and the same or float32"
        )
    if sin.shape != cos.shape:
        raise UnsupportedInput(
            f"rotary_sin has shape {list(sin.shape)}, but rotary_cos has {list(cos.shape)}"
        )
    if positions.dtype not in (torch.int32, torch.int64):
        raise UnsupportedInput(f"first_positions is {positions.dtype}; accepted: int32 or int64")
    for name, x in (("q", q), ("k", k)):
        checks.check_axes(name, x, "batch", "tokens", "heads", "dim")
        batch, _, heads, dim = x.shape
        if (batch,) != positions.shape or not heads or dim % 2 or dim < 2 * max(1, cos.shape[1]):
            raise UnsupportedInput(
                f"{name} has shape {list(x.shape)}; accepted: a batch of {positions.numel()}, and "
                f"an even head dim, with two columns for each of rotary_cos's {cos.shape[1]}"
            )


def _in_pytorch(inputs: Inputs, interleaved: bool, queries_advance: bool) -> tuple[Tensor, Tensor]:
    rows, pairs = inputs.rotary_cos.shape
    firsts, seconds = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        firsts, seconds = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)

    def turned(x: Tensor, advances: bool) -> Tensor:
        positions = inputs.first_positions[:, None] + torch.arange(x.shape[1]) * advances
        if ((positions < 0) | (positions >= rows)).any():
            raise UnsupportedInput("rotary_cos and rotary_sin must have a row for each position")
        cos, sin = (table[positions][:, :, None].float() for table in inputs[2:4])
        out = x.clone(memory_format=torch.contiguous_format)
        out[..., firsts] = x[..., firsts] * cos - x[..., seconds] * sin
        out[..., seconds] = x[..., firsts] * sin + x[..., seconds] * cos
        return out

    return turned(inputs.q, queries_advance), turned(inputs.k, True)


_operator = tracing.operator(
    "rotary",
    "(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor first_positions, bool interleaved, "
    "bool queries_advance) -> (Tensor, Tensor)",
    lambda *x: _eager(Inputs(*x[:5]), interleaved=x[5], queries_advance=x[6]),
    lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)),
)
