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
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import SINGLE, Sizes, Tensors
from vortex_kernels.ops.attention.kernels import backward_kernel_for
from vortex_kernels.ops.attention.kernels.steps.operands import BackwardOperands
from vortex_kernels.ops.attention.planning import sparse_gradients
from vortex_kernels.ops.attention.planning.plans import PLANS, Fields, keeps_lengths
from vortex_kernels.ops.attention.reference import backward as by_formula
from vortex_kernels.ops.attention.reference import gathered
from vortex_kernels.ops.attention.reference.forward import wide_dtype
from vortex_kernels.ops.buffers import memory_order
from vortex_kernels.ops.plans import remember

_ROOM_FOR_COPIES = 2**23  # The bytes that copies of one gradient may take. They should stay in L2.

_Run = Callable[[Tensors, Upstream], Sequence[Any]]


def gradients(call: Fields, upstream: Upstream, needed: Sequence[bool]) -> Sequence[Any]:
    """Returns the gradients of a checked call's flat tensors, at least as far as they are `needed`.

    Those of q, k and v are there even if they are not.
    """
    tensors, request, _ = call
    deterministic = request.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    if tensors.indices is not None:
        return _of_gathered(Call(*call), upstream, Tensors.of_flat(needed), deterministic)
    if tensors.k_rope is not None:
        return _in_two_parts(Call(*call), upstream, needed)
    asked = deterministic, *needed[3:5]  # The mask and the sinks follow q, k and v.
    key, run = PLANS.look_up(PLANS.backward, call, upstream, asked)
    return (run or _plan(key, Call(*call), upstream, Wanted(*asked)))(tensors, upstream)


def _of_gathered(call: Call, upstream: Upstream, needs: Tensors, deterministic: bool) -> Any:
    q = call.tensors.q
    if q.is_cuda and q.numel():
        return sparse_gradients.gradients(call, upstream, needs, deterministic)
    return gathered.gradients(call.request.check(q.shape[-1]).scale, call.tensors, upstream, needs)


def _in_two_parts(call: Call, upstream: Upstream, needed: Sequence[bool]) -> Tensors:
    """Returns the gradients of a call with `k_rope`, for which K is built."""
    whole = call.with_tensors(call.tensors.with_whole_keys())
    found = Tensors(*gradients(whole, upstream, needed)[:5])
    dk, rope = found.k.split([call.tensors.k.shape[-1], call.tensors.rope_dim], -1)
    return found._replace(k=dk, k_rope=rope.sum(1, keepdim=True, dtype=rope.dtype))


def has_kernel(dtype: torch.dtype, wanted: Wanted) -> bool:
    """Returns whether a backward kernel takes such CUDA tensors, if they are not empty."""
    in_no_order = wanted.mask_gradient or wanted.captured_gradient  # The kernels add to these so.
    return dtype.itemsize == 2 and not (wanted.deterministic and in_no_order)


def steps_of(backward: Backward) -> tuple[list[Step], BackwardOperands]:
    problem = backward.forward
    kernel = backward_kernel_for(problem)
    if not kernel.takes_all_keys:  # The others gain nothing from lengths that are baked in.
        problem = problem._replace(options=replace(problem.options, static=False))
        backward = backward._replace(forward=problem)
    passes = kernel.choose(backward)
    logger.debug("gradients of %s on %s: %s with %s", problem.title, problem.sizes, kernel, passes)
    operands = BackwardOperands(backward, passes.shares, passes.sum_queries)
    return kernel.steps(backward, passes, operands), operands


def _plan(key: Hashable, call: Call, upstream: Upstream, wanted: Wanted) -> _Run:
    (q, k), sizes = call.tensors[:2], call.keys.sizes(call.tensors)
    options = call.request.check(sizes.head_dim)
    learned = options.variant.learned if options.variant else ()
    wanted = wanted._replace(captured_gradient=bool(learned))
    run = None
    if q.is_cuda and q.numel() and k.numel() and sizes.batch and has_kernel(q.dtype, wanted):
        run = _plan_kernels(call, sizes, options, upstream, wanted)
        key = run and key  # A stand-in is not kept.
    run = run or functools.partial(by_formula.gradients, call.keys, options, wanted.sink_gradient)
    if wanted.mask_gradient or learned:
        run = functools.partial(_with_sums, run, wanted.mask_gradient, learned)
    return remember(PLANS.backward, key, run)


def _with_sums(
    run: Any, of_mask: bool, learned: Sequence[int], tensors: Tensors, upstream: Upstream
) -> Sequence[Any]:
    """Runs a pass that adds to the gradients of the mask or of captured tensors."""
    mask, own = tensors.mask, tensors.variant or ()
    grad_mask = None
    if of_mask and mask is not None:
        grad_mask = mask.new_zeros(mask.shape, dtype=wide_dtype(mask))
    sums = {i: own[i].new_zeros(own[i].shape, dtype=wide_dtype(tensors.q)) for i in learned}
    if sums:
        tensors = tensors._replace(variant=(*own, *sums.values()))
    dq, dk, dv, _, grad_sinks = run(tensors, upstream, grad_mask)
    found = Tensors(dq, dk, dv, grad_mask, grad_sinks)
    return *found[:SINGLE], *map(sums.get, range(len(own)))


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
    learned = len(options.variant.learned) if options.variant else 0

    def launch(tensors: Tensors, upstream: Upstream, grad_mask: Any = None) -> Sequence[Any]:
        return program(tensors.inputs(*upstream, grad_mask))

    def spread(tensors: Any, upstream: Upstream, grad_mask: Any) -> Sequence[Any]:
        read, sums = tensors.variant[:-learned], tensors.variant[-learned:]
        each = [_copies_of(total, backward.forward.gpu.multiprocessors) for total in sums]
        results = launch(tensors._replace(variant=(*read, *each)), upstream, grad_mask)
        for total, parts in zip(sums, each, strict=True):
            if len(parts) > 1:
                torch.sum(parts, 0, out=torch.atleast_1d(total))
        return results

    def run(tensors: Tensors, upstream: Upstream, grad_mask: Any = None) -> Sequence[Any]:
        if copied:
            tensors, upstream = layout.readable(tensors), upstream.readable()
        dq, dk, dv, _, sink_terms = (spread if learned else launch)(tensors, upstream, grad_mask)
        if operands.shares > 1:
            dk, dv = (_summed(x.unflatten(1, (-1, operands.shares))) for x in (dk, dv))
        if padded != sizes:
            dq, dk = dq[..., : sizes.head_dim], dk[..., : sizes.head_dim]
            dv = dv[..., : sizes.value_dim]
        return dq, dk, dv, None, None if sink_terms is None else sink_terms.sum((0, 2, 3))

    has_more = copied or operands.shares > 1 or wanted.sink_gradient or learned
    return run if has_more else launch


def _summed(shares: torch.Tensor) -> torch.Tensor:
    """Returns the sum along the third axis. torch's `sum` is slow on so short a one."""
    if shares.shape[2] == 2:
        return shares[:, :, 0] + shares[:, :, 1]
    return shares.sum(2, dtype=shares.dtype)


def _copies_of(sums: torch.Tensor, most: int) -> torch.Tensor:
    """Returns zeros for a captured tensor's gradient, with a first axis that counts copies."""
    sums, copies = torch.atleast_1d(sums), min(most, _ROOM_FOR_COPIES // sums.nbytes)
    return sums.new_zeros(copies, *sums.shape) if copies > 1 else sums[None]
