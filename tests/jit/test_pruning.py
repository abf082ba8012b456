"""`vortex-kernels cache`, alone and beside processes that use the cache."""

import os
import re
import shutil
import time

import pytest

import vortex_kernels as vk
from tests.jit.support import ECHO, build, echoed, start_build
from vortex_kernels.cli import main
from vortex_kernels.jit import template
from vortex_kernels.jit.cache import entries, pruning

DAY = 86_400


@pytest.fixture
def library(library, cache):
    """Without the launcher, so that it is the cache's only entry."""
    shutil.rmtree(*cache.glob("v1/*/launcher-*"))
    return library


def aged_copy(library, name, days):
    slot = library.parents[1]
    copy = shutil.copytree(slot, slot.with_name(f"{name}-{days:024x}"))
    for path in copy.rglob("*"):
        os.utime(path, (time.time() - days * DAY,) * 2)
    return copy


def names(cache):
    return [item.name for item in pruning.items(cache)]


def test_list_shows_the_oldest_first_and_counts_as_no_use(library, cache, capsys):
    aged_copy(library, "old", 9)
    for _ in range(2):
        assert main(["cache", "list"]) == 0
        _, old, new, total = capsys.readouterr().out.splitlines()
        assert old.split()[:4] == ["old", "00000000", library.parents[2].name, library.parent.name]
        assert new.startswith("kernel ")
        assert total.startswith(f"{cache} holds 2 kernels")


@pytest.mark.parametrize("action", [["list"], ["clear"], ["prune", "--max-size", "0"]])
def test_no_cache_is_created(cache, capsys, action):
    assert main(["cache", *action]) == 0
    assert "holds 0 kernels" in capsys.readouterr().out
    assert not cache.exists()


def test_prune_by_age_and_by_size(library, cache):
    for name, days in (("a", 40), ("b", 20), ("c", 10), ("read", 50)):
        copy = aged_copy(library, name, days)
    os.utime(next(copy.glob("*/module.so")), (time.time() - DAY, time.time() - 50 * DAY))
    assert main(["cache", "prune", "--max-age", "30d"]) == 0
    assert names(cache) == ["b", "c", "read", "kernel"]
    size = pruning.items(cache)[0].size
    assert main(["cache", "prune", "--max-size", f"{2.5 * size / 1024}K"]) == 0
    assert names(cache) == ["read", "kernel"]
    assert len(list(library.parents[2].iterdir())) == 2


def test_a_bad_limit_removes_nothing(library, capsys):
    assert main(["cache", "prune"]) == 1
    for limit in ("--max-age=3", "--max-age=-1d", "--max-size=1T", "--max-size=nan"):
        with pytest.raises(SystemExit, match="2"):
            main(["cache", "prune", limit])
    assert capsys.readouterr().err.count("accepted: ") == 5
    assert library.exists()


def test_clear_removes_only_what_a_build_wrote(library, cache, tmp_path):
    with pytest.raises(vk.CompileError):
        vk.Template("not C++", "broken").build()
    arch = library.parents[2]
    outside = shutil.copytree(library.parents[1], tmp_path / "outside")
    (arch / f"link-{0:024x}").symlink_to(outside)
    (library.parents[1] / "nvcc-link").symlink_to(outside / library.parent.name)
    theirs = [
        cache / "notes.txt",
        cache / "v2" / library.relative_to(cache / "v1"),
        arch / "mine" / "nvcc-1" / "module.so",
        library.with_name("module.sass"),
    ]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("theirs")

    assert main(["cache", "clear"]) == 0
    left = {os.path.join(folder, name) for folder, _, files in os.walk(cache) for name in files}
    assert left == set(map(str, theirs))
    assert (outside / library.parent.name / "module.so").exists()
    assert not list(arch.glob("broken-*"))


def test_a_loaded_kernel_outlives_a_clear(library):
    module = vk.Template(ECHO).specialize(VALUE=7)
    assert main(["cache", "clear"]) == 0
    assert not library.parents[1].exists()
    assert echoed(module) == 7


@pytest.mark.thorough
def test_a_running_build_is_skipped(cache, capsys):
    builder = start_build()
    assert "compiling" in builder.stderr.readline()
    assert main(["cache", "clear"]) == 0
    assert re.search("Kept [12] that a running process is building", capsys.readouterr().out)
    assert os.path.exists(builder.communicate()[0].strip())


def clear_before_first(monkeypatch, owner, name):
    original = getattr(owner, name)

    def cleared_first(*arguments):
        monkeypatch.setattr(owner, name, original)
        for slot in entries.cache_root().glob("v1/*/*"):
            shutil.rmtree(slot)
        return original(*arguments)

    monkeypatch.setattr(owner, name, cleared_first)


def test_a_kernel_removed_between_finding_and_loading_is_rebuilt(library, monkeypatch):
    clear_before_first(monkeypatch, template, "Module")
    assert echoed(vk.Template(ECHO).specialize(VALUE=7)) == 7


def test_a_folder_removed_under_a_build_is_made_again(cache, monkeypatch):
    clear_before_first(monkeypatch, entries.Slot, "publish")
    assert build().exists()
