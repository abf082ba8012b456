"""Races, kills, damage and awkward file systems, through the real compiler."""

import concurrent.futures
import errno
import json
import os
import platform
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest

import vortex_kernels as vk
from tests.jit.support import ECHO, build, build_script, compiles, echoed, kernels_in, start_build
from tests.support import ROOT, run_python, thorough
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.cache import lookup
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Tuning


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_an_entry_keeps_its_source_command_report_and_compiler(library):
    entry = library.parent
    assert "constexpr int VALUE = 7;" in (entry / "source.cu").read_text()
    assert "-gencode=arch=compute_" in (entry / "command.txt").read_text()
    assert "ptxas info" in (entry / "ptxas.txt").read_text()
    manifest = json.loads((entry / "manifest.json").read_text())
    assert (manifest["format"], f"nvcc-{manifest['compiler']}") == (1, entry.name)
    assert b"libtorch" not in library.read_bytes()
    assert b"libc10" not in library.read_bytes()


def test_a_warm_load_runs_no_program_and_writes_nothing(library, cache):
    before = listing(cache)
    script = f"""
import subprocess, sys, torch
subprocess.Popen.__init__ = None
import vortex_kernels as vk
print(vk.Template({ECHO!r}).specialize(VALUE=7))
assert "torch.utils.cpp_extension" not in sys.modules
"""
    assert str(library) in run_python("-c", script).stdout
    assert listing(cache) == before


def test_moving_the_package_needs_no_recompile(library, tmp_path):
    for folder in ("vortex_kernels", "kernels_cu"):
        shutil.copytree(ROOT / folder, tmp_path / "else where" / folder)
    script = build_script() + "; print(vk.__file__)"
    done = run_python("-c", script, cwd=tmp_path / "else where", VORTEX_NO_COMPILE=1)
    assert str(library) in done.stdout
    assert "else where" in done.stdout


def test_eight_threads_make_one_compile(cache, capfd):
    template = vk.Template(ECHO)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        modules = list(pool.map(lambda _: template.specialize(VALUE=7), range(8)))
    assert all(module is modules[0] for module in modules)
    err = capfd.readouterr().err
    assert compiles(err) == 1
    assert "waiting for another build of kernel(VALUE=7)" in err


def test_threads_with_different_constants_get_their_own(cache):
    template = vk.Template(ECHO)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        modules = pool.map(lambda n: template.specialize(VALUE=n), (3, 4, 5))
    assert list(map(echoed, modules)) == [3, 4, 5]


def test_four_processes_make_one_compile(cache, tmp_path):
    together = f"""
import os, pathlib, time, vortex_kernels
gate = pathlib.Path({str(tmp_path)!r})
(gate / f"{{os.getpid()}}.ready").touch()
while len(list(gate.glob("*.ready"))) < 4: time.sleep(0.01)
"""
    processes = [start_build(together + build_script()) for _ in range(4)]
    outs, errs = zip(*(process.communicate(timeout=300) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 4
    assert len(set(outs)) == 1
    assert compiles("".join(errs)) == 1
    assert "waiting for another build" in "".join(errs)


@pytest.mark.parametrize(
    "how", [thorough(signal.SIGKILL), signal.SIGINT], ids=["SIGKILL", "Ctrl-C"]
)
def test_a_killed_build_is_redone_and_cleared_away(cache, tmp_path, monkeypatch, how):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    lookup.library_for(launcher.job(target.current_arch()))  # So that only one build is killed.
    process = start_build(TMPDIR=temporary)
    while not list(temporary.glob("vortex-build-*/build.ninja")):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, how)
    process.communicate(timeout=60)
    assert process.returncode != 0
    assert not kernels_in(cache)

    old, recent = temporary / "vortex-build-old", temporary / "vortex-build-recent"
    old.mkdir()
    recent.mkdir()
    os.utime(old, (0, 0))
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7
    if how == signal.SIGINT:  # The killed build's compilers may still be writing otherwise.
        assert list(temporary.glob("vortex-build-*")) == [recent]
    assert not old.exists()
    assert not list(temporary.glob("vortex-build-*/build.ninja"))


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:1000]),
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path: path.unlink(),
    "manifest not JSON": lambda path: path.with_name("manifest.json").write_bytes(b"\xff{"),
    "another format": lambda path: path.with_name("manifest.json").write_text(
        path.with_name("manifest.json").read_text().replace('"format": 1', '"format": 2')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(library, capfd, damage):
    DAMAGE[damage](library)
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7
    assert compiles(capfd.readouterr().err) == 1
    assert [path for path in library.parents[1].iterdir() if path.is_dir()] == [library.parent]


def test_another_compilers_entry_serves_only_a_machine_without_one(library, monkeypatch, tmp_path):
    foreign = library.parent.rename(library.parents[1] / "nvcc-13.99.0")
    manifest = json.loads((foreign / "manifest.json").read_text())
    manifest |= {"compiler": "13.99.0", "compiler_fingerprint": "other"}
    (foreign / "manifest.json").write_text(json.dumps(manifest))
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_HOME", str(tmp_path / "none"))
        assert build().parent == foreign
    assert build() == library
    assert foreign.exists()


def test_no_compile_serves_hits_and_refuses_misses(library, monkeypatch):
    monkeypatch.setenv("VORTEX_NO_COMPILE", "1")
    assert build() == library
    with pytest.raises(vk.CompileError, match=r"VALUE=8.*VORTEX_NO_COMPILE is set"):
        build(8)


def failing(original, code, times, when=lambda path: True):
    remaining = [times]

    def fail(path, *arguments, **keywords):
        if when(Path(path)) and remaining[0]:
            remaining[0] -= 1
            raise OSError(code, os.strerror(code), str(path))
        return original(path, *arguments, **keywords)

    return fail


def test_a_full_disk_leaves_no_half_entry(cache, monkeypatch):
    full = failing(Path.write_bytes, errno.ENOSPC, 1, lambda path: path.name == "module.so")
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(vk.CompileError, match=r"No space left on device.*Free some space"):
        build()
    assert not list(cache.rglob("manifest.json"))
    assert build().is_file()


def test_stale_handles_are_retried(cache, monkeypatch, capfd):
    monkeypatch.setattr(os, "rename", failing(os.rename, errno.ESTALE, 2))
    library = build()
    monkeypatch.setattr(Path, "read_bytes", failing(Path.read_bytes, errno.ESTALE, 2))
    assert build() == library
    assert compiles(capfd.readouterr().err) == 1


def test_a_rename_that_keeps_failing_is_a_clear_error(cache, monkeypatch):
    monkeypatch.setattr(os, "rename", failing(os.rename, errno.ESTALE, 99))
    with pytest.raises(vk.CompileError, match=r"could not store.*Stale file handle"):
        build()
    assert not list(cache.rglob("*.so"))


def test_a_read_only_cache_serves_hits_and_warns_once_on_misses(library, cache, monkeypatch):
    # Permission bits would not stop root, so the file system's answer is given directly.
    read_only = failing(os.mkdir, errno.EROFS, 99, lambda path: path.is_relative_to(cache))
    monkeypatch.setattr(os, "mkdir", read_only)
    before = listing(cache)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert build() == library
        assert not caught
        stand_ins = [build(8), build(9)]
    assert sum("is read-only" in str(warning.message) for warning in caught) == 1
    assert stand_ins[0].parents[4] == stand_ins[1].parents[4]
    assert stand_ins[0].parents[4].stat().st_mode & 0o077 == 0
    assert listing(cache) == before


@pytest.mark.parametrize("level", range(6))
def test_anything_world_writable_is_refused(library, level):
    path = [library, *library.parents][level]
    path.chmod(0o777)
    with pytest.raises(vk.CompileError, match=f"any user can write to {path}, "):
        build()


def test_a_cache_path_that_is_a_file(cache):
    cache.write_text("mine")
    with pytest.raises(vk.CompileError, match="VORTEX_CACHE_DIR"):
        build()
    assert cache.read_text() == "mine"


@pytest.mark.parametrize(("umask", "group"), [(0o002, 0o6), (0o022, 0o4), (0o077, 0), (0, 0o6)])
def test_the_umask_decides_what_the_group_may_do(cache, umask, group):
    previous = os.umask(umask)
    try:
        library = build()
        records.remember("key", Tuning("name", "problem", "GPU", {}, (), False))
    finally:
        os.umask(previous)
    assert build() == library
    assert {path.stat().st_mode & 0o062 for path in cache.rglob("*")} == {group << 3}


def test_another_cpu_has_entries_of_its_own(library, monkeypatch):
    monkeypatch.setenv("VORTEX_NO_COMPILE", "1")
    assert build() == library
    monkeypatch.setattr(platform, "machine", lambda: "another")
    with pytest.raises(vk.CompileError, match="is not in the cache"):
        build()
