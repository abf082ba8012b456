"""Checks the tensors that traced score and mask functions read, and adds them to a call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.variants.bounds import checks_for
from vortex_kernels.ops.attention.variants.program import Blocks, Variant, parse

MOST_CAPTURED = 20  # Each takes two of the launcher's inputs, and room among a kernel's parameters.


def with_variant(call: Call, text: str, block_size: Sequence[int], learned: Sequence[int]) -> Call:
    """Returns the call with its `Variant`, which says all that a plan depends on in its tensors.

    `text` is a FlexProgram's. With a `block_size`, a BlockMask's lists follow what that captures.
    """
    (q, k), tensors, count = call.tensors[:2], call.tensors.variant or (), len(parse(text).tensors)
    check_captured(text, tensors[:count], q.device)
    blocks = _checked_blocks(q, tensors[count:], *block_size) if block_size else None
    needed = checks_for(parse(text), tensors, (*q.shape[:3], k.shape[2]))
    return call.with_options(variant=Variant(text, blocks, tuple(learned), needed))


def check_captured(text: str, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    """Checks the captured tensors, which kernels then read with no other check."""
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


def _checked_blocks(
    q: torch.Tensor, lists: Sequence[torch.Tensor], queries: int, keys: int
) -> Blocks:
    """Describes a BlockMask's lists. Their values are checked where they are read."""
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
