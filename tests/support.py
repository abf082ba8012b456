"""Helpers that tests of several layers share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
DEVICES = [
    pytest.param("cpu", id="reference"),
    pytest.param("cuda", marks=pytest.mark.gpu, id="kernel"),
]


def thorough(*values):
    """A case that waits for --every-case."""
    return pytest.param(*values, marks=pytest.mark.thorough)


class Guarded:
    """`count` elements of all-ones bytes, which is NaN in every float type, between guard bytes."""

    GUARD = 4096

    def __init__(self, count, dtype, device):
        size = 2 * self.GUARD + count * dtype.itemsize
        self._bytes = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
        self.inside = self._bytes[self.GUARD : -self.GUARD].view(dtype)

    def guards_intact(self):
        guards = torch.cat([self._bytes[: self.GUARD], self._bytes[-self.GUARD :]])
        return bool((guards == 0xFF).all())


def environment(**changes):
    """For a child process that imports this checkout. None removes a variable."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, check=True, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments):
    local = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run_python("-m", "torch.distributed.run", *local, *arguments, GLOO_SOCKET_IFNAME="lo")


def needs_gpu_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )
