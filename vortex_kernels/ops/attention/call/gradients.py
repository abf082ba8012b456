"""The problem of a backward pass, and the tensors that it takes beside the call's own."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from vortex_kernels.ops.attention.call import layout
from vortex_kernels.ops.attention.call.problem import Problem


class Upstream(NamedTuple):
    """What the forward pass returned, and the gradient of each."""

    out: torch.Tensor
    lse: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None

    @classmethod
    def of(cls, out: torch.Tensor, lse: torch.Tensor, *gradients: torch.Tensor | None) -> Upstream:
        """Takes gradients as autograd gives them, with None for a result that was not used."""
        grad_out, grad_lse = gradients
        return cls(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)

    def readable(self) -> Upstream:
        """Returns these, with a copy in place of each that a kernel cannot read as it lies."""
        out, grad_out = layout.readable_rows(self.out), layout.readable_rows(self.grad_out)
        return self._replace(out=out, grad_out=grad_out)


class Wanted(NamedTuple):
    """What is asked for beside the gradients of q, k and v."""

    deterministic: bool = False
    mask_gradient: bool = False
    sink_gradient: bool = False
    captured_gradient: bool = False  # A score function reads a tensor that needs one.


class Backward(NamedTuple):
    """All that the passes of a backward kernel depend on."""

    forward: Problem
    wanted: Wanted = Wanted()
    orders: tuple[tuple[int, ...], ...] = ((), ())  # The axes of k in memory, and those of v.
    lse_gradient: bool = False

    @property
    def row_terms(self) -> int:
        """How many numbers are kept for each query."""
        mask = self.forward.mask
        return 2 + ((mask is not None and mask.is_bias) or self.forward.changes_scores)

    @property
    def transposed(self) -> Problem:
        """The forward problem with its keys as the queries, and its queries as the keys."""
        problem = self.forward
        sizes, options, mask = problem.sizes, problem.options, problem.mask
        if mask:
            batch, heads, queries, keys = mask.broadcast
            mask = mask._replace(broadcast=(batch, heads, keys, queries), in_pairs=False)
        lengths = {"query_len": sizes.key_len, "key_len": sizes.query_len}
        return problem._replace(
            sizes=sizes._replace(kv_heads=sizes.heads, **lengths),
            options=replace(options, left=options.right, right=options.left),
            mask=mask,
        )
