"""The arguments of one call of `load` or `load_inline`, checked."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build.source import Snapshot, check_size, clean_text
from vortex_kernels.jit.build.text.scan import Scan
from vortex_kernels.jit.extension import flags

_IMPLICIT = {False: ["torch/extension.h"], True: ["torch/types.h", "cuda.h", "cuda_runtime.h"]}


class Source(NamedTuple):
    """One translation unit. One that was given as text has `parts`, such as `cuda_sources[1]`."""

    is_cuda: bool
    snapshot: Snapshot
    parts: Mapping[str, str]


class Request:
    """`arguments` are under torch's names for them. Relative paths begin at `cwd`."""

    def __init__(self, arguments: Mapping[str, Any], cwd: Path) -> None:
        self.arguments, self.cwd, given = arguments, cwd, arguments.get
        if given("sycl_sources") or given("extra_sycl_cflags") or given("with_sycl"):
            raise UnsupportedInput("SYCL is not supported; use torch's loader for it")
        self.name = _checked_name(given("name"))
        self.is_python_module = bool(given("is_python_module"))
        folder = (cwd / (given("build_directory") or ".")).resolve()
        if not folder.is_dir():
            raise UnsupportedInput(f"build_directory is {str(folder)!r}, which is not a folder")
        self.root = folder / "vortex_kernels" if given("build_directory") else None
        self.host_flags = flags.for_compiler("extra_cflags", given("extra_cflags"), folder)
        self.cuda_flags = flags.for_compiler(
            "extra_cuda_cflags", given("extra_cuda_cflags"), folder
        )
        self.link_flags = flags.for_linker(given("extra_ldflags"), folder)
        named = [
            cwd / x for x in flags.strings("extra_include_paths", given("extra_include_paths"))
        ]
        self._include_dirs = flags.watched(
            named + self.cuda_flags.include_dirs + self.host_flags.include_dirs
        )
        self._scans: dict[str, Scan] = {}
        self.sources = list(self._files() if "sources" in arguments else self._texts(folder))
        self.mentioned = {name for source in self.sources for name in source.snapshot.mentioned}

        if given("with_cuda") not in (None, True) and any(x.is_cuda for x in self.sources):
            raise UnsupportedInput("with_cuda is False, but CUDA sources were given")
        binds = any(name.startswith(("PYBIND11_", "PyInit_")) for name in self.mentioned)
        if self.is_python_module and "functions" in arguments and not binds:
            raise UnsupportedInput(
                "functions is None and the sources have no PYBIND11_MODULE, so nothing could be "
                "called; list the functions, or pass is_python_module=False"
            )

    def _files(self) -> Iterator[Source]:
        given = self.arguments["sources"]
        names = flags.strings("sources", [given] if isinstance(given, str | Path) else given)
        if not names:
            raise UnsupportedInput("sources is empty; accepted: a file, or a list of them")
        for name in names:
            if not (path := Path(os.path.abspath(self.cwd / name))).is_file():
                raise UnsupportedInput(f"sources holds {name!r}, which is not a file")
            if path.suffix == ".sycl":
                raise UnsupportedInput("SYCL is not supported; use torch's loader for it")
            yield self._source(path.suffix in (".cu", ".cuh"), path, path.parent.resolve(), [], {})

    def _texts(self, folder: Path) -> Iterator[Source]:
        given = self.arguments
        cpp, cuda = (_checked_texts(name, given[name]) for name in ("cpp_sources", "cuda_sources"))
        if given["functions"] is not None:
            cpp["functions"] = _bindings(given)
        for is_cuda, parts in enumerate((cpp, cuda)):
            text = "".join(f'#line 1 "{name}"\n{part}\n\n' for name, part in parts.items())
            headers = [] if given["no_implicit_headers"] else _IMPLICIT[bool(is_cuda)]
            if parts or not is_cuda:
                yield self._source(bool(is_cuda), text, folder, headers, parts)

    def _source(
        self,
        is_cuda: bool,
        origin: str | Path,
        folder: Path,
        headers: list[str],
        parts: Mapping[str, str],
    ) -> Source:
        opening = (self.cuda_flags if is_cuda else self.host_flags).opening
        opening += "".join(f"#include <{header}>\n" for header in headers)
        snapshot = Snapshot(origin, self.name, folder, self._include_dirs, opening, self._scans)
        return Source(is_cuda, snapshot, parts)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"\w{1,200}", name, re.ASCII):
        raise UnsupportedInput(
            f"name is {name!r}; accepted: up to 200 letters, digits and underscores"
        )
    return name


def _checked_texts(argument: str, given: object) -> dict[str, str]:
    texts = [given] if isinstance(given, str) else given or []
    if not isinstance(texts, list | tuple) or not all(isinstance(x, str) for x in texts):
        raise UnsupportedInput(
            f"{argument} is a {type(given).__name__}; accepted: a string, or a list of strings"
        )
    check_size(argument, sum(map(len, texts)))
    names = [argument] if len(texts) == 1 else [f"{argument}[{i}]" for i in range(len(texts))]
    return {name: clean_text(text) for name, text in zip(names, texts, strict=True) if text}


def _bindings(arguments: Mapping[str, Any]) -> str:
    """Returns the `PYBIND11_MODULE` that `functions` stands for."""
    given, rows = arguments["functions"], ""
    if not isinstance(given, str | list | tuple | dict):
        raise UnsupportedInput(f"functions is {given!r}; accepted: a name, a list or a dict")
    wrapper = "torch::wrap_pybind_function" if arguments["with_pytorch_error_handling"] else ""
    for name in [given] if isinstance(given, str) else given:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w:]*(<[\w:, ]+>)?", name):
            raise UnsupportedInput(
                f"functions holds {name!r}; accepted: the name of a C++ function"
            )
        text = str(given[name] if isinstance(given, dict) else name).encode(errors="replace")
        escaped = re.sub(rb"[^\w ]", lambda byte: b"\\%03o" % byte[0][0], text).decode()
        if (row := f'm.def("{name}", {wrapper}({name}), "{escaped}");\n') not in rows:
            rows += row
    tag = ", pybind11::mod_gil_not_used()" * bool(arguments["gil_not_used"])
    header = "#include <torch/extension.h>\n" * bool(wrapper and arguments["no_implicit_headers"])
    return f"{header}PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{tag}) {{{rows}}}"
