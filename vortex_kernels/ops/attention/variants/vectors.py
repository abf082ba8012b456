"""Unrolls what a score or mask function does to a short vector, such as a token's coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.ops.attention.variants.lowering import Untranslatable

MOST_ELEMENTS = 16
Apply = Callable[..., torch.Tensor]  # Notes a function of torch's on single numbers.

_FOLDS = {
    **dict.fromkeys(["sum", "mean"], torch.add),
    **dict.fromkeys(["amax", "max"], torch.maximum),
    **dict.fromkeys(["amin", "min"], torch.minimum),
    "prod": torch.mul,
    "any": torch.bitwise_or,
    "all": torch.bitwise_and,
}
_PRODUCTS = ("dot", "inner", "matmul")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")
_ALSO_ELEMENTWISE = frozenset(
    "radd rsub rmul rdiv truediv rtruediv floordiv rfloordiv floor_divide mod rmod rpow and or xor "
    "invert max min to float double half bfloat16 long int bool detach contiguous".split()
)


def is_reduction(name: str, tensors: int) -> bool:
    """Returns whether a call with so many tensors makes one number of a vector."""
    return name in _PRODUCTS or (tensors == 1 and (name in _FOLDS or name in _NORMS))


@torch_private.constant_when_compiled
def is_elementwise(name: str) -> bool:
    known = getattr(torch.ops.aten, name, None)
    overloads = [getattr(known, each) for each in known.overloads()] if known else []
    return name in _ALSO_ELEMENTWISE or any(torch.Tag.pointwise in x.tags for x in overloads)


def reduced(
    apply: Apply,
    name: str,
    vectors: Sequence[Sequence[torch.Tensor]],
    order: Any,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns a reduction's result in `dtype`. `order` is that of a norm."""
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    terms, *others = [[apply(torch.Tensor.to, x, wide) for x in each] for each in vectors]
    if name in _NORMS:
        result = _norm(apply, terms, order)
    else:
        if others:
            terms = [apply(torch.mul, x, y) for x, y in zip(terms, others[0], strict=True)]
        result = _folded(apply, _FOLDS.get(name, torch.add), terms)
    if name == "mean":
        result = apply(torch.div, result, len(terms))
    return apply(torch.Tensor.to, result, dtype)


def _norm(apply: Apply, terms: Sequence[torch.Tensor], order: Any) -> torch.Tensor:
    if order in (1, math.inf):
        fold = torch.add if order == 1 else torch.maximum
        return _folded(apply, fold, [apply(torch.abs, x) for x in terms])
    if order not in (2, None, "fro"):
        raise Untranslatable(f"a norm has the order {order!r}; accepted: 1, 2 or inf")
    square = _folded(apply, torch.add, [apply(torch.mul, x, x) for x in terms])
    # As in torch, the derivative at 0 is 0.
    is_zero = apply(torch.eq, square, 0)
    root = apply(torch.sqrt, apply(torch.where, is_zero, 1.0, square))
    return apply(torch.where, is_zero, 0.0, root)


def _folded(apply: Apply, function: Any, terms: Sequence[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(lambda x, y: apply(function, x, y), terms)
