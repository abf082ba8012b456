"""Each missing tool has its own message, with the remedy."""

import errno
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed
from tests.support import run_python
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


def test_a_toolkit_that_is_too_old(monkeypatch, tmp_path):
    script(tmp_path / "bin/nvcc", "echo Cuda compilation tools, release 12.4, V12.4.131")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    remedy = r"is CUDA 12\.4\.131; the oldest that works is 12\.6\. Install the CUDA 12\.8 toolkit"
    with pytest.raises(vk.CompileError, match=remedy):
        build()


def test_an_architecture_that_the_toolkit_does_not_know():
    with pytest.raises(vk.CompileError, match="does not know that architecture"):
        vk.Template(ECHO).build("sm_999", VALUE=7)


def test_a_compiler_cache_on_path_is_left_out(monkeypatch, tmp_path):
    script(tmp_path / "sccache", "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7


@pytest.mark.parametrize("form", ["{wrapper} {compiler}", "{spaced}", "'{spaced}' -m64"])
def test_a_compiler_with_a_wrapper_or_a_space(monkeypatch, tmp_path, form):
    used = tmp_path / "used"
    wrapper = script(tmp_path / "ccache", f'echo "$1" >> {used}; exec "$@"')
    for variable, compiler in (("CXX", "g++"), ("CC", "gcc")):
        spaced = script(tmp_path / "my gcc" / compiler, f'exec {wrapper} {compiler} "$@"')
        monkeypatch.setenv(variable, form.format(**locals()))
    before = dict(os.environ)
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7
    assert set(used.read_text().split()) == {"g++", "gcc"}
    assert dict(os.environ) == before


@pytest.mark.parametrize("when", ["copying the headers", "compiling"])
def test_a_full_temporary_folder_is_named(monkeypatch, tmp_path, real, when):
    if when == "compiling":  # The tools cannot even write what went wrong.
        script(tmp_path / "bin/nvcc", f'[ "$1" = --version ] && echo V{real.version}')
        (tmp_path / "lib").symlink_to(real.cudart().parent)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=0))
    else:
        monkeypatch.setattr(Path, "symlink_to", mock.Mock(side_effect=OSError(errno.ENOSPC, "")))
    with pytest.raises(vk.CompileError, match=r"temporary folder is full.*TMPDIR"):
        build()


@pytest.mark.thorough
def test_non_ascii_text_in_an_ascii_locale(tmp_path):
    (tmp_path / "hé.h").write_text("// naïve\n#define VALUE 7\n", encoding="utf-8")
    (tmp_path / "main.cu").write_text(f'// 行列\n#include "hé.h"\n{ECHO}', encoding="utf-8")
    text = "import vortex_kernels as vk; vk.Template.from_file('main.cu').specialize().echo()"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    assert "CUDA error 7" in run_python("-c", text, check=False, cwd=tmp_path, **ascii_only).stderr
