"""One build of a `load_inline` call, with the lean headers or with torch's."""

from __future__ import annotations

import dataclasses
import platform
import sysconfig
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from vortex_kernels.jit.build import libraries, toolchain
from vortex_kernels.jit.build.folder import CUDA_UNIT, HOST_UNIT, Build, BuildFailed, Folder, Unit
from vortex_kernels.jit.build.job import digest
from vortex_kernels.jit.cache.lookup import BuildInstead
from vortex_kernels.jit.extension import lean
from vortex_kernels.jit.extension.request import Request

_TORCH_LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python")
_STAND_INS = "stand_ins"


@dataclass(frozen=True)
class Job:
    """`arches` are those of all the GPUs that it may run on."""

    request: Request
    arches: tuple[str, ...]
    root: Path | None
    is_lean: bool
    # A lean job's fallback has a key of its own, so that lean=False does not affect later calls.
    replaces: str | None = None
    cause: str | None = None  # for messages

    @property
    def name(self) -> str:
        return self.request.name[:64]

    @property
    def arch(self) -> str:
        return self.arches[0]

    @cached_property
    def fallback(self) -> Job | None:
        return (
            dataclasses.replace(self, is_lean=False, replaces=self.key()) if self.is_lean else None
        )

    def because_of(self, cause: str) -> Job:
        assert self.fallback
        return dataclasses.replace(self.fallback, cause=cause)

    def __str__(self) -> str:
        why = f" with torch's headers, because of `{self.cause}`" if self.cause else ""
        return f"{self.request.name} for {' and '.join(self.arches)}{why}"

    def key(self) -> str:
        return self._key

    def compile(self, toolkit: toolchain.Toolkit, path: Path) -> Build:
        request = self.request
        folder = Folder(path, toolkit, request.snapshot, request.headers())
        # g++ reads these to show the line of an error.
        for name, text in {**request.cpp_sources, **request.cuda_sources}.items():
            folder.write(name, text)
        for name, text in self._lean_files.items():
            folder.write(name, text)
        folder.link("torch_libraries", Path(torch.__file__).with_name("lib"))
        needed = libraries.link(self._nvidia, folder, toolkit)
        last = libraries.header_folders(folder)
        first = [f"-I{_STAND_INS}"] if self.is_lean else []
        cuda_flags = [*first, *self._cuda_flags, *folder.cuda_includes]
        cuda_flags += [f"-Xcompiler=-idirafter,{each}" for each in last]
        host_flags = [*first, *self._host_flags, *folder.host_includes]
        host_flags += [f"-idirafter{each}" for each in last]
        host, cuda = self._units
        try:
            library = folder.compile(
                Unit(cuda, cuda_flags), Unit(host, host_flags), self._link_flags
            )
        except BuildFailed as failure:
            if self.is_lean and (cause := lean.obstacle_in(failure.summary, request.files)):
                raise BuildInstead(self.because_of(cause)) from None
            raise
        commands = [["c++", *host_flags, "-c", HOST_UNIT], ["nvcc", *cuda_flags, "-c", CUDA_UNIT]]
        command = "\n".join(map(" ".join, commands[: 1 + bool(cuda)]))
        exports = {"headers": "lean" if self.is_lean else "torch", "libraries": needed}
        return Build(library, f"{host}\n{cuda}", command, folder.log(), exports, ())

    @cached_property
    def _key(self) -> str:
        snapshot = self.request.snapshot
        # A lean binary holds nothing of torch's or Python's, so it serves all their versions.
        versions = [torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")]
        return digest(
            *("load_inline", self._units, snapshot.digest, snapshot.prelude_digest),
            *(
                self._host_flags,
                self._cuda_flags,
                self._link_flags,
                self.request.link_flags.digests,
            ),
            *(toolchain.added_flags(), toolchain.cuda_major(), platform.machine()),
            self._lean_files if self.is_lean else [self.replaces, *versions],
        )

    @cached_property
    def _lean_files(self) -> dict[str, str]:
        if not self.is_lean:
            return {}
        files = lean.files() | lean.stand_ins(self.request.snapshot.mentioned)
        return {f"{_STAND_INS}/{name}": text for name, text in files.items()}

    @cached_property
    def _units(self) -> tuple[str, str]:
        request = self.request
        cpp, cuda = request.texts()
        named = f"#undef TORCH_EXTENSION_NAME\n#define TORCH_EXTENSION_NAME {request.name}\n"
        for_host = ["torch/extension.h"] if request.implicit_headers else []
        for_host += ["lean/runtime/module.cuh"] if self.is_lean else []
        for_cuda = ["torch/types.h", "cuda.h", "cuda_runtime.h"] if request.implicit_headers else []
        bindings = _lean_bindings(request) if self.is_lean else _pybind11_bindings(request)
        host = f'{named}{request.host_flags.defines}{_includes(for_host)}{cpp}#line 1 "functions"\n'
        opening = f"{named}{request.cuda_flags.defines}{_includes(for_cuda)}"
        return host + bindings, cuda and opening + cuda

    @property
    def _host_flags(self) -> list[str]:
        # Function-local statics would otherwise be shared with an earlier version of the source.
        return [*(["-fno-gnu-unique"] if self.is_lean else []), *self.request.host_flags.words]

    @property
    def _cuda_flags(self) -> list[str]:
        given = self.request.cuda_flags
        targets = [] if given.names_an_arch else map(toolchain.target_flag, self.arches)
        ours = ["-Xptxas=-v", *(["-Xcompiler=-fno-gnu-unique"] if self.is_lean else [])]
        return [*targets, *ours, *given.words]

    @cached_property
    def _nvidia(self) -> list[str]:
        """torch's modules can call these without asking, because torch has loaded them."""
        used = libraries.used_by(self.request.snapshot.mentioned)
        return sorted(used | self.request.link_flags.nvidia)

    @property
    def _link_flags(self) -> list[str]:
        flags = ["-Ltorch_libraries", *self.request.link_flags.words]
        flags += [f"-l{name}" for name in self._nvidia]
        if self.is_lean:
            return ["-Wl,--no-undefined", *flags]
        ours = [name for name in _TORCH_LIBRARIES if torch.version.cuda or "cuda" not in name]
        return [*flags, *(f"-l{name}" for name in ours)]


def _lean_bindings(request: Request) -> str:
    rows = (
        f'{{"{name}", vortex_python::entry<&{name}>, kPyFastCall, {_literal(doc)}}},\n'
        for name, doc in (request.functions or {}).items()
    )
    return (
        f"static PyMethodDef vortex_definitions[] = {{{''.join(rows)}{{}}}};\n"
        'extern "C" __attribute__((visibility("default"))) PyObject* vortex_functions() {\n'
        "  return vortex_python::functions_of(vortex_definitions);\n}\n"
    )


def _pybind11_bindings(request: Request) -> str:
    if request.functions is None:
        return ""
    wrapper = "torch::wrap_pybind_function" if request.translates_errors else ""
    rows = (
        f'm.def("{name}", {wrapper}({name}), {_literal(doc)});\n'
        for name, doc in request.functions.items()
    )
    tag = ", pybind11::mod_gil_not_used()" * request.gil_not_used
    return f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m{tag}) {{{''.join(rows)}}}\n"


def _includes(headers: list[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def _literal(text: str) -> str:
    data = text.encode(errors="replace")
    return '"{}"'.format("".join(f"\\{byte:03o}" for byte in data))
