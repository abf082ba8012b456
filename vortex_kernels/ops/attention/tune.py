"""Times the attention kernel's tilings on one problem."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from vortex_kernels.checking import Referee, Workspace
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning
from vortex_kernels.jit.tuning.search import Candidate, search
from vortex_kernels.ops.attention import dispatch, hopper, layout, tiles, tuned
from vortex_kernels.ops.attention.inputs import Inputs, check
from vortex_kernels.ops.attention.options import parse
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
    checked against the untuned kernel, which wins unless it is beaten by 2%.
    """
    inputs = Inputs(q, k, v, mask, sinks)
    with torch.no_grad():
        sizes = check(inputs, None)
        options = parse(
            sizes.head_dim, causal, scale, window, softcap, precision, False, False, None
        )
        if not q.is_cuda:
            raise UnsupportedInput(f"q is on {q.device}; accepted for tuning: a Hopper GPU")
        hopper.check_supported(inputs, sizes)
        if 0 in sizes:
            raise UnsupportedInput("q, k or v is empty, so there is nothing to time")
        workspace = Workspace(layout.readable(inputs))
    inputs = Inputs(*workspace.arguments)
    sizes = sizes._replace(head_dim=inputs.q.shape[-1], value_dim=inputs.v.shape[-1])
    multiprocessors = hopper._multiprocessors(q.device)
    traits = traits_of(inputs, sizes, options)

    def load(choice: tiles.Choice) -> Callable[..., torch.Tensor]:
        plan = hopper.HopperPlan(inputs, sizes, options, choice)
        return lambda *tensors: plan(Inputs(*tensors))[0]

    candidates = [
        Candidate(
            tuned.constants(choice),
            builds(plan_launches(inputs, sizes, options, multiprocessors, choice)),
            functools.partial(load, choice),
        )
        for choice in tiles.alternatives(sizes, traits, multiprocessors)
    ]
    tolerance = _INT8_TOLERANCE if traits.int8 else None
    with workspace.entered():
        referee = Referee(candidates[0].load(), workspace, tolerance, None, drop_in=True)
        trials = search(candidates, workspace, referee)
    best, usual = trials[0], next(t for t in trials if t.constants == candidates[0].constants)
    if best.time and usual.time and usual.time.median < _WORTHWHILE_GAIN * best.time.median:
        best = usual
    key = tuned.key(inputs, sizes, options)
    tuning = Tuning("attention", key, records.gpu_model(q.device), best.constants, trials, True)
    records.remember(key, tuning)
    dispatch.forget_plans()
    return tuning
