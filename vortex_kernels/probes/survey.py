"""Runs every probe that a GPU can, and puts the report together."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from vortex_kernels._version import __version__
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import batch, target
from vortex_kernels.jit.constants import Constant
from vortex_kernels.jit.report import resources
from vortex_kernels.ops.shipped import shipped_template
from vortex_kernels.probes import conclusions, hardware_limits, limits, pipeline, pipeline_costs
from vortex_kernels.probes.geometry import (
    DEFAULT,
    Geometry,
    checked_geometry,
    handoff_constants,
    role_constants,
)
from vortex_kernels.probes.limits import Device, Feature
from vortex_kernels.probes.results import KernelUse, Measurement, Report


def report(
    *, device: Device = None, arch: str | None = None, geometry: Geometry = DEFAULT
) -> Report:
    """Measures `device`, or the current GPU, on its current stream. The GPU should be idle.

    With `arch`, or where there is no GPU, nothing runs, and the report has only what the compiler
    knows. It prints as a table, in a notebook too.
    """
    geometry = checked_geometry(geometry)
    if device is not None and arch is not None:
        raise UnsupportedInput("device and arch both came; accepted: one of them")
    gpu = None
    if arch is None and (device is not None or target.has_gpu()):
        gpu = limits.gpu(device)
        pipeline.check_fits(geometry, gpu)
    arch = target.current_arch(gpu) if arch is None else target.checked_arch(arch)
    libraries = _build(arch, geometry)

    probes = [*pipeline_costs.probes(geometry), *hardware_limits.probes()]
    skipped = {p.name: why for p in probes if p.needs and (why := p.needs.missing_on(arch))}
    measured: dict[str, Measurement] = {}
    resident: Sequence[int | None] = [None] * len(pipeline.KERNELS)
    if gpu is not None:
        with torch.cuda.device(gpu):
            pipeline_costs.check_roles(geometry)
            attributes = pipeline.probe_kernel_attributes(geometry.shared_bytes, geometry=geometry)
            resident = attributes[:, -1].tolist()
            for probe in probes:
                if probe.name not in skipped:
                    measured |= {result.name: result for result in probe.measure(probe.name)}

    kernels = _kernels(arch, libraries, resident)
    ceilings = conclusions.attention_ceilings(measured)
    return Report(
        gpu=None if gpu is None else torch.cuda.get_device_name(gpu),
        arch=arch,
        versions={"vortex_kernels": __version__, "torch": str(torch.__version__)},
        geometry=geometry,
        kernels=kernels,
        measurements=measured,
        skipped=skipped,
        ceilings=ceilings,
        conclusions=conclusions.draw(arch, geometry, kernels, measured, ceilings),
    )


def _build(arch: str, geometry: Geometry) -> list[Path]:
    """All at once. Those with the kernels that the report lists come first."""
    roles = role_constants(geometry)
    jobs: list[tuple[str, dict[str, Constant]]] = [
        (pipeline.HANDOFF_SOURCE, handoff_constants(geometry)),
        (pipeline.REGISTER_SOURCE, roles),
        (pipeline.TENSOR_SOURCE, {**roles, "CHAINS": 1}),
        (pipeline.TENSOR_SOURCE, {**roles, "CHAINS": pipeline.MAX_CHAINS}),
        (hardware_limits.INSTRUCTION_SOURCE, {}),
        (hardware_limits.MEMORY_SOURCE, {}),
    ]
    if not Feature.WGMMA.missing_on(arch):
        jobs.append((hardware_limits.WGMMA_SOURCE, {}))
    return batch.build_all(batch.Request(shipped_template(s), arch, c) for s, c in jobs)


def _kernels(
    arch: str, libraries: Sequence[Path], resident: Sequence[int | None]
) -> dict[str, KernelUse]:
    compiled = [kernel for library in libraries for kernel in resources(library)]
    absent = ("mbarrier_handoff", "tensor_issue") if Feature.MBARRIER.missing_on(arch) else ()
    kernels = {}
    for name, blocks in zip(pipeline.KERNELS, resident, strict=True):
        if name not in absent:
            used = next(kernel for kernel in compiled if name in kernel.name)
            kernels[name] = KernelUse(name, used.registers, used.spilled_bytes, blocks)
    return kernels
