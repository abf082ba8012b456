"""The one path of an attention call, whether it is eager, needs a gradient or runs in an operator.

key -> hit:  plan.run(tensors)
    -> miss: check -> Problem -> Kernel -> Configs -> Steps -> Program -> plan
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.tuning import records
from vortex_kernels.log import logger
from vortex_kernels.ops import plans, shipped
from vortex_kernels.ops.attention import gpus, layout, limits, signature, tile_counters
from vortex_kernels.ops.attention.gradients import autograd
from vortex_kernels.ops.attention.options import Options, parse
from vortex_kernels.ops.attention.problem import describe, length_classes, packed_class
from vortex_kernels.ops.attention.reference import dropout, forward
from vortex_kernels.ops.attention.selection import baking, saved
from vortex_kernels.ops.attention.selection.choice import Choice, choose
from vortex_kernels.ops.attention.steps.views import Views
from vortex_kernels.ops.attention.tensors import Longest, Result, Sizes, Tensors, check
from vortex_kernels.ops.buffers import memory_order

Run = Callable[[Tensors], Result]

_BATCHED, _TOKENS_FIRST = signature.of_tensors(False), signature.of_tensors(True)


class Plan(NamedTuple):
    """`kernel` is "exact", "int8", "reference", or "torch" while ours is still being built."""

    run: Run
    kernel: str
    choice: Choice | None = None  # if `run` does nothing but launch it


memo: dict[Hashable, Any] = {}  # Whatever holds a plan is filed here, so that tuning forgets it.
_tuned_lengths: set[tuple[int, ...]] = set()


def plan_for(tensors: Tensors, longest: Longest | None, given: dict[str, Any]) -> Plan:
    """`given` holds keywords of `options.parse`, as the caller gave them.

    If it also holds `tokens_first`, then q, k, v and the output are `[B, S, H, D]`.
    """
    _, plan = look_up(tensors, longest, given)
    if plan is None:
        plan = _plan_anew(tensors, longest, **given)
        if plan.kernel != "torch":
            # Making it may have loaded the launcher, or tuning results, and so changed the key.
            plans.remember(memo, look_up(tensors, longest, given)[0], plan)
    return plan


def _plan_anew(
    tensors: Tensors, longest: Longest | None, tokens_first: bool = False, **given: Any
) -> Plan:
    if not tokens_first:
        sizes = check(tensors, longest)
        return make_plan(tensors, longest, sizes, parse(sizes.head_dim, **given))
    run, kernel, choice = _plan_anew(tensors.heads_first(), longest, **given)
    if choice is None:
        return Plan(functools.partial(through_views, run), kernel)
    choice = choice._replace(problem=choice.problem._replace(tokens_first=True))
    return Plan(bind(choice, tensors.q.device), kernel)


def through_views(run: Run, tensors: Tensors) -> Result:
    """Runs what takes `[B, H, S, D]` on `[B, S, H, D]`."""
    out, lse = run(tensors.heads_first())
    return out.transpose(1, 2), lse


def look_up(tensors: Tensors, longest: Longest | None, given: dict[str, Any]) -> tuple[Any, Any]:
    """The call's key, and what is filed under it. A call that must be refused has neither."""
    exact = given.get("static") is True or (longest and tensors.mask is not None)
    tokens_first = longest or tensors.k_rope is not None or "tokens_first" in given
    axes = _TOKENS_FIRST if tokens_first else _BATCHED
    found, lengths = launcher.signature(tensors, None if exact else axes, given)
    try:
        if longest:
            counts = *lengths, *longest
            # Slopes were checked against the exact number of sequences.
            offsets = () if tensors.alibi_slopes is None else lengths[2:]
            classes = counts if exact else map(_packed_class, counts)
            lengths = *map(type, longest), *classes, *offsets
        elif lengths:
            lengths = _classes(lengths)
        key = found and (found, lengths)
        return key, memo.get(key)
    except (TypeError, RuntimeError):  # For values that will be refused.
        return None, None


def forget_plans() -> None:
    memo.clear()
    _classes.cache_clear()


def make_plan(tensors: Tensors, longest: Longest | None, sizes: Sizes, options: Options) -> Plan:
    """For checked tensors. It serves all that have the same key."""
    q = tensors.q
    if options.may_bake and baking.admit(q, sizes, options.precision):
        options = replace(options, static=True, may_bake=False)
        _classes.cache_clear()
    if options.dropout_p and tensors.seed is None:
        seeded = tensors._replace(seed=q.new_empty(1, dtype=torch.int64))
        run, kernel, _ = make_plan(seeded, longest, sizes, options)
        return Plan(
            lambda given: run(given._replace(seed=dropout.new_seed(given.q.device))), kernel
        )
    learns = options.variant and options.variant.learned and torch.is_grad_enabled()
    if (learns or tracing.needs_gradient(tensors)) and not options.in_operator:
        options = autograd.forward_options(options)
        with torch.no_grad():
            run, kernel, _ = make_plan(tensors, longest, sizes, options)
        return Plan(functools.partial(autograd.attend, run, options, longest), kernel)
    if options.static and longest:
        raise UnsupportedInput("static is True, but packed lengths are only known on the device")
    in_pytorch = functools.partial(forward.attend, longest=longest, options=options)
    if not q.is_cuda:
        return Plan(in_pytorch, "reference")
    limits.check_supported(tensors, sizes, options.precision, gpus.describe(q.device))
    if sizes.value_dim == 0 and q.numel():
        raise UnsupportedInput("v has head dim 0; accepted: from 1 up")
    if q.numel() == 0 or sizes.batch == 0:
        return Plan(_without_queries, "exact")

    copies = layout.readable(tensors, options.precision)
    choice = choose_for(copies, layout.widened(sizes, copies), options)
    if not options.wait and not shipped.are_built(choice.steps(), q.device):
        return Plan(in_pytorch, "torch")
    run, kernel = bind(choice, q.device), choice.problem.options.precision
    if any(copy is not tensor for copy, tensor in zip(copies, tensors, strict=True)):
        return Plan(functools.partial(_through_copies, run, options.precision), kernel)
    return Plan(run, kernel, choice)


def choose_for(tensors: Tensors, sizes: Sizes, options: Options) -> Choice:
    """For CUDA tensors that the kernels can read as they lie."""
    device, model = tensors.q.device, records.gpu_model(tensors.q.device)
    if new := saved.lengths(model) - _tuned_lengths:
        _tuned_lengths.update(new)
        _classes.cache_clear()
    packed = tensors.query_starts is not None
    tuned = not packed and (sizes.query_len, sizes.key_len) in _tuned_lengths
    exact = tuned or options.static or (packed and tensors.mask is not None)
    problem = describe(tensors, sizes, options, gpus.describe(device), exact)
    choice = choose(problem, model if tuned else None)
    logger.debug("%s on %s: %s with %s", choice.problem.title, sizes, choice.kernel, choice.configs)
    return choice


def bind(choice: Choice, device: torch.device) -> Run:
    """Compiles what is missing. Lengths that come to the same launches share the result."""
    problem = choice.problem
    if not problem.options.static and problem.packed_tokens is None:
        queries = min(problem.sizes.query_len, 2)  # Messages tell decoding from the rest.
        problem = problem._replace(sizes=problem.sizes._replace(query_len=queries, key_len=0))
    key = choice._replace(problem=problem), device
    return memo.get(key) or plans.remember(memo, key, _bind(*key))


def _bind(choice: Choice, device: torch.device) -> Run:
    views = Views(choice.problem)
    steps = choice.kernel.steps(choice.problem, choice.configs, views)
    program = shipped.bind(steps, views.results, device)
    if choice.problem.pages or not any(config.claims_tiles for config in choice.configs):
        return (lambda given: program(given.inputs())) if choice.problem.variant else program
    counter = tile_counters.new if choice.problem.options.in_operator else tile_counters.kept
    return lambda tensors: program(tensors.inputs(counter(device)))


@functools.lru_cache(maxsize=4096)
def _classes(lengths: tuple[int, ...]) -> Hashable:
    exact = lengths in _tuned_lengths or lengths in baking.lengths
    return ("exact", lengths) if exact else length_classes(*lengths)


def _packed_class(count: Any) -> Any:
    return count if count is None or count < 1 else packed_class(int(count))


def _without_queries(tensors: Tensors) -> Result:
    q = tensors.q
    lse = torch.full(q.shape[:-1], -torch.inf, dtype=torch.float32, device=q.device)
    return layout.empty_output(q, tensors.v.shape[-1]).zero_(), lse


def _through_copies(run: Run, precision: str, tensors: Tensors) -> Result:
    q, value_dim = tensors.q, tensors.v.shape[-1]
    out, lse = run(layout.readable(tensors, precision))
    if (out.shape[-1], out.dtype, memory_order(out)) != (value_dim, q.dtype, memory_order(q)):
        out = layout.empty_output(q, value_dim).copy_(out[..., :value_dim])
    return out, lse
