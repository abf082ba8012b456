"""Times the attention kernel's tilings on one problem."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from vortex_kernels.checking import Referee, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning
from vortex_kernels.jit.tuning.search import Candidate, search
from vortex_kernels.ops.attention import dispatch, gpus, layout, tiles, tuned, versus_torch
from vortex_kernels.ops.attention.inputs import Inputs, check
from vortex_kernels.ops.attention.options import parse
from vortex_kernels.ops.attention.plan import KernelPlan, check_supported
from vortex_kernels.ops.attention.specialisation import builds, plan_launches, traits_of

# Less than this is noise, and the table's kernel is shared with other shapes.
_WORTHWHILE_GAIN = 1.02
# Other tiles send other blocks down the 8-bit softmax's slower path, which rounds differently.
_INT8_TOLERANCE = 0.05


def tune_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    mask: torch.Tensor | None = None,
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    precision: str = "exact",
) -> Tuning:
    """Times each tiling of this `attention` call, and remembers the best for this GPU model.

    `attention` and `ModelNew` then use it for the same sizes, dtype and options. Each tiling is
    checked against the untuned kernel, which wins unless it is beaten by 2%. The winner is then
    timed against torch, which `sdpa` goes by.
    """
    inputs = Inputs(q, k, v, mask, sinks)
    with torch.no_grad():
        sizes = check(inputs, None)
        options = parse(
            sizes.head_dim, causal, scale, window, softcap, precision, False, False, None
        )
        if not q.is_cuda:
            raise UnsupportedInput(f"q is on {q.device}; accepted for tuning: a CUDA GPU")
        gpu = gpus.describe(q.device)
        check_supported(inputs, sizes, precision, gpu)
        if 0 in sizes:
            raise UnsupportedInput("q, k or v is empty, so there is nothing to time")
        workspace = Workspace(layout.readable(inputs, precision))
    as_given = inputs, sizes, options
    inputs = Inputs(*workspace.arguments)
    sizes = layout.widened(sizes, inputs)
    traits = traits_of(inputs, sizes, options, gpu)

    def load(choice: tiles.Choice) -> Callable[..., torch.Tensor]:
        plan = KernelPlan(inputs, sizes, options, choice)
        return lambda *tensors: plan(Inputs(*tensors))[0]

    candidates = [
        Candidate(
            tuned.constants(choice),
            builds(
                plan_launches(inputs, sizes, options, gpu, choice),
                target.device_arch(q.device.index),
            ),
            functools.partial(load, choice),
        )
        for choice in tiles.alternatives(sizes, traits)
    ]
    tolerance = _INT8_TOLERANCE if traits.kernel.is_int8 else None
    with workspace.entered():
        referee = Referee(candidates[0].load(), workspace, tolerance, None, drop_in=True)
        trials = search(candidates, workspace, referee)
    best, usual = trials[0], next(t for t in trials if t.constants == candidates[0].constants)
    if best.time and usual.time and usual.time.median < _WORTHWHILE_GAIN * best.time.median:
        best = usual
    key = tuned.key(inputs, sizes, options, gpu)
    tuning = Tuning("attention", key, records.gpu_model(q.device), best.constants, trials, True)
    records.remember(key, tuning)
    if versus_torch.sdpa_can_express(*as_given):
        given = causal, scale, window, softcap, precision, False, False, None
        ours = functools.partial(dispatch.make_plan(as_given[0], given, None), as_given[0])
        versus_torch.measure(*as_given, ours)
    dispatch.forget_plans()
    return tuning
