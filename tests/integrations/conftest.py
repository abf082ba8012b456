import pytest

from tests.support import DEVICES
from vortex_kernels.integrations.sdpa import rule


@pytest.fixture(autouse=True)
def fresh_routes(fresh_plans, tuning_folder):
    """Each test chooses its own routes."""


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """`sdpa` takes our code wherever it can: the kernel on any GPU, or the CPU reference."""
    monkeypatch.setattr(rule, "runs_on", lambda device, precision: device.type != "meta")
    monkeypatch.setattr(rule, "where_torch_is_faster", lambda call, precision: None)
    return request.param


@pytest.fixture
def ours(device):
    """What a report calls our exact code there."""
    return "exact" if device == "cuda" else "reference"
