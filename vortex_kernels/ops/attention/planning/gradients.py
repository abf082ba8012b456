"""Plans the gradients of exact attention: by a backward kernel where one fits, or by formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from vortex_kernels.jit.binding.steps import Step
from vortex_kernels.log import logger
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Backward, Upstream, Wanted
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors
from vortex_kernels.ops.attention.kernels import backward_kernel_for
from vortex_kernels.ops.attention.kernels.steps.operands import BackwardOperands
from vortex_kernels.ops.attention.planning import sparse_gradients
from vortex_kernels.ops.attention.planning.plans import PLANS, keeps_lengths
from vortex_kernels.ops.attention.reference import backward as by_formula
from vortex_kernels.ops.attention.reference import gathered
from vortex_kernels.ops.attention.reference.forward import wide_dtype
from vortex_kernels.ops.buffers import memory_order
from vortex_kernels.ops.plans import remember

# A run adds to fp32 sums for the mask's gradient, if given. It returns dq, dk, dv and the sinks'.
_Run = Callable[[Tensors, Upstream, Any], Sequence[Any]]


def gradients(call: Call, upstream: Upstream, needed: Sequence[bool]) -> list[torch.Tensor | None]:
    """Returns the gradient of each of a checked call's flat tensors, or None if not `needed`."""
    tensors, request, keys = call
    whole, mask, needs = tensors.with_whole_keys(), tensors.mask, Tensors.of_flat(needed)
    deterministic = request.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if type(keys) is Gathered:
        if tensors.q.is_cuda and tensors.q.numel():
            return _those(needed, sparse_gradients.gradients(call, upstream, needs, deterministic))
        scale = request.check(tensors.q.shape[-1]).scale
        return _those(needed, gathered.gradients(scale, tensors, upstream, needs))
    learned = request.variant.learned if request.variant else ()
    wanted = Wanted(deterministic, bool(needs.mask), bool(needs.sinks), bool(learned))
    call = call if whole is tensors else Call(whole, request, keys)
    key, run = PLANS.look_up(PLANS.backward, call, upstream, wanted)
    run = run or _plan(key, call, upstream, wanted)
    grad_mask = None
    if mask is not None and wanted.mask_gradient:
        grad_mask = mask.new_zeros(mask.shape, dtype=wide_dtype(mask))
    captured: Any = None
    if own := tensors.variant:
        sums = {i: own[i].new_zeros(own[i].shape, dtype=wide_dtype(tensors.q)) for i in learned}
        captured = tuple(map(sums.get, range(len(own))))
        whole = whole._replace(variant=(*own, *sums.values()))
    dq, dk, dv, grad_sinks = run(whole, upstream, grad_mask)
    rope = None
    if tensors.k_rope is not None:
        dk, rope = dk.split([tensors.k.shape[-1], tensors.rope_dim], -1)
        rope = rope.sum(1, keepdim=True, dtype=rope.dtype)
    return _those(needed, Tensors(dq, dk, dv, grad_mask, grad_sinks, k_rope=rope, variant=captured))


def _those(needed: Sequence[bool], found: Tensors) -> list[torch.Tensor | None]:
    return [gradient if need else None for gradient, need in zip(found.flat(), needed, strict=True)]


def has_kernel(dtype: torch.dtype, sizes: Sizes, wanted: Wanted) -> bool:
    """Returns whether a backward kernel takes such CUDA tensors, if they are not empty."""
    return (
        dtype.itemsize == 2
        and max(sizes.head_dim, sizes.value_dim) <= layout.WIDEST_ON_CHIP
        # The kernels add to the gradient of a mask or a captured tensor in no fixed order.
        and not (wanted.deterministic and (wanted.mask_gradient or wanted.captured_gradient))
    )


def steps_of(backward: Backward) -> tuple[list[Step], BackwardOperands]:
    problem = backward.forward
    kernel = backward_kernel_for(problem)
    if not kernel.takes_all_keys:  # The others gain nothing from lengths that are baked in.
        problem = problem._replace(options=replace(problem.options, static=False))
        backward = backward._replace(forward=problem)
    passes = kernel.choose(backward)
    logger.debug("gradients of %s on %s: %s with %s", problem.title, problem.sizes, kernel, passes)
    operands = BackwardOperands(backward, passes.shares)
    return kernel.steps(backward, passes, operands), operands


def _plan(key: Hashable, call: Call, upstream: Upstream, wanted: Wanted) -> _Run:
    (q, k), sizes = call.tensors[:2], call.keys.sizes(call.tensors)
    options = call.request.check(sizes.head_dim)
    in_pytorch = functools.partial(by_formula.gradients, call.keys, options, wanted.sink_gradient)
    run: _Run | None = in_pytorch
    if q.is_cuda and q.numel() and k.numel() and sizes.batch and has_kernel(q.dtype, sizes, wanted):
        run = _plan_kernels(call, sizes, options, upstream, wanted)
    return in_pytorch if run is None else remember(PLANS.backward, key, run)


def _plan_kernels(
    call: Call, sizes: Sizes, options: Options, upstream: Upstream, wanted: Wanted
) -> _Run | None:
    """Returns None while the kernels are being built, for a call that does not wait."""
    device, padded = call.tensors.q.device, layout.widened(sizes)
    copies, own_upstream = layout.readable(call.tensors), upstream.readable()
    copied = layout.any_copied(call.tensors + upstream, copies + own_upstream)
    call = call.with_tensors(copies)
    backward = Backward(
        call.describe(padded, options, gpus.describe(device), keeps_lengths(*call[:2])),
        wanted._replace(mask_gradient=wanted.mask_gradient and copies.mask is not None),
        orders=(memory_order(copies.k), memory_order(copies.v)),
        lse_gradient=upstream.grad_lse is not None,
    )
    steps, operands = steps_of(backward)
    if not call.request.wait and not shipped.are_built(steps, device):
        return None
    program = shipped.bind(steps, operands.results, device)

    def run(tensors: Tensors, upstream: Upstream, grad_mask: Any) -> Sequence[Any]:
        if copied:
            tensors, upstream = layout.readable(tensors), upstream.readable()
        sums = None if grad_mask is None else _broadcasting(grad_mask)
        dq, dk, dv, sink_terms = program(tensors.inputs(*upstream, sums))
        if operands.shares > 1:
            dk, dv = (_summed(x.unflatten(1, (-1, operands.shares))) for x in (dk, dv))
        if padded != sizes:
            dq, dk = dq[..., : sizes.head_dim], dk[..., : sizes.head_dim]
            dv = dv[..., : sizes.value_dim]
        return dq, dk, dv, None if sink_terms is None else sink_terms.sum((0, 2, 3))

    return run


def _summed(shares: torch.Tensor) -> torch.Tensor:
    """Returns the sum along the third axis. torch's `sum` is slow on so short a one."""
    if shares.shape[2] == 2:
        return shares[:, :, 0] + shares[:, :, 1]
    return shares.sum(2, dtype=shares.dtype)


def _broadcasting(sums: torch.Tensor) -> torch.Tensor:
    """Returns the sums on four axes, with a stride of 0 along those of size 1."""
    sums = layout.four_axes(sums)
    steps = [step * (size > 1) for size, step in zip(sums.shape, sums.stride(), strict=True)]
    return sums.as_strided(sums.shape, steps)
