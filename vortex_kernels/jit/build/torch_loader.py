"""Gives each build a copy of `torch.utils.cpp_extension` of its own.

torch takes its tools from the environment and from that module's variables. Setting those in a copy
changes nothing that another thread could see.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import logging
import os
import subprocess
import types
from collections.abc import Callable, Mapping
from typing import Any

_NAME = "torch.utils.cpp_extension"
# With no GPU, the module warns about its guess at CUDA_HOME, which is not the one used here.
_COPY_LOGGER = logging.getLogger("vortex_kernels.cpp_extension")
_COPY_LOGGER.disabled = True

_SETTINGS = {
    # sccache cannot run nvcc through a relative path, and our own cache comes first anyway.
    "TORCH_NO_COMPILER_WRAPPER": "1",
    # Each build starts from an empty folder.
    "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",
    "TORCH_DONT_CHECK_COMPILER_ABI": "1",
}


def private_copy(
    compilers: Mapping[str, str], run_ninja: Callable[..., object], torchs_headers: bool
) -> Any:
    """Returns the module, for a folder that has a link named `toolkit`.

    `compilers` replace CC and CXX, and `run_ninja` replaces `subprocess.run`.
    """
    copy: Any = types.ModuleType(_COPY_LOGGER.name)
    copy.__package__, copy.__file__ = _NAME.rpartition(".")[0], _code().co_filename
    exec(_code(), vars(copy))
    variables = {**os.environ, **_SETTINGS, **compilers}
    variables.pop("PYTORCH_NVCC", None)
    copy.os = types.SimpleNamespace(**vars(os) | {"environ": variables, "getenv": variables.get})
    copy.subprocess = types.SimpleNamespace(**vars(subprocess) | {"run": run_ninja})
    copy.CUDA_HOME = "toolkit"
    copy.verify_ninja_availability = copy.remove_extension_h_precompiler_headers = lambda: None
    if not torchs_headers:
        every = copy.include_paths
        copy.include_paths = lambda kind: [x for x in every(kind) if x not in every("cpu")]
    return copy


def public_module() -> Any:
    """Returns the module itself. It is slow to import, and a warm load has no use for it."""
    logger = logging.getLogger(_NAME)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return importlib.import_module(_NAME)
    finally:
        logger.disabled = was_disabled


@functools.cache
def _code() -> types.CodeType:
    spec: Any = importlib.util.find_spec(_NAME)
    return spec.loader.get_code(_NAME)
