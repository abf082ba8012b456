"""Decides whether the lean headers of kernels_cu/lean can serve a source, and says why not.

A wrong "no" only costs time. So does a wrong "yes", because what they lack fails to compile.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable

from vortex_kernels.jit.build.source import KERNELS_DIR, File
from vortex_kernels.jit.build.text.scan import IDENTIFIER, Scan

# Which of ours stands in for each of torch's headers.
_STAND_INS = {
    "torch.cuh": """
        torch/extension.h torch/types.h torch/torch.h torch/all.h ATen/ATen.h ATen/Dispatch.h
        ATen/Functions.h ATen/Tensor.h ATen/core/Tensor.h ATen/core/TensorAccessor.h
        c10/core/ScalarType.h c10/util/BFloat16.h c10/util/Exception.h c10/util/Half.h
        c10/util/Optional.h pybind11/pybind11.h pybind11/stl.h
    """,
    "cuda.cuh": """
        ATen/cuda/CUDAContext.h ATen/cuda/Exceptions.h c10/cuda/CUDAException.h
        c10/cuda/CUDAFunctions.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h
    """,
}
_HEADERS = {theirs: ours for ours, names in _STAND_INS.items() for theirs in names.split()}
_TORCH_HEADER = re.compile(r"(torch|ATen|c10|caffe2|pybind11|THC)/|Python\.h$")

# Headers that come with torch's, and the names that call for each. They are slow to compile.
_BROUGHT_ALONG = {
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

_QUALIFIED = re.compile(
    r"(?<![\w:])(?:::)?(?:torch|at|c10|caffe2|pybind11|py)\s*((?:::\s*\w+\s*)+)"
)
_MACRO = re.compile(r"\b(?:AT|C10|TORCH|PYBIND11|CAFFE2?)_\w+")
_DEFINED = re.compile(r"#\s*define\s+(\w+)")
# A lean tensor needs the GIL, which only the calling thread holds.
_OTHER_THREADS = re.compile(
    r"\bstd::(?:j?thread|async)\b|\b(?:thread_local|pthread_create|cudaLaunchHostFunc"
    r"|cudaStreamAddCallback)\b|#\s*pragma\s+omp\b"
)

_OPENS_NAMESPACE = re.compile(r"\busing\s+namespace\s+(::)?(std|torch|at|c10|caffe2|py\w*)\b")
_ERROR = re.compile(r"^(.*?)\b(?:error|fatal)\b[^:\n]*: (.*)((?:\n[ \t].*)*)", re.MULTILINE)
_UNDEFINED = re.compile(r"""identifier "(\w+)" is undefined|[‘'](\w+)[’'] was not declared""")  # noqa: RUF001
_QUOTED = re.compile(r"""["‘'`]([A-Za-z_][\w:]*)["’']""")  # noqa: RUF001


@functools.cache
def files() -> dict[str, str]:
    """The text of each, under its path in a build's folder."""
    paths = [*sorted(KERNELS_DIR.glob("lean/**/*.cuh")), KERNELS_DIR / "python/abi.cuh"]
    return {str(path.relative_to(KERNELS_DIR)): path.read_text("utf-8") for path in paths}


def stand_ins(mentioned: Collection[str]) -> dict[str, str]:
    """The text of a header under each of torch's names, for a source with these identifiers."""

    def is_named(pattern: str) -> bool:
        return any(map(re.compile(pattern).fullmatch, mentioned))

    extra = [header for header, names in _BROUGHT_ALONG.items() if is_named(names)]
    needs = {theirs: [f"lean/{ours}", *extra] for theirs, ours in _HEADERS.items()}
    needs["ATen/cuda/CUDAContext.h"] += ["cublas_v2.h"] if is_named(r"cublas[A-Z]\w+") else []
    return {name: "".join(f"#include <{x}>\n" for x in each) for name, each in needs.items()}


def obstacle(sources: Iterable[File]) -> str | None:
    """The first name that rules them out, as far as the text shows."""
    scans = [file.scan for file in sources]
    code = "\n".join(scan.code for scan in scans)
    macros = {"TORCH_EXTENSION_NAME", *_DEFINED.findall(code), *_DEFINED.findall(_our_code())}
    names = set(IDENTIFIER.findall(_our_code()))
    found = [name for name in _MACRO.findall(code) if name not in macros]
    for match in _QUALIFIED.finditer(code):
        if not names.issuperset(IDENTIFIER.findall(match[1])):
            found.append("".join(match[0].split()))
    included = (include.name or "" for scan in scans for include in scan.includes())
    found += [name for name in included if _TORCH_HEADER.match(name) and name not in _HEADERS]
    found += [" ".join(name.split()) for name in _OTHER_THREADS.findall(code)]
    return found[0] if found else None


def obstacle_in(summary: str, sources: Iterable[File]) -> str | None:
    """What a failed build tripped over. None where torch's headers would fail in the same way."""
    if missing := re.search(r"undefined reference to [`‘']([^(’']+)", summary):  # noqa: RUF001
        is_cpp = summary[missing.end()] == "("
        return None if is_cpp and not missing[1].startswith("vortex_") else missing[1]
    if not (error := _ERROR.search(summary)) or not summary.startswith("\n"):
        return None  # The compiler was stopped, or a library is missing.
    place, message, lines = error.groups()
    if re.match(r"ptxas|nvcc|cc1plus|[cg]\+\+|gcc", place) or "No such file" in message:
        return None
    opens_namespace = any(_OPENS_NAMESPACE.search(x.scan.code) for x in sources)
    if undefined := _UNDEFINED.search(message):
        name = undefined[1] or undefined[2]
        is_variable = re.fullmatch(r"[a-z]\w*(?<!_t)", name) and not re.search(
            rf"\b{name}(\s*[(<]|\s+\w)", lines
        )
        is_users = place.startswith("functions") or (is_variable and not opens_namespace)
        return None if is_users and "lean/" not in place else name
    may_be_ours = r"::|vortex_|lean/|\.\s*\w+\s*[(<]|\b(AT|C10|TORCH)_|^functions"
    if not opens_namespace and not re.search(may_be_ours, place + message + lines):
        return None
    names = [name for name in _QUOTED.findall(message) if not name.startswith("vortex_")]
    return names[-1] if names else place.strip(": ")


@functools.cache
def _our_code() -> str:
    return Scan("\n".join(text for path, text in files().items() if "/runtime/" not in path)).code
