"""Times the pipeline's probes, with one block on each SM, and checks what they return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from vortex_kernels.probes import expected, pipeline
from vortex_kernels.probes.geometry import Geometry
from vortex_kernels.probes.limits import Feature
from vortex_kernels.probes.results import Measurement, measurement
from vortex_kernels.probes.sampling import Probe, check_equal, multiprocessors, sample

HANDOFFS = {
    "handoff.named": "named barriers",
    "handoff.mbarrier": "mbarriers, every thread arriving",
    "handoff.per_warp": "mbarriers, one thread of each warp arriving",
}
_STEPS = 10_000


def probes(geometry: Geometry) -> list[Probe]:
    handoff, mma = functools.partial(_handoff, geometry), functools.partial(_mma, geometry)
    mbarrier = pipeline.launch_mbarrier_handoff_probe
    per_warp = functools.partial(mbarrier, per_warp=True)
    return [
        Probe("handoff.named", functools.partial(handoff, pipeline.launch_handoff_probe)),
        Probe("handoff.mbarrier", functools.partial(handoff, mbarrier), Feature.MBARRIER),
        Probe("handoff.per_warp", functools.partial(handoff, per_warp), Feature.MBARRIER),
        Probe("mma.int8", functools.partial(mma, 1), Feature.INT8_MMA),
        Probe("mma.fp8", functools.partial(mma, 2), Feature.FP8),
        Probe("mma.both", functools.partial(mma, 0), Feature.FP8),
    ]


def check_roles(geometry: Geometry) -> None:
    """A register count means nothing unless the state was really kept."""
    for role, name in enumerate(pipeline.ROLE_KERNELS):
        found = pipeline.launch_register_probe(2, 100, role, geometry=geometry)
        check_equal(name, found, expected.registers(2, 100, role, geometry))


def _handoff(
    geometry: Geometry, launch: Callable[..., torch.Tensor], name: str
) -> Iterator[Measurement]:
    for payload in (False, True):
        runs = sample(
            functools.partial(launch, multiprocessors(), _STEPS, payload, geometry=geometry)
        )
        results = torch.stack([result for _, result in runs])
        check_equal(name, results, expected.handoff(_STEPS, payload, geometry))
        yield measurement(
            f"{name}.{'payload' if payload else 'empty'}",
            (1e9 * seconds / _STEPS for seconds, _ in runs),
            "ns",
            "the same, filled and checked" if payload else HANDOFFS[name],
        )


def _mma(geometry: Geometry, mode: int, name: str) -> Iterator[Measurement]:
    """For both kinds at once, the time is that of the warps which end last."""
    launch = functools.partial(
        pipeline.launch_tensor_issue_probe, multiprocessors(), _STEPS, mode, geometry=geometry
    )
    what = ("one of each at once", "an INT8 mma.sync", "an FP8 mma.sync")[mode]
    for chains, kind in ((1, "latency"), (pipeline.MAX_CHAINS, "throughput")):
        results = [result for _, result in sample(functools.partial(launch, chains=chains))]
        values, clocks = map(torch.stack, zip(*results, strict=True))
        check_equal(name, values, expected.tensor_issue(_STEPS, mode, geometry))
        spans = clocks[..., 1].amax(2) - clocks[..., 0].amin(2)
        yield measurement(
            f"{name}.{kind}",
            (spans.double().median(1).values / (_STEPS * chains)).tolist(),
            "clocks",
            f"{what}, in one chain" if chains == 1 else f"the same, in {chains} independent chains",
        )
