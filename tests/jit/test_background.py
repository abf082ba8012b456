"""Builds that no call waits for."""

import os
import signal
import subprocess
import sys

import pytest

import vortex_kernels as vk
from tests.jit.support import ECHO, ENDLESS, compilers, echoed, eventually
from tests.support import environment, thorough
from vortex_kernels.jit import background, target
from vortex_kernels.jit.batch import Request


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(background, "_builds", background._Builds())


def request(source, name, **constants):
    return Request(vk.Template(source, name), target.current_arch(), constants)


def test_builds_go_on_behind_the_caller_and_a_failure_is_raised(cache, monkeypatch):
    good = [request(ECHO, "good", VALUE=n) for n in (3, 4)]
    bad, worse = request("no C++", "bad"), request("nor this", "worse")
    before = dict(os.environ)
    assert not background.are_built([*good, bad, worse])
    assert not background.are_built(good)
    assert dict(os.environ) == before
    eventually(lambda: bad.identity not in background._builds.pending)
    with pytest.raises(vk.CompileError, match=r"could not compile bad\(\)"):
        background.are_built([bad])
    with pytest.raises(vk.CompileError, match=r"could not compile worse\(\)") as error:
        vk.wait_for_builds()
    assert error.value.log.is_file()
    vk.wait_for_builds()
    assert background.are_built(good) and background._builds.helper is None
    monkeypatch.setenv("VORTEX_NO_COMPILE", "1")
    assert echoed(good[1].template.specialize(VALUE=4)) == 4


def test_a_start_up_that_prints_does_not_confuse_the_helper(cache, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('hello from the site', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    wanted = [request(ECHO, "good", VALUE=3)]
    assert not background.are_built(wanted)
    eventually(lambda: background.are_built(wanted))


def test_a_helper_that_dies_is_reported(cache):
    assert not background.are_built([request(ECHO, "lost", VALUE=3)])
    background._builds.helper.kill()
    with pytest.raises(vk.CompileError, match="builds kernels in the background ended"):
        vk.wait_for_builds()


@pytest.mark.parametrize("how", [thorough("exit"), thorough("Ctrl-C"), "SIGKILL"])
def test_the_end_of_the_program_ends_its_builds_though_a_forked_child_lives(cache, tmp_path, how):
    script = f"""
import os, signal, sys, time, vortex_kernels as vk
from vortex_kernels.jit import background, batch
background.are_built([batch.Request(vk.Template({ENDLESS!r}), "sm_90a", {{}})])
if not (child := os.fork()):
    vk.wait_for_builds()  # It has none of its own.
    print(os.getpid(), flush=True)
    time.sleep(120)
sys.stdin.readline() if {how == "exit"} else vk.wait_for_builds()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=environment(TMPDIR=tmp_path), **pipes
    ) as process:
        child = int(process.stdout.readline())
        try:
            eventually(lambda: compilers(tmp_path))
            if how == "exit":
                process.stdin.close()
            else:
                process.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
            process.wait(30)
            eventually(
                lambda: not compilers(tmp_path) and not list(tmp_path.glob("vortex-build-*"))
            )
        finally:
            os.kill(child, signal.SIGKILL)
