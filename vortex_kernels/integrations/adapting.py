"""What the adapters for other packages' functions share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target


def switch(name: str, value: Any) -> bool:
    """Those packages also take 0, 1 and None for a boolean."""
    if isinstance(value, Tensor) or value not in (False, True, None):
        raise UnsupportedInput(f"{name} is {value!r}; accepted: True or False")
    return bool(value)


def number(value: Any) -> Any:
    """Returns the number in a tensor of one element, as those packages do. Others pass as given."""
    is_one = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    return value.item() if is_one else value


def longest(stated: Any, packed: Any) -> Any:
    """Returns `max_seqlen` as a number. It only guides the tiles, so a graph does not read it."""
    if not isinstance(stated, Tensor) or not isinstance(packed, Tensor):
        return stated
    in_graph = tracing.is_traced() or (stated.is_cuda and target.is_capturing(stated.device))
    return packed.shape[0] if in_graph else number(stated)


def window_of(window_size: Any) -> tuple[int | None, int | None] | None:
    """FlashAttention's window as ours. There, a side below 0 is unbounded."""
    try:
        left, right = map(number, window_size)
        if left < 0 and right < 0:
            return None
        return None if left < 0 else left, None if right < 0 else right
    except (TypeError, ValueError):
        raise UnsupportedInput(
            f"window_size is {window_size!r}; accepted: (left, right), with -1 for no bound"
        ) from None


def renamed(error: UnsupportedInput, names: Mapping[str, str]) -> UnsupportedInput:
    """One of our refusals, with the caller's names for the arguments. Quoted values stay."""
    text = re.sub(r"\B'[^']*'|\w+", lambda word: names.get(word[0], word[0]), str(error))
    return UnsupportedInput(text)


def forward_only(
    function: str, names: Mapping[str, str], inputs: Sequence[Any], run: Callable[[], Any]
) -> Any:
    """Returns `run()` for a function that has no gradient. A refusal gets the caller's `names`."""
    try:
        if not tracing.needs_gradient(inputs):
            return run()
        with torch.no_grad():
            result = run()
    except UnsupportedInput as error:
        raise renamed(error, names) from None
    return without_gradient(function, result, inputs)


def without_gradient(function: str, result: Any, inputs: Iterable[Any]) -> Any:
    """Returns the result of a function that has no gradient, though an input requires one.

    Models often run so, with no `torch.no_grad()`. It is an error only if `backward()` gets there.
    """
    needy = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    zero = _NoGradient.apply(function, *needy)
    return tuple(x + zero for x in result) if isinstance(result, tuple) else result + zero


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: str, *inputs: Tensor) -> Tensor:
        ctx.function, ctx.shapes = function, [x.shape for x in inputs]
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *(_no_gradient(grad, ctx.function).expand(shape) for shape in ctx.shapes)


def _refuse(grad: Tensor, function: str) -> Tensor:
    raise UnsupportedInput(f"backward() has reached {function}, which has no gradient")


# An operator raises when the backward pass runs, and not when torch.compile traces it.
_no_gradient = tracing.operator(
    "no_gradient", "(Tensor grad, str function) -> Tensor", _refuse, lambda grad, _: grad.clone()
)
