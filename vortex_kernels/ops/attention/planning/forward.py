"""The one path of an attention call, whether it is eager, needs a gradient or runs in an operator.

key -> hit:  plan.run(tensors)
    -> miss: check -> Problem -> Kernel -> Configs -> Steps -> Program -> plan
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.tuning import records
from vortex_kernels.log import logger
from vortex_kernels.ops import overlap, shipped
from vortex_kernels.ops.attention.call import gpus, layout
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.keys.dense import TOKENS_FIRST, TokensFirst
from vortex_kernels.ops.attention.call.keys.gathered import Gathered
from vortex_kernels.ops.attention.call.options import Options, precision_with_gradient
from vortex_kernels.ops.attention.call.tensors import Result, Sizes, Tensors
from vortex_kernels.ops.attention.kernels.steps.operands import Operands
from vortex_kernels.ops.attention.planning import autograd, tile_counters
from vortex_kernels.ops.attention.planning.plans import PLANS, keeps_lengths
from vortex_kernels.ops.attention.planning.selection import baking, saved
from vortex_kernels.ops.attention.planning.selection.choice import Choice, choose
from vortex_kernels.ops.attention.reference import dropout, forward, gathered
from vortex_kernels.ops.buffers import memory_order
from vortex_kernels.ops.plans import remember

Run = Callable[[Tensors], Result]


class Plan(NamedTuple):
    """What serves all calls with one key."""

    run: Run
    kernel: str  # "exact", "int8", "reference", or "torch" while ours is still being built.
    choice: Choice | None = None  # It is here if `run` does nothing but launch it.


def plan_for(call: Call) -> Plan:
    """Returns the plan for a call, which it checks if it is new. Nothing is launched."""
    _, plan = PLANS.look_up(PLANS.forward, call)
    if plan is None:
        make = _plan if call.tensors.into is None else _plan_into
        plan = (_plan_tokens_first if call.keys is TOKENS_FIRST else make)(call)
        if plan.kernel != "torch":
            # Making it may have loaded the launcher, or tuning results, and so changed the key.
            remember(PLANS.forward, PLANS.look_up(PLANS.forward, call)[0], plan)
    return plan


def _plan_tokens_first(call: Call) -> Plan:
    run, kernel, choice = _plan(call.heads_first())
    if choice is not None:
        choice = choice._replace(problem=choice.problem._replace(tokens_first=True))
        return Plan(bind(choice, call.tensors.q.device), kernel)

    def through_views(tensors: Tensors) -> Result:
        out, lse = run(TokensFirst.transposed(tensors))
        return out.transpose(1, 2), lse

    return Plan(through_views, kernel)


def _plan_into(call: Call) -> Plan:
    """Returns a plan that leaves the output in the caller's tensor, and returns that."""
    run, kernel, _ = _plan(call)

    def run_into(tensors: Tensors) -> Result:
        assert tensors.into is not None
        _refuse_overlap(tensors.into, tensors)
        out, lse = run(tensors)
        if out is None:  # The kernel has written it.
            torch.autograd.graph.increment_version(tensors.into)
            return tensors.into, lse
        return tensors.into.copy_(out), lse

    return Plan(run_into, kernel)


def _refuse_overlap(out: torch.Tensor, tensors: Tensors) -> None:
    if not out.is_contiguous() and overlap.overlaps_itself(out):
        raise UnsupportedInput(f"out has strides {out.stride()}; accepted: distinct elements")
    if any(overlap.overlaps_in_storage(out, x) for x in tensors._replace(into=None).flat()):
        raise UnsupportedInput("out overlaps an input in memory; accepted: a place of its own")


def _plan(call: Call) -> Plan:
    (tensors, request, keys), (sizes, options), q = call, call.check(), call.tensors.q
    if request.may_bake and baking.claim(q, sizes, options.precision):
        return _plan(call.with_options(static=True, may_bake=False))
    if options.dropout_p and tensors.seed is None:
        seeded = tensors.with_seed(q.new_empty(1, dtype=torch.int64))
        (run, kernel, _), device = _plan(call.with_tensors(seeded)), q.device
        return Plan(lambda x: run(x.with_seed(dropout.new_seed(device))), kernel)
    learns = options.variant and options.variant.learned and torch.is_grad_enabled()
    if (learns or tracing.needs_gradient(tensors)) and not options.in_operator:
        precision = precision_with_gradient(options.precision)
        call = call.with_options(precision=precision, return_lse=True)
        with torch.no_grad():
            run, kernel, _ = _plan(call)
        return Plan(autograd.differentiable(run, call, options.return_lse), kernel)
    if options.static and tensors.query_starts is not None:
        raise UnsupportedInput("static is True, but packed lengths are only known on the device")
    reference: Any = gathered.attend if isinstance(keys, Gathered) else forward.in_pytorch
    in_pytorch = functools.partial(reference, keys=keys, options=options)
    if not q.is_cuda:
        return Plan(in_pytorch, "reference")
    if sizes.value_dim == 0 and q.numel():
        raise UnsupportedInput("v has head dim 0; accepted: from 1 up")
    if q.numel() == 0 or sizes.batch == 0:
        return Plan(functools.partial(forward.without_keys, keys), "exact")

    copies = layout.readable(tensors, options.precision)
    choice = _choose(call.with_tensors(copies), layout.widened(sizes), options)
    if not _is_ready(choice, request.wait, q.device):
        return Plan(in_pytorch, "torch")
    run, kernel = bind(choice, q.device), choice.problem.options.precision
    if layout.any_copied(tensors, copies):
        through = functools.partial(_through_copies, run, options.precision, keys, sizes.value_dim)
        return Plan(through, kernel)
    return Plan(run, kernel, choice)


def _choose(call: Call, sizes: Sizes, options: Options) -> Choice:
    """Returns the kernel and tiles for CUDA tensors that kernels can read as they lie."""
    q = call.tensors.q
    PLANS.tuned |= saved.lengths(model := records.gpu_model(q.device))
    tuned = q.dim() == 4 and (sizes.query_len, sizes.key_len) in PLANS.tuned
    problem = call.describe(
        sizes, options, gpus.describe(q.device), tuned or keeps_lengths(*call[:2])
    )
    choice = choose(problem, model if tuned else None)
    logger.debug("%s on %s: %s with %s", choice.problem.title, sizes, choice.kernel, choice.configs)
    return choice


def _is_ready(choice: Choice, wait: bool, device: torch.device) -> bool:
    """Returns whether to launch the choice. A cache also gets the kernels of all other batches."""
    if "paged" in choice.problem.features:
        (shipped.build if wait else shipped.are_built)(choice.steps_for_any_batch(), device)
        # PyTorch reads the lengths on the host, which a CUDA graph cannot hold.
        wait = wait or target.is_capturing(device)
    return wait or shipped.are_built(choice.steps(), device)


def bind(choice: Choice, device: torch.device) -> Run:
    """Returns what launches a choice, and compiles what is missing."""
    problem = choice.problem
    if not problem.options.static and problem.packed_tokens is None:
        queries = min(problem.sizes.query_len, 2)  # Messages tell decoding from the rest.
        problem = problem._replace(sizes=problem.sizes._replace(query_len=queries, key_len=0))
    key = choice._replace(problem=problem), device
    return PLANS.launches.get(key) or remember(PLANS.launches, key, _bind(*key))


def _bind(choice: Choice, device: torch.device) -> Run:
    kernel, problem, configs = choice
    operands = Operands(problem)
    program = shipped.bind(kernel.steps(problem, configs, operands), operands.results, device)
    if problem.source.is_scattered or not any(config.claims_tiles for config in configs):
        return (lambda tensors: program(tensors.inputs())) if problem.variant else program
    counter = tile_counters.new if problem.options.in_operator else tile_counters.kept
    return lambda tensors: program(tensors.inputs(counter(device)))


def _through_copies(run: Run, precision: str, keys: Keys, width: int, tensors: Tensors) -> Result:
    q, (out, lse) = tensors.q, run(layout.readable(tensors, precision))
    expected = width, q.dtype, keys.output_order(q)
    if out is not None and (out.shape[-1], out.dtype, memory_order(out)) != expected:
        out = keys.empty_results(tensors)[0].copy_(out[..., :width])
    return out, lse
