"""Launches the probes of the Vortex pipeline, on the current stream and without waiting."""

from __future__ import annotations

import math

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import Module, target
from vortex_kernels.ops.buffers import empty
from vortex_kernels.ops.shipped import shipped_module
from vortex_kernels.probes import limits
from vortex_kernels.probes.geometry import (
    DEFAULT,
    Geometry,
    checked_geometry,
    handoff_constants,
    role_constants,
)
from vortex_kernels.probes.limits import Device, Feature

HANDOFF_SOURCE = "probes/handoff.cu"
TENSOR_SOURCE = "probes/tensor_issue.cu"
REGISTER_SOURCE = "probes/registers.cu"
ROLE_KERNELS = ("score_role", "consumer_role", "both_roles")
# In the order of probe_kernel_attributes' rows.
KERNELS = ("named_handoff", "mbarrier_handoff", "tensor_issue", *ROLE_KERNELS)
MAX_CHAINS = 8


def launch_handoff_probe(
    blocks: int, epochs: int, payload: bool, *, device: Device = None, geometry: Geometry = DEFAULT
) -> torch.Tensor:
    """Passes slots from the producers to the consumers through named barriers.

    With `payload`, the producers fill each slot and the consumers check it. Returns int64
    `[blocks, 4]`: epochs completed, the first consumer's sum, mismatches, and consumers finished.
    """
    return _hand_off("named_handoff", blocks, epochs, payload, device, geometry)


def launch_mbarrier_handoff_probe(
    blocks: int,
    epochs: int,
    payload: bool,
    *,
    per_warp: bool = False,
    device: Device = None,
    geometry: Geometry = DEFAULT,
) -> torch.Tensor:
    """The same through mbarriers. Every thread arrives or, with `per_warp`, one of each warp."""
    kernel = "per_warp_handoff" if _switch("per_warp", per_warp) else "mbarrier_handoff"
    return _hand_off(kernel, blocks, epochs, payload, device, geometry)


def launch_tensor_issue_probe(
    blocks: int,
    iterations: int,
    mode: int,
    *,
    chains: int = 1,
    device: Device = None,
    geometry: Geometry = DEFAULT,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs INT8 `mma.sync` in the score warps, and FP8 in the consumer warps.

    `mode` is 0 for both, 1 for INT8 alone and 2 for FP8 alone. Each iteration adds one product to
    each of `chains` independent accumulators. Returns int64 `values [blocks, warps]`, a word of
    each warp's accumulator or 0 if it was idle, and `clocks [blocks, warps, 2]`, its start and end.
    """
    geometry = checked_geometry(geometry)
    mode = limits.checked_integer("mode", mode, 0, 2, " (both, INT8 alone, FP8 alone)")
    chains = limits.checked_integer("chains", chains, 1, MAX_CHAINS)
    blocks, iterations = limits.checked_work(blocks, "iterations", iterations)
    gpu = limits.gpu(device)
    (Feature.INT8_MMA if mode == 1 else Feature.FP8).require(gpu)
    values = empty([blocks, geometry.warps], torch.int64, gpu)
    clocks = empty([blocks, geometry.warps, 2], torch.int64, gpu)
    _tensor_module(gpu, geometry, chains).tensor_issue(
        values, clocks, iterations, mode != 2, mode != 1, 0, grid=blocks, block=geometry.threads
    )
    return values, clocks


def launch_register_probe(
    blocks: int, iterations: int, role: int, *, device: Device = None, geometry: Geometry = DEFAULT
) -> torch.Tensor:
    """Keeps a role's state live through a recurrence.

    `role` is 0 for the score warps, 1 for the consumers, and 2 for both in one kernel. Returns fp32
    `[blocks, threads]`: the sum of each thread's state, or 0 if it was idle.
    """
    geometry = checked_geometry(geometry)
    role = limits.checked_integer("role", role, 0, 2, " (score, consumer, both)")
    # Many warps share the SM's issue slots, and past 15 the consumers' state spills.
    weight = 1 if geometry.warps <= DEFAULT.warps else 4 if geometry.warps < 16 else 64
    blocks, iterations = limits.checked_work(blocks, "iterations", iterations, weight=weight)
    gpu = limits.gpu(device)
    result = empty([blocks, geometry.threads], torch.float32, gpu)
    kernel = getattr(_register_module(gpu, geometry), ROLE_KERNELS[role])
    kernel(result, iterations, grid=blocks, block=geometry.threads)
    return result


def probe_kernel_attributes(
    dynamic_shared_bytes: int, *, device: Device = None, geometry: Geometry = DEFAULT
) -> torch.Tensor:
    """What the driver says of each kernel, as int64 `[6, 8]` on the CPU. Waits for the stream.

    Rows: the two handoffs, tensor issue, and roles 0 to 2. Columns: registers, static shared bytes,
    local bytes, most threads per block, binary version, PTX version, most dynamic shared bytes, and
    resident blocks per SM. `dynamic_shared_bytes` applies to the handoffs only.
    """
    geometry = checked_geometry(geometry)
    gpu = limits.gpu(device)
    limit = limits.shared_memory_limit(gpu)
    shared_bytes = limits.checked_integer(
        "dynamic_shared_bytes", dynamic_shared_bytes, 0, limit, f", the limit of {gpu}"
    )
    rows = empty([len(KERNELS), 8], torch.int64, gpu)
    _handoff_module(gpu, geometry).describe(rows[:2], shared_bytes, limit)
    _tensor_module(gpu, geometry, 1).describe(rows[2])
    _register_module(gpu, geometry).describe(rows[3:])
    if Feature.MBARRIER.missing_on(target.device_arch(gpu.index)):
        rows[1:3] = 0  # Those two kernels are empty there.
    return rows.cpu()


def check_fits(geometry: Geometry, gpu: torch.device) -> None:
    if geometry.shared_bytes > (limit := limits.shared_memory_limit(gpu)):
        raise UnsupportedInput(
            f"the slots take {geometry.shared_bytes:,} bytes of shared memory; "
            f"accepted: up to {limit:,}, the limit of {gpu}"
        )


def _hand_off(
    kernel: str, blocks: int, epochs: int, payload: bool, device: Device, geometry: Geometry
) -> torch.Tensor:
    geometry, payload = checked_geometry(geometry), _switch("payload", payload)
    checked_bytes = 32 * geometry.consumer_warps * geometry.score_bytes
    weight = math.ceil(max(geometry.slot_bytes, checked_bytes) / DEFAULT.slot_bytes)
    blocks, epochs = limits.checked_work(blocks, "epochs", epochs, least=2, weight=weight)
    gpu = limits.gpu(device)
    if kernel != "named_handoff":
        Feature.MBARRIER.require(gpu)
    check_fits(geometry, gpu)
    result = empty([blocks, 4], torch.int64, gpu)
    launch = getattr(_handoff_module(gpu, geometry), kernel)
    shared_bytes = geometry.shared_bytes
    launch(result, epochs, payload, grid=blocks, block=geometry.threads, shared_bytes=shared_bytes)
    return result


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise UnsupportedInput(f"{name} is {value!r}; accepted: True or False")
    return bool(value)


def _handoff_module(gpu: torch.device, geometry: Geometry) -> Module:
    return shipped_module(HANDOFF_SOURCE, gpu, **handoff_constants(geometry))


def _tensor_module(gpu: torch.device, geometry: Geometry, chains: int) -> Module:
    return shipped_module(TENSOR_SOURCE, gpu, **role_constants(geometry), CHAINS=chains)


def _register_module(gpu: torch.device, geometry: Geometry) -> Module:
    return shipped_module(REGISTER_SOURCE, gpu, **role_constants(geometry))
