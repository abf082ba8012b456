"""`vortex-kernels run`, on scripts that know nothing of us."""

import os
import signal

import pytest

from tests.support import ROOT, run_python

COMMAND = "-c", "import sys, vortex_command; sys.exit(vortex_command.main())", "run"
FACTS = """
import os, signal, sys
print(__name__, sys.argv, sys.path, "torch" in sys.modules, signal.getsignal(signal.SIGINT))
print(getattr(sys.modules.get("sitecustomize"), "MINE", None), flush=True)
os.kill(os.getpid(), signal.SIGTERM) if "die" in sys.argv else sys.exit(3)
"""
TRAINING = """
import importlib.util, multiprocessing, subprocess, sys, threading
HAS_FLASH = bool(importlib.util.find_spec("flash_attn"))
import torch
from torch.nn.functional import scaled_dot_product_attention

def attend(count):
    for _ in range(count):
        scaled_dot_product_attention(*torch.randn(3, 1, 2, 8, 64).bfloat16())

if __name__ == "__main__":
    from torch.utils.cpp_extension import load_inline
    from flash_attn import flash_attn_func
    flash_attn_func(*torch.randn(3, 1, 8, 2, 64).bfloat16())
    attend(1)
    kinds = [threading.Thread, *(multiprocessing.get_context(x).Process for x in ("fork", "spawn"))]
    for count, kind in zip((1, 3, 4), kinds):
        worker = kind(target=attend, args=[count])
        worker.start(), worker.join()
    print(HAS_FLASH, load_inline("scripted", "int f() { return 8; }", functions=["f"]).f())
"""


@pytest.mark.parametrize(
    "words",
    [
        ["sub/facts.py", "--precision", "-h", "--", "a b"],
        ["-m", "sub.facts", "-m"],
        ["sub/facts.py", "die"],
    ],
)
def test_a_script_sees_what_it_would_under_python(tmp_path, words):
    for name, text in (("sub/facts.py", FACTS), ("site/sitecustomize.py", "MINE = 7")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    ours, pythons = (
        run_python(*start, *words, check=False, cwd=tmp_path, PYTHONPATH=path)
        for start in (COMMAND, ())
    )
    assert (ours.stdout, ours.stderr, ours.returncode) == (pythons.stdout, "", pythons.returncode)
    assert ours.returncode in (3, -signal.SIGTERM) and ours.stdout.endswith("\n7\n")


def test_every_thread_and_process_is_covered(tmp_path, cache):
    (tmp_path / "train.py").write_text(TRAINING)
    done = run_python(*COMMAND, "--precision", "int8", "train.py", cwd=tmp_path, OMP_NUM_THREADS=1)
    assert done.stdout == "True 8\n"
    reports = [" ".join(x.split()) for x in done.stderr.split("vortex_kernels: attention")[1:]]
    for report, calls in zip(reports, (3, 4, 2), strict=True):
        assert f"reason {calls} reference" in report
    assert reports[2].endswith("1 reference called as flash_attn_func Compiled: scripted.")


def test_overrides_can_be_left_off(tmp_path):
    (tmp_path / "look.py").write_text(
        "import importlib.util, vortex_kernels, torch.utils.cpp_extension as loader, torch\n"
        "print(hasattr(torch.nn.functional.scaled_dot_product_attention, 'replaced'), "
        "hasattr(loader.load, 'func'), bool(importlib.util.find_spec('sageattention')))"
    )
    options = "--without", "sdpa", "--without=flash_attn"
    done = run_python("-m", "vortex_kernels", "run", *options, "look.py", cwd=tmp_path)
    assert done.stdout == "False True False\n"
    assert done.stderr.endswith("No calls.\nNothing was compiled.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["--without", "sdpa", "--no-wait", "x.py"], "which is left off"),
        (["absent.py"], "can't open file"),
    ],
)
def test_refusals(words, message):
    done = run_python(*COMMAND, *words, check=False)
    assert done.returncode == 2 and message in done.stderr
