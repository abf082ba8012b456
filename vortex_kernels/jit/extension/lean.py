"""The lean headers of kernels_cu/lean, and how they take the place of torch's in a build."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection

import torch

from vortex_kernels.jit.build.job import digest
from vortex_kernels.jit.build.source import KERNELS_DIR

RUNTIME = "#include <lean/runtime/module.cuh>\n"  # The unit that every lean extension links.

# Which of ours stands in for each of torch's headers.
_STAND_INS = {
    "torch.cuh": """
        torch/extension.h torch/types.h torch/torch.h torch/all.h ATen/ATen.h ATen/Dispatch.h
        ATen/Functions.h ATen/Tensor.h ATen/core/Tensor.h ATen/core/TensorAccessor.h
        c10/core/ScalarType.h c10/util/BFloat16.h c10/util/Exception.h c10/util/Half.h
        c10/util/Optional.h pybind11/pybind11.h pybind11/stl.h torch/library.h torch/python.h
        ATen/AccumulateType.h ATen/Context.h ATen/DeviceGuard.h c10/core/DeviceGuard.h
        c10/macros/Macros.h ATen/cuda/CUDADataType.h
    """,
    "cuda.cuh": """
        ATen/cuda/CUDAContext.h ATen/cuda/Exceptions.h c10/cuda/CUDAException.h
        c10/cuda/CUDAFunctions.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h
        ATen/cuda/CUDAApplyUtils.cuh
    """,
}
HEADERS = {theirs: ours for ours, names in _STAND_INS.items() for theirs in names.split()}

# Headers that come with torch's, and the names that call for each. They are slow to compile.
_BROUGHT_ALONG = {
    "lean/bindings.cuh": r"PYBIND11_MODULE|TORCH_LIBRARY\w*|Library|pybind11|module_?",
    "lean/half.cuh": r"Half|BFloat16|AT_DISPATCH_(\w+_AND\w*|REDUCED\w+|CASE)"
    r"|_*half\w*|__\w*(half|bfloat16)\w*|nv_bfloat16\w*",
    "algorithm": r"(min|max)(_element)?|minmax|clamp|sort|fill(_n)?|copy(_n)?|reverse|find(_if)?"
    r"|transform|(all|any|none)_of|equal|for_each|count(_if)?|(lower|upper)_bound",
    "array": "array",
    "functional": "function|multiplies|plus|greater|less",
    "iostream": "cout|cerr|endl",
    "map": "map",
    "memory": "(unique|shared)_ptr|make_(unique|shared)",
    "mutex": "mutex|call_once",
    "numeric": "accumulate|iota|gcd|lcm",
    "sstream": "o?stringstream",
    "stdexcept": r"\w+_error|invalid_argument|out_of_range",
    "string": "str|string|to_string",
    "unordered_map": "unordered_map",
}

_PATTERNS = [re.compile(f"^({names})$", re.MULTILINE) for names in _BROUGHT_ALONG.values()]
VERSION_MACROS = [f"TORCH_VERSION_{part}" for part in ("MAJOR", "MINOR", "PATCH")]

# A lean tensor needs the GIL, which only the calling thread holds. So code that starts another
# thread, or leaves work for the end of one, must not link.
_OTHER_THREADS = """
    pthread_create GOMP_parallel __kmpc_fork_call __cxa_thread_atexit
    cudaLaunchHostFunc cudaLaunchHostFunc_ptsz cudaStreamAddCallback cudaStreamAddCallback_ptsz
    _ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE
"""
LINK_FLAGS = ["-Wl,--no-undefined", *(f"-Wl,--wrap={name}" for name in _OTHER_THREADS.split())]


@functools.cache
def files() -> dict[str, str]:
    """Returns the text of each of ours, and of a stand-in under each of torch's names."""
    paths = [*sorted(KERNELS_DIR.glob("lean/**/*.cuh")), KERNELS_DIR / "python/abi.cuh"]
    found = {str(path.relative_to(KERNELS_DIR)): path.read_text("utf-8") for path in paths}
    along = "".join(
        f"#ifdef VORTEX_ALONG_{at}\n#include <{header}>\n#endif\n"
        for at, header in enumerate(_BROUGHT_ALONG)
    )
    found |= {theirs: f"#include <lean/{ours}>\n{along}" for theirs, ours in HEADERS.items()}
    found["ATen/cuda/CUDAContext.h"] += "#ifdef VORTEX_CUBLAS\n#include <cublas_v2.h>\n#endif\n"
    return found | {"Python.h": "#error Python.h: No such file\n"}


@functools.cache
def files_digest() -> str:
    return digest(files())


def macros(mentioned: Collection[str]) -> str:
    """Returns the definitions that go before a source with these identifiers."""
    names = "\n".join(mentioned)
    found = [f"VORTEX_ALONG_{at}" for at, pattern in enumerate(_PATTERNS) if pattern.search(names)]
    found += ["VORTEX_CUBLAS"] * bool(re.search(r"^cublas[A-Z]", names, re.MULTILINE))
    versions = zip(VERSION_MACROS, re.findall(r"\d+", torch.__version__), strict=False)
    found += [f"{name} {number}" for name, number in versions if name in mentioned]
    return "".join(f"#define {each}\n" for each in found)
