"""What the pipeline's probes must return, worked out on the CPU."""

from __future__ import annotations

import torch

from vortex_kernels.probes.geometry import Geometry

_FP8_RUN = 1024
_PRIME = 251


def handoff(epochs: int, payload: bool, geometry: Geometry) -> torch.Tensor:
    """One block's row."""
    epoch = torch.arange(256)
    times = (epochs - epoch + 255) // 256  # that each value of the epoch's low byte comes
    read = 2 * epoch + ((epoch[:, None] + torch.arange(geometry.score_bytes)) % 256).sum(1)
    return torch.tensor(
        [epochs, payload * int((times * read).sum()), 0, 32 * geometry.consumer_warps]
    )


def tensor_issue(iterations: int, mode: int, geometry: Geometry) -> torch.Tensor:
    """One block's values."""
    values = torch.zeros(geometry.warps, dtype=torch.int64)
    if mode != 2:
        values[list(geometry.score_range)] = 32 * iterations
    if mode != 1:
        count = 1 + _FP8_RUN - abs(iterations % (2 * _FP8_RUN) - _FP8_RUN)
        bits = torch.tensor([count, count], dtype=torch.float16).view(torch.int32)
        values[list(geometry.consumer_range)] = int(bits)
    return values


def registers(blocks: int, iterations: int, role: int, geometry: Geometry) -> torch.Tensor:
    thread = torch.arange(geometry.threads)
    offset = (torch.arange(blocks)[:, None] + thread) % _PRIME
    result = torch.zeros(blocks, geometry.threads, dtype=torch.float32)
    for idle_in, warps, counts in (
        (1, geometry.score_range, (32, 16)),
        (0, geometry.consumer_range, (128,)),
    ):
        if role != idle_in:
            threads = slice(32 * warps.start, 32 * warps.stop)
            for count in counts:
                result[:, threads] += _state_sums(count, iterations)[offset[:, threads]]
    return result


def _state_sums(count: int, iterations: int) -> torch.Tensor:
    """For each starting offset. A step is linear, so many steps are a power of its matrix."""
    step = torch.eye(count, dtype=torch.float64)
    for i in range(count):
        step[i] += step[(i + 1) % count]
    state = (torch.arange(count)[:, None] ** 2 + torch.arange(_PRIME)).double() % _PRIME
    for bit in range(iterations.bit_length()):
        if iterations >> bit & 1:
            state = step @ state % _PRIME
        step = step @ step % _PRIME
    return state.sum(0).float()
