"""Each missing tool has its own message, with the remedy."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed
from vortex_kernels.jit.build import toolchain

pytestmark = pytest.mark.usefixtures("cache")


def build():
    return vk.Template(ECHO).build(VALUE=7)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def real():
    return toolchain.find_toolkit()


@pytest.fixture
def hide_nvcc(real, monkeypatch, tmp_path):
    """Leaves PATH, which is now one empty folder, as the only place to find nvcc."""
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(sys, "path", [p for p in sys.path if not Path(p, "nvidia").exists()])
    monkeypatch.setattr(toolchain, "_SYSTEM_NVCC", tmp_path / "absent")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


def test_no_nvcc(hide_nvcc):
    with pytest.raises(vk.CompileError, match=r"nvcc was not found.*CUDA_HOME"):
        build()


@pytest.mark.parametrize("body", ['exec {} "$@"', 'NVCC="{}"; "$NVCC" "$@"'])
def test_a_wrapper_script_leads_to_the_real_toolkit(real, hide_nvcc, body):
    script(hide_nvcc / "nvcc", body.format(real.nvcc))
    (hide_nvcc / "gcc").symlink_to(shutil.which("gcc", path=os.defpath))
    assert toolchain.find_toolkit() == real


def test_wrong_cuda_home(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(vk.CompileError, match=r"CUDA_HOME is .*has no bin/nvcc.*unset it"):
        build()


def test_toolkit_of_another_major_version(monkeypatch, tmp_path):
    script(tmp_path / "bin/nvcc", "echo Cuda compilation tools, release 11.8, V11.8.89")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(vk.CompileError, match=r"is CUDA 11\.8\.89, but torch needs CUDA 1\d"):
        build()


def test_no_host_compiler(real, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(real.home))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(vk.CompileError, match=r"no host C\+\+ compiler.*Install g\+\+"):
        build()


def test_cpu_only_torch_builds_but_does_not_load(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert build().is_file()
    with pytest.raises(vk.CompileError, match=r"CPU-only build of torch.*Install a CUDA build"):
        vk.Template(ECHO).specialize(VALUE=7)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("kill -9 $$", "killed, most likely for lack of memory"),
        ("echo 'fatal error: No space left on device' >&2; exit 1", "disk .* is full"),
    ],
)
def test_a_compiler_that_dies(real, monkeypatch, tmp_path, failure, message):
    home = tmp_path / "home"
    script(home / "bin/nvcc", f'[ "$1" = --version ] && echo V{real.version} && exit\n{failure}')
    (home / "lib").symlink_to(real.cudart().parent)
    monkeypatch.setenv("CUDA_HOME", str(home))
    with pytest.raises(vk.CompileError, match=message):
        build()


def test_no_ninja_on_path(real, monkeypatch, tmp_path):
    for tool in ("c++", "g++", "gcc", "as", "ld", "sh", "which"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("CUDA_HOME", str(real.home))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("ninja") is None
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7
