"""`load_inline`, and the context that puts it in the place of torch's."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.build import torch_settings
from vortex_kernels.jit.cache import entries, lookup
from vortex_kernels.jit.extension import flags, loading, request
from vortex_kernels.jit.extension.job import Job
from vortex_kernels.jit.extension.lean import obstacle

_lock = threading.Lock()
_overrides = 0


class Made(NamedTuple):
    """How an extension was made, so that another process can make it again."""

    arguments: dict[str, Any]
    folder: Path  # The current one at the time.
    request: request.Request


made: dict[Any, Made] = {}  # Each is under what `load_inline` returned.


def load_inline(
    name: str,
    cpp_sources: str | Sequence[str],
    cuda_sources: str | Sequence[str] | None = None,
    sycl_sources: str | Sequence[str] | None = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[str | Path] | None = None,
    build_directory: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    gil_not_used: bool = False,
    *,
    lean: bool = True,
) -> Any:
    """Builds and loads C++ and CUDA sources, as `torch.utils.cpp_extension.load_inline` does.

    It takes the same arguments and returns the same kind of module, from this package's cache.
    Lean headers stand in for torch's where they can, which makes a build much shorter.
    docs/load_inline.md lists what they cover, and how each argument is treated.

    Args:
        lean: False builds with torch's own headers in any case.

    Raises:
        CompileError: The sources do not compile, or the result cannot be stored or loaded.
        UnsupportedInput: An argument is refused.
    """
    arguments = dict(locals())
    if sycl_sources or extra_sycl_cflags or with_sycl:
        raise UnsupportedInput("SYCL is not supported; use torch's load_inline for it")
    if cuda_sources and with_cuda is not None and not with_cuda:
        raise UnsupportedInput("with_cuda is False, but cuda_sources were given")
    folder = request.checked_folder(build_directory)
    host_flags = flags.for_compiler("extra_cflags", extra_cflags, folder)
    cuda_flags = flags.for_compiler("extra_cuda_cflags", extra_cuda_cflags, folder)
    include_dirs = [*map(Path, flags.strings("extra_include_paths", extra_include_paths))]
    asked = request.Request(
        name=request.checked_name(name),
        cpp_sources=request.checked_sources("cpp_sources", cpp_sources),
        cuda_sources=request.checked_sources("cuda_sources", cuda_sources),
        functions=request.checked_functions(functions),
        host_flags=host_flags,
        cuda_flags=cuda_flags,
        link_flags=flags.for_linker(extra_ldflags, folder),
        include_dirs=flags.watched(
            include_dirs + cuda_flags.include_dirs + host_flags.include_dirs
        ),
        folder=folder,
        implicit_headers=not no_implicit_headers,
        translates_errors=bool(with_pytorch_error_handling),
        gil_not_used=bool(gil_not_used),
    )
    defines_a_module = any(x.startswith(("PYBIND11_", "PyInit_")) for x in asked.snapshot.mentioned)
    if is_python_module and functions is None and not defines_a_module:
        raise UnsupportedInput(
            "functions is None and the sources have no PYBIND11_MODULE, so nothing could be "
            "called; list the functions, or pass is_python_module=False"
        )
    root = folder / "vortex_kernels" if build_directory else None
    job = Job(asked, _arches(), root, is_lean=bool(lean))
    if lean and not (is_python_module and with_pytorch_error_handling):
        option = "with_pytorch_error_handling" if is_python_module else "is_python_module"
        job = job.because_of(f"{option}=False")
    elif lean and gil_not_used:  # A lean tensor needs the GIL.
        job = job.because_of("gil_not_used=True")
    library = lookup.find(job) or _build(job, use_pch)
    if verbose:
        print(f"Loading extension module {name} from {library}, which was built by:")
        print(
            *(library.with_name(x).read_text("utf-8") for x in (entries.COMMAND, entries.REPORT)),
            sep="\n",
        )
    loaded = loading.load(name, library, bool(is_python_module))
    made[loaded] = Made(arguments, Path.cwd(), asked)
    return loaded


@contextlib.contextmanager
def override_load_inline() -> Iterator[None]:
    """Makes `torch.utils.cpp_extension.load_inline` ours, in all threads, until the block ends.

    Enter it before a script imports that name. The script then keeps ours after the block too.
    """
    global _overrides
    cpp_extension = torch_settings.import_cpp_extension()
    with _lock:
        _overrides += 1
        if _overrides == 1:
            ours = functools.partial(load_inline)
            # Our builds reach torch's through the `__wrapped__` that this sets.
            cpp_extension.load_inline = functools.update_wrapper(ours, cpp_extension.load_inline)
    try:
        yield
    finally:
        with _lock:
            _overrides -= 1
            if _overrides == 0:
                cpp_extension.load_inline = cpp_extension.load_inline.__wrapped__


def _build(job: Job, use_pch: bool) -> Path:
    if job.is_lean and (cause := obstacle(job.request.files)):
        job = job.because_of(cause)
    library = lookup.library_for(job)
    if use_pch and entries.read_manifest(library)["headers"] == "torch":
        warnings.warn(
            "use_pch has no effect: a precompiled header would be written into torch's own folder",
            RuntimeWarning,
            stacklevel=3,
        )
    return library


def _arches() -> tuple[str, ...]:
    """Returns every GPU's architecture, since a function runs wherever its tensors are."""
    devices = range(torch.cuda.device_count()) if target.has_gpu() else [None]
    return tuple(sorted(set(map(target.current_arch, devices))))
