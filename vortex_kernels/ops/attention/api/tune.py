"""Times the attention kernel's tilings on one problem."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from vortex_kernels.checking import Referee, Tolerances, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning
from vortex_kernels.jit.tuning.search import Candidate, search
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.options import Causal, Precision, Request, Window
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.planning import forward
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import cost_model, saved, verdicts
from vortex_kernels.ops.attention.planning.selection.choice import Choice, choose

# Less than this is noise, and the table's kernel is shared with other shapes.
_WORTHWHILE_GAIN = 1.02
# Other tiles send other blocks down the 8-bit softmax's slower path, which rounds differently.
_INT8_TOLERANCE = 0.05


@torch.no_grad()
def tune_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: Causal = False,
    scale: float | None = None,
    mask: torch.Tensor | None = None,
    window: Window = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    precision: Precision = "exact",
) -> Tuning:
    """Times each tiling of this `attention` call, and remembers the best for this GPU model.

    `attention` and `ModelNew` then use it for the same sizes, dtype and options. Each tiling is
    checked against the untuned kernel, which wins unless it is beaten by 2%. The winner is then
    timed against torch, which `sdpa` goes by.
    """
    call = Call(
        Tensors(q, k, v, mask, sinks), Request(causal, scale, window, softcap, precision), BATCHED
    )
    sizes, options = call.check()
    if not q.is_cuda:
        raise UnsupportedInput(f"q is on {q.device}; accepted for tuning: a CUDA GPU")
    if 0 in sizes:
        raise UnsupportedInput("q, k or v is empty, so there is nothing to time")
    gpu, workspace = gpus.describe(q.device), Workspace(layout.readable(call.tensors, precision))
    on_copies = call.with_tensors(Tensors(*workspace.arguments))
    usual = choose(on_copies.describe(layout.widened(sizes), options, gpu, exact=True))

    def load(choice: Choice) -> Callable[..., torch.Tensor]:
        run = forward.bind(choice, q.device)
        return lambda *arguments: run(Tensors(*arguments))[0]

    candidates = []
    for config in cost_model.alternatives(usual.kernel, usual.problem):
        choice = usual.with_config(config)
        builds = shipped.requests(choice.steps(), target.device_arch(q.device.index))
        candidates.append(
            Candidate(saved.constants(config), builds, functools.partial(load, choice))
        )
    tolerance = _INT8_TOLERANCE if usual.problem.options.precision == "int8" else None
    with workspace.entered():
        referee = Referee(candidates[0].load(), workspace, Tolerances(tolerance), drop_in=True)
        trials = search(candidates, workspace, referee)
    best, untuned = trials[0], next(t for t in trials if t.constants == candidates[0].constants)
    if best.time and untuned.time and untuned.time.median < _WORTHWHILE_GAIN * best.time.median:
        best = untuned
    key = saved.key(usual.problem)
    tuning = Tuning("attention", key, records.gpu_model(q.device), best.constants, trials, True)
    records.remember(key, tuning)
    PLANS.forget()  # So the verdict is on the winner.
    if verdicts.can_measure(problem := call.describe(sizes, options, gpu, exact=True)):
        verdicts.measure(problem, call.tensors, forward.plan_for(call).run)
    PLANS.forget()
    return tuning
