"""Plans a backward pass on our kernels, and finishes what their launches leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from vortex_kernels.jit.binding.steps import Step
from vortex_kernels.log import logger
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention import gpus, layout
from vortex_kernels.ops.attention.gradients.problem import Backward, BackwardViews, Wanted
from vortex_kernels.ops.attention.kernels import backward_kernel_for
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.problem import describe
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.tensors import Sizes, Tensors
from vortex_kernels.ops.buffers import memory_order

# Takes fp32 sums for the mask's gradient, or None. Returns dq, dk, dv and that of the sinks.
Run = Callable[[Tensors, Results, Any], Sequence[Any]]


def takes(dtype: torch.dtype, sizes: Sizes, wanted: Wanted) -> bool:
    """For CUDA tensors that are not empty."""
    return (
        dtype.itemsize == 2
        and max(sizes.head_dim, sizes.value_dim) <= layout.WIDEST_ON_CHIP
        # The kernels add to the gradient of a mask or a captured tensor in no fixed order.
        and not (wanted.deterministic and (wanted.mask_gradient or wanted.captured_gradient))
    )


def plan(
    tensors: Tensors, sizes: Sizes, options: Options, results: Results, wanted: Wanted
) -> Run | None:
    """None while the kernels are being built, for a call that does not wait."""
    device, given = tensors.q.device, (*tensors, *results)
    copies, own_results = _readable(tensors, results)
    copied = any(a is not b for a, b in zip(given, (*copies, *own_results), strict=True))
    exact = options.static or (tensors.query_starts is not None and tensors.mask is not None)
    padded = layout.widened(sizes, copies)
    problem = describe(copies, padded, options, gpus.describe(device), exact)
    backward = Backward(
        problem,
        wanted._replace(mask_gradient=wanted.mask_gradient and copies.mask is not None),
        orders=(memory_order(copies.k), memory_order(copies.v)),
        lse_gradient=results.grad_lse is not None,
    )
    steps, views = steps_of(backward)
    if not options.wait and not shipped.are_built(steps, device):
        return None
    program = shipped.bind(steps, views.results, device)

    def run(tensors: Tensors, results: Results, grad_mask: Any) -> Sequence[Any]:
        if copied:
            tensors, results = _readable(tensors, results)
        sums = None if grad_mask is None else _broadcasting(grad_mask)
        dq, dk, dv, sink_terms = program(tensors.inputs(*results, sums))
        if views.shares > 1:
            dk, dv = (_summed(x.unflatten(1, (-1, views.shares))) for x in (dk, dv))
        if padded != sizes:
            dq, dk = dq[..., : sizes.head_dim], dk[..., : sizes.head_dim]
            dv = dv[..., : sizes.value_dim]
        return dq, dk, dv, None if sink_terms is None else sink_terms.sum((0, 2, 3))

    return run


def steps_of(backward: Backward) -> tuple[list[Step], BackwardViews]:
    problem = backward.forward
    kernel = backward_kernel_for(problem)
    if not kernel.takes_all_keys:  # The others gain nothing from lengths that are baked in.
        problem = problem._replace(options=replace(problem.options, static=False))
        backward = backward._replace(forward=problem)
    passes = kernel.choose(backward)
    logger.debug("gradients of %s on %s: %s with %s", problem.title, problem.sizes, kernel, passes)
    views = BackwardViews(backward, passes.shares)
    return kernel.steps(backward, passes, views), views


def _readable(tensors: Tensors, results: Results) -> tuple[Tensors, Results]:
    out, grad_out = layout.readable_rows(results.out), layout.readable_rows(results.grad_out)
    return layout.readable(tensors, "exact"), results._replace(out=out, grad_out=grad_out)


def _summed(shares: torch.Tensor) -> torch.Tensor:
    """Along the third axis. torch's `sum` is slow on so short a one."""
    if shares.shape[2] == 2:
        return shares[:, :, 0] + shares[:, :, 1]
    return shares.sum(2, dtype=shares.dtype)


def _broadcasting(sums: torch.Tensor) -> torch.Tensor:
    """On four axes, with a stride of 0 along those of size 1."""
    sums = layout.four_axes(sums)
    steps = [step * (size > 1) for size, step in zip(sums.shape, sums.stride(), strict=True)]
    return sums.as_strided(sums.shape, steps)
