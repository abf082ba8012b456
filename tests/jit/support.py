"""Templates that show which code runs, even on a machine with no GPU."""

import re

import pytest

# Host entry points report through their status, which comes back in the error's text.
ECHO = "VORTEX_ENTRY cudaError_t echo(cudaStream_t) { return cudaError_t(VALUE); }\n"


def echoed(module):
    with pytest.raises(RuntimeError, match="echo failed with CUDA error") as error:
        module.echo()
    return int(re.search(r"error (\d+)", str(error.value))[1])


def compiles(stderr):
    return stderr.count("vortex_kernels: compiling")


def build_script(source=ECHO, constants="VALUE=7"):
    return f"import vortex_kernels as vk; print(vk.Template({source!r}).build({constants}))"
