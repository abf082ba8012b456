"""The search, with the real compiler. On the CPU, the candidates are host functions."""

import ctypes
import json
import os

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import echoed
from tests.support import run_python
from vortex_kernels import timing
from vortex_kernels.jit import batch

pytestmark = pytest.mark.usefixtures("tuning_folder")

HOST = vk.Template(
    """
static_assert(VALUE != 4, "<b>four</b> is no good");
VORTEX_ENTRY cudaError_t echo(cudaStream_t) { return cudaError_t(VALUE); }
""",
    name="host",
)
X = torch.arange(1.0, 7.0)


@pytest.fixture
def clock(monkeypatch):
    """A call takes as long as the number that it appends, so that no test depends on speed."""
    taken = []

    def milliseconds(work, calls, prepare):
        prepare()
        work()
        return [taken[-1]]

    monkeypatch.setattr(timing, "_cpu_ms", milliseconds)
    return taken


@pytest.fixture
def run(clock):
    def run(module, x):
        value = echoed(module)
        assert value == module.constants["VALUE"]
        clock.append({1: 5.0, 2: 3.0}.get(value, 1.0))
        if value == 5:
            raise RuntimeError("no launch")
        return torch.empty_like(x) if value == 6 else x * (3 if value == 3 else 2)

    return run


def tune(run, space=(1, 2), inputs=X, **options):
    options = {"reference": lambda x: 2 * x} | options
    return vk.autotune(HOST, {"VALUE": space}, run, inputs, **options)


def test_the_fastest_right_candidate_wins(run, cache, capfd):
    found = tune(run, range(1, 7))
    assert (found.constants, found.time.median, echoed(found.module)) == ({"VALUE": 2}, 3, 2)
    assert [trial.constants["VALUE"] for trial in found.trials] == [2, 1, 3, 4, 5, 6]
    wrong, broken, failing, idle = (trial.dropped for trial in found.trials[2:])
    assert wrong.startswith("disagrees: output is wrong in 6 of 6")
    assert broken.startswith("does not compile: host.cu(2): error") and "is no good" in broken
    assert failing == "does not run: RuntimeError: no launch"
    assert "unwritten" in idle
    assert "&lt;b&gt;four" in found._repr_html_() and "<b>" not in found._repr_html_()
    assert "winner" in repr(found).splitlines()[2]
    progress = capfd.readouterr().err
    assert "6/6" in progress and "compiling" not in progress


@pytest.mark.parametrize(
    ("fault", "words"),
    [("overrun", "past the end"), ("stale", "an earlier result"), ("tires", "is wrong")],
)
def test_a_quick_cheat_does_not_win(clock, monkeypatch, fault, words):
    kept, raced, race = [], [], timing.race
    monkeypatch.setattr(timing, "race", lambda *x: (race(*x), raced.append(True))[0])

    def run(module, x):
        clock.append(float(echoed(module)))
        out = torch.empty_like(x).copy_(2 * x)
        if echoed(module) == 2:
            return out
        if fault == "overrun":
            ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
        kept.append(out)
        return {"stale": kept[0], "tires": 0 * out if raced else out}.get(fault, out)

    found = tune(run, inputs=X / 7)
    assert found.constants == {"VALUE": 2} and words in found.trials[-1].dropped


def test_the_winner_is_remembered_for_its_problem(run, clock):
    first = tune(run)
    clock.clear()
    again = tune(run, [2, 1], X + 1, reference=None)
    assert (first.remembered, again.remembered, again.trials) == (False, True, first.trials)
    assert again.module is first.module and not clock
    assert not tune(run, inputs=X[:3]).remembered
    assert not tune(run, inputs=X.double()).remembered
    assert not tune(run, [1]).remembered
    assert not tune(run, force=True).remembered
    assert [tune(run, inputs=X[:n], key=("any", 1)).remembered for n in (2, 4)] == [False, True]


def test_an_edited_source_is_tuned_afresh(run):
    tune(run, [1])
    edited = vk.Template(HOST._origin + "// edited", name="host")
    assert not vk.autotune(edited, [{"VALUE": 1}], run, X, reference=None).remembered


def test_a_remembered_winner_that_is_wrong_is_replaced(run):
    unchecked = tune(run, [1, 3], reference=None)
    assert unchecked.constants == {"VALUE": 3} and "No result was checked" in repr(unchecked)
    assert tune(run, [1, 3]).constants == {"VALUE": 1}


def test_written_buffers_are_restored_before_every_call(clock):
    def accumulate(module, total, x):
        assert torch.equal(total, X)
        total += x
        clock.append(1.0)

    total = X.clone()
    found = tune(accumulate, inputs=(total, X + 1), reference=lambda total, x: total.add_(x))
    assert all(trial.time for trial in found.trials)
    assert torch.equal(total, X)


def test_an_answer_left_in_a_buffer_does_not_pass_an_idle_candidate(clock):
    def run(module, out, x):
        clock.append(echoed(module))
        return out if echoed(module) == 1 else out.copy_(2 * x)

    assert tune(run, inputs=(2 * X, X), reference=lambda out, x: 2 * x).constants == {"VALUE": 2}


def test_when_no_candidate_is_left(run, tuning_folder):
    with pytest.raises(vk.CompileError, match=r"(?s)all 1 candidates.*is no good"):
        tune(run, [4])
    with pytest.raises(vk.UnsupportedInput, match=r"(?s)VALUE=3 disagrees.*VALUE=5 does not run"):
        tune(run, [3, 5])
    assert not tuning_folder.exists()


def test_a_missing_compiler_is_not_taken_for_a_bad_candidate(run, cache, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    with pytest.raises(vk.CompileError, match=r"^CUDA_HOME is /nowhere"):
        tune(run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": "text"}, "template is a str"),
        ({"run": None}, "run is a NoneType"),
        ({"reference": X}, "reference is a Tensor"),
        ({"space": {"VALUE": []}}, "no candidate"),
        ({"space": {"VALUE": range(10**12)}}, "too many candidates"),
        ({"space": {"VALUE": ["1; exit()"]}}, "VALUE is a str"),
        ({"space": {"value": [1]}}, "UPPER_CASE"),
        ({"space": {"OTHER": [1]}}, "never uses it"),
        ({"space": [1, 2]}, "space holds 1"),
    ],
)
def test_refusals(cache, changes, message):
    given = {"template": HOST, "space": {"VALUE": 1}, "run": print, "inputs": X, "reference": None}
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.autotune(**given | changes)
    assert not cache.exists()


@pytest.mark.parametrize(
    ("files", "jobs", "expected"),
    [
        ({}, "", 16),
        ({}, "3", 3),
        ({"meminfo": f"MemAvailable:   {5 * 2**20} kB"}, "", 5),
        ({"meminfo": "MemAvailable:   100 kB"}, "", 1),
        ({"cpu.max": "250000 100000"}, "", 3),
        ({"cpu.max": "max 100000", "memory.max": "max"}, "", 16),
        ({"memory.max": str(8 * 2**30), "memory.stat": f"anon {2**31}\nfile 5"}, "", 6),
    ],
)
def test_builds_are_bounded_by_cores_and_memory(monkeypatch, files, jobs, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    monkeypatch.setattr(batch, "_read", lambda path: files.get(path.name, ""))
    monkeypatch.setenv("MAX_JOBS", jobs)
    assert batch.workers() == expected


KERNEL = """
__global__ void __launch_bounds__(256) add(float* total, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (BLOCK == 32) total[1ll << 40] = 0;
  if (i < n && BLOCK != 64) total[i] += x[i];
}
"""


def add(module, total, x):
    block = module.constants["BLOCK"]
    module.add(total, x, len(x), grid=-(-len(x) // block), block=block)


@pytest.mark.gpu
def test_kernels(tuning_folder):
    inputs = torch.randn(2, 100_000, device="cuda")
    before, space = inputs.clone(), {"BLOCK": [64, 128, 256, 512]}
    found = vk.autotune(vk.Template(KERNEL), space, add, list(inputs), reference=torch.Tensor.add_)
    dropped = {trial.constants["BLOCK"]: trial.dropped for trial in found.trials if not trial.time}
    assert dropped.keys() == {64, 512}
    assert "inputs[0] is wrong" in dropped[64] and "block has 512 threads" in dropped[512]
    assert torch.equal(inputs, before)
    (file,) = tuning_folder.glob("*.json")
    assert json.loads(file.read_text())["gpu"] == torch.cuda.get_device_name()


@pytest.mark.gpu
def test_a_candidate_that_crashes_is_named():
    script = """
import torch, vortex_kernels as vk
from tests.jit.tuning.test_autotune import KERNEL, add
inputs = list(torch.randn(2, 100, device="cuda"))
vk.autotune(vk.Template(KERNEL), {"BLOCK": [32, 128]}, add, inputs, reference=torch.Tensor.add_)
"""
    last_error = run_python("-c", script, check=False).stderr.rpartition("Traceback")[2]
    assert "the candidate BLOCK=32 crashed on the GPU" in last_error
