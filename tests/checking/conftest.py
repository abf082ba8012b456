import pytest
import torch

from vortex_kernels.checking import stopwatch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def x(request, monkeypatch):
    """An input on each device. Each round of timing is one pair of calls."""
    monkeypatch.setattr(stopwatch, "ROUND_SECONDS", 0)
    return torch.randn(20, 30, device=request.param)
