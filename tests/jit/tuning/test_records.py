"""The file of tuning results."""

import errno
import json
import math
import os
import subprocess
import sys

import pytest
import torch

from tests.support import environment
from vortex_kernels.cli import main
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Trial, Tuning
from vortex_kernels.timing import Time

GPU = "Some GPU/../80GB"
CONSTANTS = {"T": torch.bfloat16, "N": 2**63 - 1, "F": 2.0, "G": -math.inf, "ON": True}


def tuning(gpu=GPU):
    trials = Trial(CONSTANTS, Time(2.0, 1.0, 3.0)), Trial({"N": 1}, None, "why", 8)
    return Tuning("name", "problem", gpu, CONSTANTS, trials, True)


@pytest.fixture
def file(cache):
    records.remember("key", tuning())
    return cache / "tuning/Some-GPU-80GB.json"


def test_a_result_comes_back_whole_and_only_for_its_gpu(file):
    found = records.recall(GPU, "key")
    assert repr(found.trials) == repr(tuning().trials)
    assert repr(found.constants) == repr(CONSTANTS)
    assert records.recall("Another GPU", "key") is records.recall(GPU, "other key") is None
    assert json.loads(file.read_text())["version"] == 1


@pytest.mark.thorough
def test_writers_in_many_processes_lose_nothing(cache):
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from tests.jit.tuning.test_records import records, tuning
print(flush=True)
input()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda n: records.remember(f"{sys.argv[1]}-{n}", tuning()), range(20)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    writers = [subprocess.Popen([sys.executable, "-c", script, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate(timeout=120)
    assert all(records.recall(GPU, f"{name}-{n}") for name in "abc" for n in range(20))


@pytest.mark.parametrize("text", ["", '{"format": "vortex_kernels.tu', "[]", '{"format": 1}'])
def test_a_damaged_file_is_set_aside(file, text):
    file.write_text(text)
    with pytest.warns(RuntimeWarning, match="is damaged"):
        assert records.recall(GPU, "key") is None
    with pytest.warns(RuntimeWarning, match="has been moved"):
        records.remember("new", tuning())
    assert records.recall(GPU, "new")
    assert [kept.read_text() for kept in file.parent.glob("*.damaged-*")] == [text]


@pytest.mark.parametrize("record", [None, 3, {}, {"constants": {"N": "exit()"}}, {"trials": []}])
def test_a_damaged_record_is_a_miss(file, record):
    document = json.loads(file.read_text())
    good = document["results"]["key"]
    document["results"]["bad"] = good | record if record and record != 3 else record
    file.write_text(json.dumps(document))
    assert records.recall(GPU, "bad") is None
    assert records.recall(GPU, "key")


def test_a_newer_file_is_neither_read_nor_overwritten(file):
    newer = file.read_text().replace('"version": 1', '"version": 20')
    file.write_text(newer)
    with pytest.warns(RuntimeWarning, match="version 20"):
        assert records.recall(GPU, "key") is None
        records.remember("new", tuning())
    assert file.read_text() == newer


def test_a_failed_write_keeps_the_file_and_serves_the_process(file, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = file.read_text()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="only as long as the process.*No space"):
        records.remember("new", tuning())
    assert file.read_text() == before
    assert records.recall(GPU, "key") and records.recall(GPU, "new")


def test_clearing_the_cache_keeps_them(file):
    assert main(["cache", "clear"]) == 0
    assert records.recall(GPU, "key")
