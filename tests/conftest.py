import contextlib
import functools
import gc
import math
import os
import random
import signal
import subprocess
import zlib

import pytest
import torch

from tests.support import DEVICES, ROOT, Guarded
from vortex_kernels import tracing
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import verdicts

SLOW_SHARE = 8  # A run has one in so many of the `thorough` and `large` cases.


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="also run what slow tests leave out")
    parser.addoption("--case-seed", help="chooses the slow cases that run (default: the commit)")


@functools.cache
def case_seed(config):
    if config.getoption("case_seed") or not (ROOT / ".git").exists():
        return config.getoption("case_seed") or "0"
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)[:7]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("every_case"):
        terminalreporter.write_line(
            f"The slow cases were chosen by --case-seed {case_seed(config)}"
        )


def pytest_collection_modifyitems(config, items):
    """Leaves out slow cases, and others at the next commit.

    A `halved` test keeps its cases on one colour of a checkerboard. So each value of each parameter
    still runs, with half the values of the others.
    """

    def draw(name):
        return random.Random(f"{case_seed(config)} {name}").getrandbits(16)

    places, kept, left_out = {}, [], []
    for item in items:
        colour, marks = 0, {mark.name for mark in item.iter_markers()}
        if "halved" in marks:
            colour = draw(item.originalname)
            for name, value in item.callspec.params.items():
                seen = places.setdefault((item.function, name), {})
                colour += seen.setdefault(repr(value), len(seen))
        slow = "thorough" in marks or ("large" in marks and "gpu" not in marks)
        waits = colour % 2 or (slow and draw(item.nodeid) % SLOW_SHARE)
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
    else:  # A background job ignores SIGINT, and so would the programs that tests interrupt.
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
