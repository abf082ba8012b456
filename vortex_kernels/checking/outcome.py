"""The tensors that a call gives, by name, and how two such sets differ."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from vortex_kernels.checking.distance import Distance, Tolerances
from vortex_kernels.checking.places import where
from vortex_kernels.torch_private import pytree

Outcome = dict[str, torch.Tensor]


@dataclasses.dataclass
class Parts:
    """A result whose parts have their own names, in place of "output"."""

    by_name: dict[str, Any]


def tensors_in(result: Any, name: str = "output") -> Outcome:
    """Returns the tensors and numbers in a result. A list and a tuple are alike."""
    if isinstance(result, Parts):
        return {
            k: x for own, part in result.by_name.items() for k, x in tensors_in(part, own).items()
        }
    named = {}
    for path, leaf in pytree.tree_leaves_with_path(result):
        own = f"{name}{pytree.keystr(path)}"
        if isinstance(leaf, torch.Tensor):
            named[own] = leaf
        elif isinstance(leaf, int | float):
            named[own] = torch.tensor(leaf)
        elif dataclasses.is_dataclass(leaf):
            for field in dataclasses.fields(leaf):
                named |= tensors_in(getattr(leaf, field.name), f"{own}.{field.name}")
    return named


def mismatch(
    name: str, got: torch.Tensor | None, wanted: torch.Tensor | None, drop_in: bool
) -> str:
    """Returns a sentence if the two cannot be compared, or else "". A `drop_in` matches in more."""
    if got is None:
        return f"{name} is not returned, but the reference returns it"
    if wanted is None:
        return f"{name} is returned, but the reference does not return it"
    if type(got) not in (torch.Tensor, torch.nn.Parameter, type(wanted)):
        return f"{name} is a {type(got).__name__}, which could put off its work until it is read"
    for aspect in ("shape", "dtype", "device") if drop_in else ("shape",):
        if getattr(got, aspect) != getattr(wanted, aspect):
            return f"{name} has {aspect} {getattr(got, aspect)}, not {getattr(wanted, aspect)}"
    return ""


def in_words(
    name: str, got: torch.Tensor, wanted: torch.Tensor, found: Distance, tolerances: Tolerances
) -> str:
    """Returns a sentence on values that are not close, which says where the errors are."""
    if found.outside:
        count = f"{found.outside:,} of {wanted.numel():,} elements"
        place = where(tolerances.outside(got, wanted))
        return f"{name} is wrong in {count}, by up to {found.largest:.3g}{place}"
    place = where(Tolerances(found.allowed_l2, 0).outside(got, wanted))
    return (
        f"{name} is off by {found.relative_l2:.3g} of its norm, where {found.allowed_l2:.3g} is "
        f"allowed, though no element is far off beside the largest. The errors are{place[1:]}"
    )
