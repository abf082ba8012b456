from pathlib import Path

from vortex_kernels.jit.cache import entries


def headers_of(module):
    return entries.read_manifest(Path(module.__file__))["headers"]
