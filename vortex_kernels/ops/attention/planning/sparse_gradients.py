"""Plans the gradients of attention to chosen rows, on CUDA."""

from __future__ import annotations

import math
from typing import Any

import torch

from vortex_kernels.jit.binding.steps import ceil_div
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys import rows
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.kernels.sparse_gradients import SparseBackward
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.plans import remember

_OWNED_BYTES = 2**29  # A deterministic pass holds about so much of its terms at once.
_BY_TOKEN = "q", "indices", "counts", "extra_indices"


def gradients(call: Call, upstream: Upstream, needs: Tensors, deterministic: bool) -> Tensors:
    """Returns the gradients of q, and those of the caches and the sinks that are in `needs`."""
    flags = bool(needs.k), bool(needs.extra_cache)
    in_order = deterministic and any(flags)
    key, plan = PLANS.look_up(PLANS.backward, call, upstream, (*flags, in_order))
    kernel, program = plan or remember(PLANS.backward, key, _plan(call, upstream, flags, in_order))

    tensors, upstream = layout.readable(call.tensors), upstream.readable()
    caches: Any = tensors.k, tensors.extra_cache
    counts = [rows.count(x) if needed else 0 for x, needed in zip(caches, flags, strict=True)]
    sums = tensors.q.new_zeros(sum(counts), tensors.q.shape[2], dtype=torch.float32)
    if in_order and len(sums):
        dq, shifts = _in_order(
            program, kernel.tiling.rows, call.with_tensors(tensors), upstream, sums
        )
    else:
        dq, shifts = program(tensors.inputs(*upstream, sums, sums))
    each = zip(sums.split(counts), caches, flags, strict=True)
    found: Any = [kernel.rounded(own, cache) if needed else None for own, cache, needed in each]
    sinks = _sink_gradient(tensors.sinks, upstream.lse, shifts) if needs.sinks else None
    return Tensors(dq, found[0], None, sinks=sinks, extra_cache=found[1])  # type: ignore[arg-type]


def _plan(
    call: Call, upstream: Upstream, flags: tuple[bool, bool], in_order: bool
) -> tuple[SparseBackward, shipped.Launch]:
    device, sizes = call.tensors.q.device, call.keys.sizes(call.tensors)
    options = call.request.check(sizes.head_dim)
    problem = call.describe(sizes, options, gpus.describe(device), exact=False)
    problem = problem._replace(sizes=sizes._replace(batch=0, key_len=0))
    kernel = SparseBackward(problem, flags, upstream.grad_lse is not None, in_order)
    if (program := PLANS.launches.get((kernel, device))) is None:
        step, results = kernel.step_and_results()
        program = remember(PLANS.launches, (kernel, device), shipped.bind([step], results, device))
    return kernel, program


def _in_order(
    program: shipped.Launch,
    tile_rows: int,
    call: Call,
    upstream: Upstream,
    sums: torch.Tensor,
) -> list[torch.Tensor]:
    """Runs a few queries at a time. Their terms are kept apart, and then added in a fixed order."""
    tensors, found = call.tensors, []
    tokens, heads, _, _, room, width, _ = call.keys.sizes(tensors)
    tiles = ceil_div(heads, tile_rows)
    step = max(1, _OWNED_BYTES // max(1, 4 * tiles * room * width))
    for start in range(0, tokens, step):
        own = [x if x is None else x[start : start + step] for x in upstream]
        given = {name: getattr(tensors, name) for name in _BY_TOKEN}
        part = {name: x[start : start + step] for name, x in given.items() if x is not None}
        units = len(part["q"]) * tiles
        terms = sums.new_zeros(units * room, width)
        # Holes add zeros, to rows all over the sums. Additions to a single row would queue up.
        owners = torch.arange(len(terms), dtype=torch.int32, device=sums.device) % len(sums)
        found.append(
            program(tensors._replace(**part).inputs(*own, terms, owners.view(units, room)))
        )
        sums.index_put_((owners,), terms, accumulate=True)  # This sorts, and uses no atomics.
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _sink_gradient(sinks: Any, lse: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
    sinks = sinks.float().clamp(max=torch.finfo(torch.float32).max)
    return -((sinks - lse).exp() * shifts).sum(0).masked_fill(sinks == -math.inf, 0)
