"""Memos that keep a warm call down to one lookup and a launch.

A plan is the outcome of checking a call and choosing its kernel. It is filed under the call's
options and the `signature` of each tensor, which between them must decide everything in it.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TypeVar

import torch

from vortex_kernels.jit import KERNELS_DIR, Module, Template
from vortex_kernels.jit.constants import Constant

_Plan = TypeVar("_Plan")
_MAX_PLANS = 4096

# What `signature` raises for something that is not a strided tensor, and a lookup for an option
# that cannot be hashed. The checks then name the cause.
NO_SIGNATURE = (AttributeError, TypeError, RuntimeError)


def signature(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """All that a plan may depend on: not the data, and of the address only its alignment."""
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.data_ptr() & 15,
        tensor.requires_grad and torch.is_grad_enabled(),
    )


def typed(options: tuple[object, ...]) -> tuple[object, ...]:
    """Options as part of a key. `1 == 1.0 == True`, but not all three are accepted everywhere."""
    return options, *[typed(each) if type(each) is tuple else type(each) for each in options]


def remember(plans: dict[Hashable, _Plan], key: Hashable, plan: _Plan) -> _Plan:
    if key is not None:
        if len(plans) >= _MAX_PLANS:  # Decoding meets a new key length at every step.
            plans.clear()
        plans[key] = plan
    return plan


@functools.cache
def shipped_template(path: str) -> Template:
    """The template at `path` under kernels_cu."""
    name = path.removesuffix(".cu").replace("/", "_")
    return Template.from_file(KERNELS_DIR / path, name, allow_spills=True)  # Tests bound them.


@functools.cache
def shipped_module(path: str, device: torch.device, **constants: Constant) -> Module:
    """Like `specialize`, without looking for edits to the files on each call."""
    return shipped_template(path).specialize(device=device, **constants)
