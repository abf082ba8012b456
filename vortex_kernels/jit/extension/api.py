"""`load` and `load_inline`, and the context that puts them in the place of torch's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.build import toolchain, torch_loader
from vortex_kernels.jit.cache import entries, lookup
from vortex_kernels.jit.extension import loading
from vortex_kernels.jit.extension.job import Job
from vortex_kernels.jit.extension.operators import NeedsTorchsHeaders
from vortex_kernels.jit.extension.request import Request

PICKLE_VERSION = 1

_lock = threading.Lock()
_overrides = 0
_failures: dict[object, CompileError] = {}

made: dict[Any, Request] = {}  # Each is under what its call returned.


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
    return _load(dict(locals()), Path.cwd())


def load(
    name: str,
    sources: str | Path | Sequence[str | Path],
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
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    *,
    lean: bool = True,
) -> Any:
    """Builds and loads C++ and CUDA files, as `torch.utils.cpp_extension.load` does.

    The files compile side by side, and an edit compiles only those that it reaches. All else is as
    for `load_inline`.
    """
    arguments = dict(locals())
    if is_standalone:  # A program is no extension, so torch builds it.
        del arguments["lean"]
        return inspect.unwrap(torch_loader.public_module().load)(**arguments)
    return _load(arguments, Path.cwd())


@contextlib.contextmanager
def override_load_inline() -> Iterator[None]:
    """Makes `load_inline` and `load` of `torch.utils.cpp_extension` ours until the block ends.

    It holds in all threads. Enter it before a script imports those names. The script then keeps
    ours after the block too.
    """
    global _overrides
    names = vars(torch_loader.public_module())
    with _lock:
        _overrides += 1
        for ours in (load, load_inline) if _overrides == 1 else ():
            name = ours.__name__
            names[name] = functools.update_wrapper(functools.partial(ours), names[name])
    try:
        yield
    finally:
        with _lock:
            _overrides -= 1
            for name in ("load", "load_inline") if _overrides == 0 else ():
                names[name] = names[name].__wrapped__


def unpickle(version: int, arguments: dict[str, Any], cwd: str, function: str = "") -> Any:
    """Returns an extension, or one of its functions. Pickles name this function."""
    if version != PICKLE_VERSION:
        raise UnsupportedInput(
            f"this saved function has version {version}; accepted: {PICKLE_VERSION}. "
            "For a later one, upgrade vortex_kernels."
        )
    loaded = _load(arguments | {"verbose": False}, Path(cwd))
    return getattr(loaded, function) if function else loaded


def recipe(request: Request) -> tuple[Any, ...]:
    """Returns the function and the arguments that make the same extension in another process."""
    return unpickle, (PICKLE_VERSION, request.arguments, str(request.cwd))


def _load(arguments: dict[str, Any], cwd: Path) -> Any:
    # The caller may go on to change its lists.
    arguments = {k: x.copy() if isinstance(x, list | dict) else x for k, x in arguments.items()}
    request = Request(arguments, cwd)
    job = Job(request, _arches(), is_lean=bool(arguments["lean"]))
    defines_operators = any(name.startswith("TORCH_LIBRARY") for name in request.mentioned)
    if job.is_lean and arguments.get("gil_not_used"):  # A lean tensor needs the GIL.
        job = job.because_of("gil_not_used=True")
    elif job.is_lean and not (request.is_python_module or defines_operators):
        job = job.because_of("is_python_module=False")
    try:
        return _loaded(job)
    except NeedsTorchsHeaders as lack:
        return _loaded(job.because_of(str(lack)))


def _loaded(job: Job) -> Any:
    request = job.request
    library = lookup.find(job) or _build(job)
    if request.arguments["verbose"]:
        print(f"Loading extension module {request.name} from {library}, which was built by:")
        for name in (entries.COMMAND, entries.REPORT):
            print(library.with_name(name).read_text("utf-8"))
    loaded = loading.load(request.name, library, request.is_python_module, recipe(request))
    made[loaded] = request
    return loaded


def _build(job: Job) -> Path:
    """Returns the library. Sources that the compiler has refused raise the same error at once."""
    tools = *toolchain.candidates(), os.environ.get("CC"), os.environ.get("CXX")
    if known := _failures.get(attempt := (job.key(), job.root or entries.cache_root(), tools)):
        raise CompileError(str(known), known.log)
    try:
        library = lookup.library_for(job)
    except CompileError as error:
        # A missing file or a killed compiler can be put right with no edit.
        if ": error" in str(error) and "collect2" not in str(error):
            _failures[attempt] = CompileError(str(error), error.log)
        raise
    if (
        job.request.arguments.get("use_pch")
        and entries.read_manifest(library)["headers"] == "torch"
    ):
        warnings.warn(
            "use_pch has no effect: a precompiled header would be written into torch's own folder",
            RuntimeWarning,
            stacklevel=5,
        )
    return library


def _arches() -> tuple[str, ...]:
    """Returns every GPU's architecture, since a function runs wherever its tensors are."""
    devices = range(torch.cuda.device_count()) if target.has_gpu() else [None]
    return tuple(sorted(set(map(target.current_arch, devices))))
