import runpy

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import compiles, kernels_in
from tests.support import ROOT, needs_gpu_memory, run_python, torchrun

EXPECTED = {
    "drop_in.py": "ModelNew matches SDPA",
    "compile_and_reuse.py": "second use: ",
    "deepseek_layer.py": "ModelNew matches Model",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_runs_and_the_second_run_compiles_nothing(name, cache, tmp_path):
    first, second = (run_python(ROOT / "examples" / name, cwd=tmp_path) for _ in range(2))
    assert EXPECTED[name] in first.stdout
    assert compiles(first.stderr) == len(kernels_in(cache)) <= 1
    assert compiles(second.stderr) == 0


def test_sequence_parallel():
    assert torchrun(2, ROOT / "examples/sequence_parallel.py").stdout.count("matches") == 2


def test_no_script_is_left_out():
    scripts = {path.name for path in ROOT.glob("examples/*.py")}
    assert scripts == {*EXPECTED, "sequence_parallel.py"}


@pytest.mark.parametrize("name", ["sdpa", "mingpt", "vision"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_kernelbench_answers(name, dtype, device):
    """On the CPU they are small, and run torch's SDPA."""
    if device == "cuda":
        needs_gpu_memory(20 if dtype == torch.float32 else 12)
    runner = runpy.run_path(str(ROOT / "examples/kernelbench/run.py"))
    model, answer, inputs = runner["load"](name, dtype, device)
    with vk.override_sdpa() as report:
        out = answer(*inputs)
    assert report.kernels == {"exact" if device == "cuda" else "torch": 1}
    tolerance = runner["TOLERANCES"][dtype]
    assert torch.allclose(out, model(*inputs), atol=tolerance, rtol=tolerance)
