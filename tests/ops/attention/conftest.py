import pytest

from tests.support import DEVICES
from vortex_kernels.ops.attention import dispatch, hopper, tiles

TABLES = {"table": tiles.table, "int8_table": tiles.int8_table}


@pytest.fixture
def force_tiles(monkeypatch):
    """Lets small inputs take the paths of large ones: a given row of the tile table, tallest first,
    and so few SMs that each works through many tiles."""

    def force(height, multiprocessors):
        for name, table in TABLES.items():
            monkeypatch.setattr(tiles, name, lambda *key, t=table: t(*key)[: height + 1][-1:])
        monkeypatch.setattr(hopper, "_multiprocessors", lambda device: multiprocessors)
        monkeypatch.setattr(dispatch, "_plans", {})

    return force


@pytest.fixture(params=[*DEVICES, pytest.param("tall", marks=pytest.mark.hopper, id="kernel-tall")])
def every_path(request, force_tiles):
    """A device. The kernel runs once as it would choose, and once as for a large input."""
    if request.param == "tall":
        force_tiles(0, multiprocessors=3)
    return "cpu" if request.param == "cpu" else "cuda"
