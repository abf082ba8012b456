import runpy

import pytest
import torch

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from tests.jit.support import compiles, kernels_in
from tests.support import ROOT, Guarded, needs_gpu_memory, run_python, torchrun

# What each prints, and the most kernels that it compiles.
EXPECTED = {
    "drop_in.py": ("ModelNew matches SDPA", 1),
    "block_sparse.py": ("it matches SDPA under that mask", 3),
    "compile_and_reuse.py": ("second use: ", 1),
    "deepseek_layer.py": ("ModelNew matches Model in a sparse step", 7),
    "continuous_batching.py": ("6 requests match an unpaged run", 4),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_runs_and_the_second_run_compiles_nothing(name, cache, tmp_path):
    first = run_python(ROOT / "examples" / name, cwd=tmp_path)
    printed, most_kernels = EXPECTED[name]
    assert printed in first.stdout
    assert compiles(first.stderr) == len(kernels_in(cache)) <= most_kernels
    if kernels_in(cache):  # Most build nothing where there is no GPU.
        assert compiles(run_python(ROOT / "examples" / name, cwd=tmp_path).stderr) == 0


@pytest.mark.thorough
def test_sequence_parallel():
    assert torchrun(2, ROOT / "examples/sequence_parallel.py").stdout.count("matches") == 2


def test_no_script_is_left_out():
    scripts = {path.name for path in ROOT.glob("examples/*.py")}
    assert scripts == {*EXPECTED, "sequence_parallel.py", "gemm.py"}


@pytest.mark.parametrize("name", ["sdpa", "mingpt", "vision"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_kernelbench_answers(name, dtype, device):
    """On the CPU they are small, and run torch's SDPA."""
    if device == "cuda":
        needs_gpu_memory(20 if dtype == torch.float32 or name == "vision" else 12)
    runner = runpy.run_path(str(ROOT / "examples/kernelbench/run.py"))
    model, answer, inputs = runner["load"](name, dtype, device)
    with vk.override_sdpa() as report:
        out = answer(*inputs)
    assert report.kernels == {"exact" if device == "cuda" else "torch": 1}
    tolerance, theirs = runner["TOLERANCES"][dtype], model(*inputs)
    if (name, dtype) == ("vision", torch.bfloat16):  # The Model's own rounding is too coarse.
        finer = model.float()(inputs[0].float())
        assert (out - finer).norm() < (theirs - finer).norm()
    else:
        assert torch.allclose(out, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", ["rms_norm", "linear_gelu"])
def test_answers_with_their_own_cuda_build_lean(name):
    path = ROOT / f"examples/kernelbench/{name}.py"
    assert "load_inline" in path.read_text() and "__global__" in path.read_text()
    assert headers_of(runpy.run_path(str(path))["extension"]) == "lean"


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "linear_gelu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 333])
def test_answers_with_their_own_cuda(name, dtype, rows):
    names = runpy.run_path(str(ROOT / f"examples/kernelbench/{name}.py"))
    sizes = (1001,) if name == "rms_norm" else (1001, 77)
    answer, model = names["ModelNew"](*sizes).to("cuda", dtype), names["Model"](*sizes)
    answer.weight.data.mul_(torch.rand_like(answer.weight) + 0.5)
    model.to("cuda", torch.float64).load_state_dict(answer.state_dict())
    trains = name == "rms_norm"
    x = torch.randn(rows, 1001, device="cuda", dtype=dtype, requires_grad=trains)
    wide = x.detach().double().requires_grad_()
    with torch.set_grad_enabled(trains):
        found, expected = [answer(x)], [model(wide)]
    if trains:
        weights = torch.randn_like(found[0])
        found += torch.autograd.grad(found[0], [x, answer.weight], weights)
        expected += torch.autograd.grad(expected[0], [wide, model.weight], weights.double())
    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    for ours, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=tolerance, rtol=tolerance)


def test_the_gemm_compiles_without_spills():
    library = vk.Template.from_file(ROOT / "examples/gemm.cu").build("sm_90a", T=torch.bfloat16)
    (kernel,) = vk.jit.report.resources(library)
    assert kernel.spilled_bytes == 0
    assert "serialized" not in vk.jit.report.read_report(library)


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (128, 128, 64), (333, 200, 1000)])
def test_the_gemm(dtype, m, n, k):
    module = vk.Template.from_file(ROOT / "examples/gemm.cu").specialize(T=dtype)
    a, b = (torch.randn(rows, k, device="cuda", dtype=dtype) for rows in (m, n))
    out = Guarded(m * n, dtype, "cuda")
    module.gemm(out.inside.view(m, n), a, b)
    exact, tolerance = a.double() @ b.double().T, torch.finfo(dtype).eps
    torch.testing.assert_close(out.inside.view(m, n).double(), exact, atol=1e-3, rtol=tolerance)
    assert out.guards_intact()
    with pytest.raises(RuntimeError, match="contiguous"):
        module.gemm(out.inside.view(m, n), a, b[:, ::2])


@pytest.mark.hopper
def test_the_gemm_script():
    assert "matches" in run_python(ROOT / "examples/gemm.py").stdout
