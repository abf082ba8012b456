import pytest
import torch

from tests.support import DEVICES
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import cost_model
from vortex_kernels.ops.attention.planning.selection.choice import Choice

TILINGS, DESCRIBE = cost_model.tilings, gpus.describe
ANY_BATCH = Choice.steps_for_any_batch


def on_gpu(*names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@pytest.fixture(autouse=True)
def only_the_tiles_in_use(monkeypatch):
    """A paged call would also build the tiles of other batches, which triples a test's time."""
    monkeypatch.setattr(Choice, "steps_for_any_batch", Choice.steps)


@pytest.fixture
def pretend(monkeypatch, fresh_plans):
    """Chooses kernels and tiles as for another GPU. They are compiled for the real one."""
    changes = {}

    def change(**fields):
        if "arch" in fields:
            real = DESCRIBE(torch.device("cuda", 0))
            other = real._replace(arch=fields["arch"])
            if other.shared_bytes > real.shared_bytes or (
                other.has_fp8_mma and real.capability < 89
            ):
                pytest.skip(f"this GPU cannot run the kernels of {other.arch}")
        changes.update(fields)
        monkeypatch.setattr(gpus, "describe", lambda device: DESCRIBE(device)._replace(**changes))
        PLANS.forget()

    return change


@pytest.fixture
def force_tiles(monkeypatch, pretend):
    """Lets small inputs take the paths of large ones: a given row of the tile table, tallest first,
    and so few SMs that each works through many tiles."""

    def force(height, multiprocessors):
        monkeypatch.setattr(
            cost_model, "tilings", lambda *given: TILINGS(*given)[: height + 1][-1:]
        )
        pretend(multiprocessors=multiprocessors)

    return force


@pytest.fixture
def take_path(pretend, force_tiles):
    """Returns the device of a path: a kernel, and whether it is tiled as for a large input."""

    def take(path):
        if path.startswith("portable"):
            pretend(arch="sm_89" if "rtx" in path else "sm_80")
        if path.endswith("tall"):
            force_tiles(0, multiprocessors=3)
        return "cpu" if path == "cpu" else "cuda"

    return take


@pytest.fixture(params=on_gpu("kernel", "portable-a100", "portable-rtx"))
def each_kernel(request, take_path):
    """This GPU's own kernels, and the portable ones with the tiles of either kind of card."""
    return take_path(request.param)


@pytest.fixture(params=[*DEVICES, *on_gpu("portable-a100")])
def device(request, take_path):
    return take_path(request.param)


@pytest.fixture(params=[*DEVICES, *on_gpu("kernel-tall", "portable-a100", "portable-rtx-tall")])
def every_path(request, take_path):
    return take_path(request.param)


@pytest.fixture
def launched(monkeypatch, fresh_plans):
    """The source and the constants of each attention kernel that a new plan has taken."""
    taken, real = [], shipped.bind

    def record(steps, *rest):
        taken.extend((s.source, s.constants) for s in steps if s.entry_point == "attend")
        return real(steps, *rest)

    monkeypatch.setattr(shipped, "bind", record)
    return taken
