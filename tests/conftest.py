import contextlib
import gc
import math
import os
import zlib

import pytest
import torch

from tests.support import DEVICES, Guarded
from vortex_kernels import tracing
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import verdicts


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="also run what slow tests leave out")


def pytest_collection_modifyitems(config, items):
    """Of a `halved` test's cases, keeps those on one colour of a checkerboard. So each value of
    each parameter still runs, with half the values of the others."""
    places, kept, left_out = {}, [], []
    for item in items:
        colour, marks = 0, {mark.name for mark in item.iter_markers()}
        if "halved" in marks:
            for name, value in item.callspec.params.items():
                seen = places.setdefault((item.function, name), {})
                colour += seen.setdefault(repr(value), len(seen))
        waits = colour % 2 or "thorough" in marks or ("large" in marks and "gpu" not in marks)
        (left_out if waits and not config.getoption("every_case") else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = sorted(kept, key=place_in_the_run)


def place_in_the_run(item):
    """Neighbouring tests of attention need the same kernels, and workers would wait for each
    other's compiles. So these go last, and mixed."""
    mixed = item.get_closest_marker("gpu") and "/ops/attention/" in item.nodeid
    return zlib.crc32(item.nodeid.encode()) if mixed else -1


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps the user's cache out of it, unless VORTEX_CACHE_DIR asks for one. Workers share it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        if "VORTEX_CACHE_DIR" not in os.environ:
            patch.setenv("VORTEX_CACHE_DIR", str(shared / "kernel-cache"))
        patch.delenv("VORTEX_NO_COMPILE", raising=False)
        yield


@pytest.fixture(autouse=True)
def seed(request):
    """Each test has data of its own, and the same on every run."""
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))


@pytest.fixture(autouse=True)
def gpu_memory_given_back():
    """Workers share the GPU, and each would keep the memory of its largest test."""
    yield
    if torch.cuda.memory_reserved() > 2**29:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def loaded_launcher(session_cache):
    launcher.load(target.current_arch())


@pytest.fixture
def cache(tmp_path, monkeypatch, loaded_launcher):
    """An empty kernel cache. To save time, this process puts no launcher in it."""
    monkeypatch.setattr(launcher, "built_meanwhile", lambda arch: contextlib.nullcontext())
    monkeypatch.setenv("VORTEX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tuning_folder(tmp_path, monkeypatch):
    """An empty folder of tuning results, beside the kernels that tests share."""
    folder = tmp_path / "tuning"
    monkeypatch.setattr(records, "_folder", lambda: folder)
    verdicts._stored.cache_clear()
    yield folder
    verdicts._stored.cache_clear()


@pytest.fixture(params=DEVICES)
def device(request):
    """The CPU runs the reference, and CUDA the kernel. Test names say which."""
    return request.param


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Fills whatever an operation allocates with NaN, and checks the bytes around it afterwards."""
    allocated, real = [], torch.empty_strided

    def empty_strided(shape, strides, *, dtype, device, **others):
        if (
            others or tracing.is_traced() or torch.device(device).type == "meta"
        ):  # torch's own tracer calls it too.
            return real(shape, strides, dtype=dtype, device=device, **others)
        allocated.append(Guarded(math.prod(shape), dtype, device))
        return allocated[-1].inside.as_strided(shape, strides)

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    yield allocated
    assert all(buffer.guards_intact() for buffer in allocated)


@pytest.fixture
def fresh_plans():
    """No plan is shared with another test, which may have changed how they are made."""
    PLANS.forget()
    yield
    PLANS.forget()
