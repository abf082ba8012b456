"""Says what the lean headers lack for a source, where torch's own would have it.

A wrong guess at a lack only costs a second build. But that takes half a minute, so a name counts
only if torch's headers, or the system's that they bring along, really have it.
"""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from vortex_kernels.jit.build import toolchain
from vortex_kernels.jit.build.text.scan import IDENTIFIER, Scan
from vortex_kernels.jit.extension import lean
from vortex_kernels.jit.extension.request import Request

_INCLUDE = Path(torch.__file__).with_name("include")
_API = "torch/csrc/api/include"
_SEARCHED = (
    f"c10/**/*.h torch/*.h torch/headeronly/**/*.h {_API}/**/*.h torch/csrc/autograd/*.h "
    "torch/csrc/*.h torch/csrc/utils/*.h ATen/*.h ATen/core/*.h ATen/cuda/*.*h pybind11/**/*.h"
)
_C_HEADERS = "ctype errno fcntl inttypes locale pthread signal stdarg time unistd wchar sys/time"
_BROUGHT_ALONG = re.compile(
    r"_?Py\w+|py|pybind11|caffe2|fmt|thrust|THP\w+|(?i:cu(blas|sparse|solver))\w+|__nv_\w+"
    r"|CU[a-z_]\w+|cu[A-Z]\w+|make_\w+\d"
)
# Only torch's CUDA headers have these, so an error means that the source includes none of those.
_CUDA_NAMES = re.compile(r"C10_CUDA_\w+|AT_CUDA_CHECK|\w*CUDA(Guard|Stream|BlasHandle)")

_SPACES = r"(?:torch|at|c10|caffe2|pybind11|py)"
_QUALIFIED = re.compile(rf"(?<![\w:])(?:::)?{_SPACES}\s*((?:::\s*\w+\s*)+)")
_MACRO = re.compile(r"\b(?:AT|C10|TORCH|PYBIND11|CAFFE2?)_\w+")
_DEFINED = re.compile(r"#\s*define\s+(\w+)")

_ERROR = re.compile(r"^(.*?)\b(?:error|fatal)\b[^:\n]*: (.*)((?:\n[ \t].*)*)", re.MULTILINE)
_UNKNOWN = re.compile(
    r"(?:(class|struct|enum|namespace) )?'(?P<owner>[^']+)' has no member (named )?'(?P<a>\w+)'"
    r"|'(?P<b>\w+)' (?:is not a member of|in namespace) '(?P<space>[^']+)'"
    r"|'(?:(?P<scope>\w+)::)?(?P<c>[\w:]+)' (is undefined|was not declared|has not been declared"
    r"|does not name a type)"
)


def in_conditions(request: Request) -> str | None:
    """Returns what would make the preprocessor take another branch, with no error to show it."""
    ours = _defined(request)
    for scan in _scans(request):
        for directive in scan.directives:
            if directive.word.startswith(("if", "elif")):
                text = scan.text[directive.start : directive.end]
                for name in re.findall(r'__has_include\s*\(\s*[<"]([^>"]+)', text):
                    if _is_a_missing_header(name):
                        return name
                for name in _MACRO.findall(directive.rest):
                    if name not in ours and _torch_has(name, r"define\s+{}\b"):
                        return name
    return None


def in_failure(summary: str, request: Request) -> str | None:
    """Returns what a failed build tripped over, or None if torch's headers would fail too."""
    summary = re.sub('["`\u2018\u2019]', "'", summary)
    if missing := re.search(r"undefined reference to '(?:__wrap_)?([^(']+)(.*)", summary):
        name, parameters = missing.groups()
        # A library that was compiled before takes torch's own tensors.
        is_linked = "vortex_lean" in parameters and request.link_flags.words
        is_users = parameters.startswith("(") and not re.match(f"vortex_|{_SPACES}::", name)
        return (
            None if is_users and not is_linked else re.sub(r"_ZNSt6thread.*", "std::thread", name)
        )
    # g++ says this of a function with an unknown type among its parameters, and then names that.
    errors = (x for x in _ERROR.finditer(summary) if not x[2].endswith("declared void"))
    if not (error := next(errors, None)) or not summary.startswith("\n"):
        return None  # The compiler was stopped, or a library is missing.
    place, message, lines = error.groups()
    if re.match(r"ptxas|nvcc|nvlink|cc1plus|[cg]\+\+|gcc|collect2", place):
        return None
    if header := re.search(r"(\S+): No such file", message):
        return header[1] if _is_a_missing_header(header[1]) else None
    before, at_caret = _around_the_caret(lines, request)
    code = "\n".join(scan.code for scan in _scans(request))
    if unknown := _UNKNOWN.search(message):
        name = unknown["a"] or unknown["b"] or unknown["c"].rpartition("::")[2]
        owner = unknown["owner"] or unknown["space"] or unknown["scope"] or ""
        if _is_known_to_torch(name, owner, code):
            return name
    elif "name followed by '::'" in message and (word := IDENTIFIER.match(at_caret)):
        if _is_known_to_torch(word[0], "".join(re.findall(r"(\w+)::$", before)), code):
            return word[0]
    elif not message.startswith("expected") and _is_about_torch(error, before, request):
        names = [x for x in re.findall(r"'([A-Za-z_][\w:]*)'", message) if "vortex_" not in x]
        return names[-1] if names else place.strip(": ")
    # A macro or a type that is unknown can also look like bad syntax, or be blamed on a neighbour.
    return next(_names_we_lack(lines, request), None)


def _is_known_to_torch(name: str, owner: str, code: str) -> bool:
    """Returns whether torch's headers would declare a name, in that class or namespace."""
    if _CUDA_NAMES.fullmatch(name) and name in _our_names():
        return False
    if re.fullmatch(rf"({_SPACES}|vortex_lean)(::[a-z_]+)*", owner):
        return _torch_has(name, r"\b{}\b", "cuda" * owner.endswith("::cuda"))
    if kind := re.match(r"(?:\w+ )?(?:vortex_lean|pybind11)::(\w+)", owner):
        if kind[1] == "Tensor":
            return _torch_has(name, r"\b{}\s*[(<]", "core/TensorB")
        return _torch_has(name, r"\b{}\b", kind[1])
    opened = " ".join(re.findall(r"\busing\s+namespace\s+(?:::)?(\w+)", code))
    if (owner or opened).count("std") and name in _system_names("bits/stdc++"):
        return True
    if owner:
        return False
    is_called = re.search(rf"\b{name}\s*[(<]", code)  # A tensor's namespace is searched for it.
    is_open = re.search(rf"\b{_SPACES}\b", opened) and not name.islower()
    return bool(
        _BROUGHT_ALONG.fullmatch(name)
        or _torch_has(name, r"\b{}\b" if is_open else r"(define|namespace)\s+{}\b")
        or (is_called and _torch_has(name, r"[\w>&*] {}\s*\("))
        or name in _system_names(_C_HEADERS)
    )


def _is_about_torch(error: re.Match[str], before: str, request: Request) -> bool:
    """Returns whether an error about types may come from an overload that we do not have."""
    place, message, lines = error.groups()
    plain = r"'(const )?[\w ]+( ?\*+)?'"  # torch turns no tensor into a number or a pointer.
    if re.search(rf"(from|convert) '(const )?\w+::Tensor'( {{aka [^}}]*}})? to {plain}", message):
        return False
    said = place + message + "".join(re.findall(r"(?:argument|object|operand) types? .*", lines))
    said += "".join(re.findall(r"lean/\S+ note: candidate", error.string[error.end() :]))
    if re.search(rf"vortex_|lean/|\b{_SPACES}::|^functions|incomplete type|'std::", said):
        return True
    if "atomic" in message:
        return any("CUDAApplyUtils" in scan.text for scan in _scans(request))
    while (shorter := re.sub(r"\([^()]*\)", "", before)) != before:
        before = shorter
    callee = before.rpartition("(")[0] if "(" in before else "."
    is_ours = re.search(rf"(\.\w*|\b{_SPACES}::[\w:]+|\b(AT|C10|TORCH)_\w+)\s*(<[^<]*>)?$", callee)
    return "argument" in message and bool(is_ours)


def _around_the_caret(lines: str, request: Request) -> tuple[str, str]:
    """Returns the statement up to where an error points, and the rest of that line."""
    if shown := re.search(r"^((?:[ \d]*\|)? *)(.*)\n([ |~]*)\^", lines, re.MULTILINE):
        line, column = shown[2], len(shown[3]) - len(shown[1])
        for scan in _scans(request):
            if (start := scan.text.find(line)) >= 0:
                return scan.code[: start + column].rpartition(";")[2], line[column:]
    return "", ""


def _names_we_lack(text: str, request: Request) -> Iterator[str]:
    for name in _MACRO.findall(text):
        if name not in _defined(request) and _torch_has(name, r"define\s+{}\b"):
            yield name
    for match in _QUALIFIED.finditer(text):
        words = set(IDENTIFIER.findall(match[1])) - _our_names()
        part = "cuda" * ("cuda::" in match[1])
        if words and all(_torch_has(word, r"\b{}\b", part) for word in words):
            yield "".join(match[0].split())


def _is_a_missing_header(name: str) -> bool:
    is_torchs = any((folder / name).is_file() for folder in (_INCLUDE, _INCLUDE / _API))
    return name not in lean.HEADERS and (is_torchs or name == "Python.h")


def _scans(request: Request) -> list[Scan]:
    snapshots = [source.snapshot for source in request.sources]
    return [file.scan for each in snapshots for file in (each.opening, *each.files)]


def _defined(request: Request) -> set[str]:
    texts = [scan.text for scan in _scans(request)] + list(lean.files().values())
    by_torch = "TORCH_EXTENSION_NAME", "TORCH_API_INCLUDE_EXTENSION_H", *lean.VERSION_MACROS
    return {*by_torch, *_DEFINED.findall("\n".join(texts))}


@functools.cache
def _our_names() -> set[str]:
    return Scan(
        "\n".join(x for path, x in lean.files().items() if "runtime" not in path)
    ).identifiers


def _torch_has(name: str, pattern: str, part: str = "") -> bool:
    """Returns whether its headers have the name where `pattern` has `{}`, outside a comment.

    If some headers have `part` in their paths, only those are read.
    """
    files = [path for each in _SEARCHED.split() for path in _INCLUDE.glob(each)]
    chosen = [path for path in files if part in str(path).removeprefix(str(_INCLUDE))]
    texts = (path.read_text("latin-1") for path in chosen or files)
    found = re.compile(pattern.format(name)).search
    return any(name in text and found(text) and found(Scan(text).code) for text in texts)


@functools.cache
def _system_names(headers: str) -> set[str]:
    """Returns the words of the system's headers, whose private ones all start with `_`."""
    text = "".join(f"#include <{name}.h>\n" for name in headers.split())
    command = [*toolchain.host_commands()["CXX"], *"-E -P -dD -std=c++20 -x c++ -".split()]
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace")
    code = re.sub(r"(?m)^#define (\w+).*", r"\1", done.stdout)
    return set(IDENTIFIER.findall(code))
