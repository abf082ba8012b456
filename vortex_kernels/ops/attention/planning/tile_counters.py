"""The counters from which a persistent kernel's thread blocks claim tiles of uneven cost."""

from __future__ import annotations

import torch

from vortex_kernels import torch_private
from vortex_kernels.jit import target

_kept: dict[tuple[int, int], torch.Tensor] = {}


def new(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def kept(device: torch.device) -> torch.Tensor:
    """Returns a zero that no kernel running at the same time shares. Kernels leave it at zero."""
    stream = torch_private.raw_stream(device.index)
    # The default stream cannot be captured. A graph may be replayed on any stream.
    if stream and target.is_capturing(device):
        return new(device)
    if (counter := _kept.get((device.index, stream))) is None:
        counter = _kept[device.index, stream] = new(device)
    return counter
