import json
import re

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import kernels_in
from tests.support import run_python
from vortex_kernels.cli import demo, main

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def command(*arguments, **keywords):
    return run_python("-m", "vortex_kernels", *arguments, **keywords)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vortex-kernels {vk.__version__}\n"


def test_demo_without_a_gpu_compiles_and_says_that_no_kernel_ran(cache):
    out = command("demo", **NO_GPU).stdout
    assert len(re.findall(r"first build .*\(compiled\)", out)) == 2
    assert len(re.findall(r"second build .*\(cache hit\)", out)) == 2
    assert re.search(r"[1-9]\d+ registers .* [1-9]\d+ KiB of shared memory, 0 bytes spilled", out)
    assert re.search(r"first load .*\(compiled\)\n +second load .*\(cache hit\)", out)
    assert out.count("CPU reference, ") == 3
    assert "No kernel ran" in out
    assert "TFLOP/s" not in out
    assert [path.parents[2].name for path in kernels_in(cache)] == ["sm_90a"] * 3


@pytest.mark.hopper
def test_demo_on_a_gpu_uses_the_kernels_that_were_built_without_one(cache):
    command("demo", **NO_GPU)
    command("build", "4k", **NO_GPU)  # for the training step
    out = command("demo", VORTEX_NO_COMPILE=1).stdout
    assert len(re.findall(r"first call .*\(cache hit\)", out)) == 2
    assert out.count("kernel: ") == 4
    assert len(re.findall(r"TFLOP/s, SDPA \d+ TFLOP/s", out)) == 2
    assert "No kernel ran" not in out


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(demo, "concat_mla_k", lambda *_: None)
    assert main(["demo"]) == 1
    assert "differs from torch.cat" in capsys.readouterr().err


@pytest.mark.thorough
def test_demo_fails_on_wrong_gradients(monkeypatch, capsys):
    def attention(q, k, v, **options):  # The output is right.
        return vk.attention(q, k.detach() + 0 * k, v, **options)

    monkeypatch.setattr(demo, "attention", attention)
    assert main(["demo"]) == 1
    printed = capsys.readouterr()
    assert "a training step" in printed.out
    assert "error against float64" in printed.err


def test_info_describes_the_machine_and_writes_nothing(cache, capsys):
    assert main(["info"]) == 0
    lines = dict(re.findall(r"^(\w+) +(.*)$", capsys.readouterr().out, re.MULTILINE))
    assert {"GPU", "driver", "toolkit", "compiler", "ninja", "cache"} <= set(lines)
    assert lines["toolkit"].startswith(f"nvcc {torch.version.cuda.split('.')[0]}.")
    assert lines["cache"].startswith(f"{cache} (0 binaries")
    assert not cache.exists()


def test_info_lists_every_problem_with_its_remedy(cache, monkeypatch, capsys):
    cache.mkdir()
    cache.chmod(0o777)
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["info"]) == 1
    out = capsys.readouterr().out
    assert all(remedy in out for remedy in ("unset it", "Install g++", "chmod o-w"))


def test_a_compile_error_is_a_message_and_not_a_traceback(cache):
    done = command("demo", check=False, CUDA_HOME="/nowhere")
    assert done.returncode == 1
    assert "CUDA_HOME is /nowhere" in done.stderr
    assert "Traceback" not in done.stderr


def test_bench_without_a_gpu_measures_nothing():
    done = command("bench", "--json", check=False, **NO_GPU)
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs a CUDA GPU" in done.stderr


def test_bench_refuses_an_unknown_case(capsys):
    assert main(["bench", "4k", "5k"]) == 1
    assert "no case is named '5k'" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["speed.txt", "absent/speed.svg"])
def test_bench_refuses_a_bad_plot_file_before_it_measures(capsys, tmp_path, target):
    assert main(["bench", "--plot", str(tmp_path / target)]) == 1
    assert "--plot is " in capsys.readouterr().err


@pytest.mark.hopper
def test_bench_json(capsys):
    assert main(["bench", "gpt2", "concat-8k", "--json"]) == 0
    out, err = capsys.readouterr()
    document = json.loads(out)
    assert (document["format"], document["version"]) == ("vortex_kernels.bench", 1)
    rows = [(row["name"], row["baseline"], row["unit"]) for row in document["results"]]
    assert rows == [("gpt2", "SDPA", "TFLOP/s"), ("concat-8k", "torch.cat", "GB/s")]
    assert "of ceiling" in err
