"""Installed outside the checkout, the package finds its kernels and runs the demo."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, run_python, thorough

pytest.importorskip("hatchling", reason="needs the build back end, from the test extra")

PIP = ["-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.fixture
def source(tmp_path):
    """What a user would download, as a repository of its own."""
    copy = tmp_path / "source"
    for folder in ("vortex_kernels", "kernels_cu"):
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("vortex_command.py", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("route", [thorough("wheel"), "git URL"])
def test_demo_runs_after_install(route, source, tmp_path):
    site = tmp_path / "site packages"
    if route == "wheel":
        run_python(*PIP, "wheel", *OFFLINE, "-w", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{source.as_uri()}"
    run_python(*PIP, "install", *OFFLINE, "--target", site, requirement)
    shutil.rmtree(source)

    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    where = "import vortex_kernels.jit as jit; print(jit.KERNELS_DIR)"
    assert str(site) in run_python("-c", where, cwd=tmp_path, PYTHONPATH=path).stdout
    demo = run_python(site / "bin/vortex-kernels", "demo", cwd=tmp_path, PYTHONPATH=path)
    assert "equal to torch.cat" in demo.stdout
    assert "second load" in demo.stdout
    assert demo.stdout.count("error against float64") == 2
