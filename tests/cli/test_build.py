import shutil

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import echoed
from tests.support import run_python
from vortex_kernels.cli import main
from vortex_kernels.jit import target

SOURCE = """#include <offset.h>
VORTEX_ENTRY cudaError_t echo(cudaStream_t) {
  return cudaError_t(sizeof(T) + COUNT + 10 * FACTOR + FLAG + kOffset + MACRO);
}
"""


def test_a_file_built_ahead_serves_where_nothing_can_be_compiled(
    cache, tmp_path, monkeypatch, capsys
):
    headers = tmp_path / "my headers"
    headers.mkdir()
    (headers / "offset.h").write_text("constexpr int kOffset = 20;")
    file = tmp_path / "a $file.cu"
    file.write_text(SOURCE)
    constants = ["-DT=bfloat16", "-DCOUNT=1,3", "-DFACTOR=0.5", "-DFLAG=false"]
    arches = ["--arch", target.current_arch(), "--arch", "sm_75"]
    assert (
        main(["build", str(file), *constants, *arches, f"-I{headers}", "--flag=-DMACRO=100"]) == 0
    )
    assert sorted(capsys.readouterr().out.split()) == sorted(map(str, cache.rglob("module.so")))
    assert len(list(cache.glob("v1/sm_75/*"))) == 2

    monkeypatch.setenv("VORTEX_CACHE_DIR", str(shutil.move(cache, tmp_path / "shipped")))
    monkeypatch.setenv("VORTEX_NO_COMPILE", "1")
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    template = vk.Template.from_file(file, include_dirs=[headers], flags=["-DMACRO=100"])
    fixed = {"T": torch.bfloat16, "FACTOR": 0.5, "FLAG": False}
    assert [echoed(template.specialize(COUNT=n, **fixed)) for n in (1, 3)] == [128, 130]
    with pytest.raises(vk.CompileError, match=r"COUNT=2.* is not in the cache"):
        template.specialize(COUNT=2, **fixed)


def test_a_shape_brings_the_passes_that_it_needs(capsys):
    assert main(["build", "decode-1x32k", "concat", "--arch", "sm_90a"]) == 0
    names = [path.split("/")[-3].partition("-")[0] for path in capsys.readouterr().out.splitlines()]
    assert names == ["attention_hopper_exact", "attention_steps_merge", "mla_concat"]


def test_fp32_for_another_gpu(capsys):
    assert main(["build", "4k", "--dtype=float32", "--arch", "sm_86"]) == 0
    paths = [path.split("/") for path in capsys.readouterr().out.splitlines()]
    assert {(path[-4], path[-3].partition("-")[0]) for path in paths} == {
        ("sm_86", "attention_wide_portable"),
        ("sm_86", "attention_steps_fp32_parts"),
    }


def test_many_lengths_make_one_library_for_each_pass(capsys):
    shapes = [f"1,8,{length},64" for length in range(257, 301)]
    assert main(["build", *shapes, "--causal", "--arch", "sm_90a"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


@pytest.mark.hopper
def test_shapes_built_without_a_gpu_run_on_one(cache):
    sms = torch.cuda.get_device_properties().multi_processor_count
    build = ["build", "flux", "gpt2", "decode-1x32k", "concat", "--precision=auto", f"--sms={sms}"]
    run_python("-m", "vortex_kernels", *build, CUDA_VISIBLE_DEVICES="")
    custom = [
        "2,8,300,36",
        "--causal",
        "--kv-heads=2",
        "--dtype=float16",
        "--static",
        f"--sms={sms}",
    ]
    run_python("-m", "vortex_kernels", "build", *custom, CUDA_VISIBLE_DEVICES="")
    script = """
import torch, vortex_kernels as vk
q, k = (torch.randn(2, heads, 300, 36, device="cuda").half() for heads in (8, 2))
assert vk.attention(q, k, k, causal=True, static=True).isfinite().all()
from vortex_kernels.bench.shapes import ATTENTION, DECODE, concat_tensors
for shape in (ATTENTION["flux"], ATTENTION["gpt2"], DECODE["decode-1x32k"]):
    assert vk.attention(*shape.tensors(), causal=shape.causal, precision="auto").isfinite().all()
vk.attention(q.requires_grad_(), k, k, causal=True).sum().backward()
vk.concat_mla_k(*concat_tensors(100))
"""
    assert "compiling" not in run_python("-c", script, VORTEX_NO_COMPILE=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.cu"], "not a file"),
        (["4k", "5k"], "no target is named '5k'"),
        (["4k", "--arch", "sm_75"], "the GPU is sm_75; accepted for attention: sm_80"),
        (["4k", "--arch", "../x"], "--arch is '../x'"),
        (["1,8,0,64"], "no target is named '1,8,0,64'"),
        (["1,8,100,64", "--kv-heads=3"], "3 K/V heads do not divide"),
        (["1,8,100,64", "--query-len=0"], "--query-len is 0"),
        (["1,8,100,2056"], "head dim 2056"),
        (["d512", "--precision=int8"], "accepted in 8 bits: up to 256"),
        (["4k", "--sms", "0"], "--sms is 0"),
        (["4k", "-DTILE_ROWS=64"], "are for .cu files"),
        (["k.cu", "-DN"], "N the value ''"),
        (["k.cu", "-DN=1;exit(0)"], "N the value '1;exit(0)'"),
        (["k.cu", "-DN=1", "-DN=2"], "N twice"),
        (["k.cu", "-Darch=1"], "UPPER_CASE"),
        (["k.cu", "-DOTHER=1"], "never uses it"),
    ],
)
def test_refusals(cache, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cu").write_text("constexpr int n = N;")
    assert main(["build", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not cache.exists()
