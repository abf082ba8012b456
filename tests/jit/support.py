"""Templates that show which code runs, even on a machine with no GPU."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import vortex_kernels as vk
from tests.support import environment

# Host entry points report through their status, which comes back in the error's text.
ECHO = "VORTEX_ENTRY cudaError_t echo(cudaStream_t) { return cudaError_t(VALUE); }\n"


def echoed(module):
    with pytest.raises(RuntimeError, match="echo failed with CUDA error") as error:
        module.echo()
    return int(re.search(r"error (\d+)", str(error.value))[1])


def compiles(stderr):
    return stderr.count("vortex_kernels: compiling")


def kernels_in(cache):
    """The libraries in a cache, but for the launcher that comes with them."""
    return [path for path in cache.rglob("module.so") if "/launcher-" not in str(path)]


def build_script(source=ECHO, constants="VALUE=7"):
    return f"import vortex_kernels as vk; print(vk.Template({source!r}).build({constants}))"


def build(value=7):
    return vk.Template(ECHO).build(VALUE=value)


def start_build(script=None, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", script or build_script()],
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


# The preprocessor doubles this 40 times, in next to no memory.
ENDLESS = '#if __INCLUDE_LEVEL__ < 40\n#include "endless.h"\n#include "endless.h"\n#endif\n'


def compilers(folder):
    """The names of the processes that work in a build under `folder`."""
    names = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd").startswith(f"{folder}/vortex-build-"):
                names.append((process / "comm").read_text().strip())
    return names


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
