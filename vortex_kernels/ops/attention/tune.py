"""Times the attention kernel's tilings on one problem."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.checking import Referee, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning
from vortex_kernels.jit.tuning.search import Candidate, search
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention import gpus, layout, limits, planner
from vortex_kernels.ops.attention.options import Causal, Precision, Window, parse
from vortex_kernels.ops.attention.problem import describe
from vortex_kernels.ops.attention.selection import cost_model, saved, verdicts
from vortex_kernels.ops.attention.selection.choice import Choice, choose
from vortex_kernels.ops.attention.tensors import Tensors, check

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
    given: dict[str, Any] = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    tensors = Tensors(q, k, v, mask, sinks)
    sizes = check(tensors, None)
    options = parse(sizes.head_dim, precision=precision, **given)
    if not q.is_cuda:
        raise UnsupportedInput(f"q is on {q.device}; accepted for tuning: a CUDA GPU")
    gpu = gpus.describe(q.device)
    limits.check_supported(tensors, sizes, precision, gpu)
    if 0 in sizes:
        raise UnsupportedInput("q, k or v is empty, so there is nothing to time")
    workspace = Workspace(layout.readable(tensors, precision))
    copies = Tensors(*workspace.arguments)
    usual = choose(describe(copies, layout.widened(sizes, copies), options, gpu, exact=True))

    def load(choice: Choice) -> Callable[..., torch.Tensor]:
        run = planner.bind(choice, q.device)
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
        referee = Referee(candidates[0].load(), workspace, tolerance, None, drop_in=True)
        trials = search(candidates, workspace, referee)
    best, untuned = trials[0], next(t for t in trials if t.constants == candidates[0].constants)
    if best.time and untuned.time and untuned.time.median < _WORTHWHILE_GAIN * best.time.median:
        best = untuned
    key = saved.key(usual.problem)
    tuning = Tuning("attention", key, records.gpu_model(q.device), best.constants, trials, True)
    records.remember(key, tuning)
    problem = describe(tensors, sizes, options, gpu, exact=True)
    if verdicts.can_measure(problem):
        verdicts.measure(problem, tensors, planner.make_plan(tensors, None, sizes, options).run)
    planner.forget_plans()
    return tuning
