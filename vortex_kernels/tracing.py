"""When a call must go through a torch operator, and how those are defined.

The dispatcher costs more than a launch, so plain eager calls go past it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from vortex_kernels import torch_private
from vortex_kernels.torch_private import (
    constant_when_compiled,
    dispatch_mode_count,
    has_tangents,
    is_jit_tracing,
)


def is_traced() -> bool:
    """Whether something records operators, and would miss a launch that goes past them."""
    # torch.export has a dispatch mode, where it does not use dynamo.
    return is_dynamo_compiling() or dispatch_mode_count() > 0 or is_jit_tracing() or has_tangents()


def is_run_by_dynamo() -> bool:
    """Whether torch.compile is calling this code for its own ends, and not tracing it."""
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    return torch_private.has_tracing_context()


def needs_gradient(tensors: Sequence[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                return True
    return False


@constant_when_compiled
def is_exporting() -> bool:
    """In torch 2.11, dynamo answers torch's own function with True under torch.compile too."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def has_memory_budget() -> bool:
    """Returns whether the graph being compiled may recompute anything, to save memory."""
    of_this_region = torch.fx.traceback.get_current_meta().get("custom", ())
    everywhere = torch_private.activation_memory_budget() < 1
    return everywhere or any("memory_budget" in str(name) for name in of_this_region)


def operator(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
) -> torch.library.CustomOpDef:
    """`torch.ops.vortex_kernels.<name>`. Outputs follow inputs' strides, so those must be kept."""
    defined = torch.library.custom_op(
        f"vortex_kernels::{name}",
        run,
        mutates_args=mutates,
        schema=schema,
        tags=[torch.Tag.needs_exact_strides],
    )
    defined.register_fake(fake)
    return defined
