"""Builds and loads the kernels under kernels_cu."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vortex_kernels.jit import KERNELS_DIR, Module, Template, background, batch, target
from vortex_kernels.jit.binding.program import Program
from vortex_kernels.jit.binding.steps import Step, View
from vortex_kernels.jit.constants import Constant

# The include guards of headers that are slow to parse, and that attention does without: the 16-bit
# types (see kernels_cu/attention/common/elements.cuh) and C++17's special functions.
_SKIPPED_HEADERS = ("-D__CUDA_BF16_H__", "-D__CUDA_FP16_H__", "-D_GLIBCXX_BITS_SPECFUN_H")

Launch = Callable[[tuple[Any, ...]], Any]  # It takes the inputs, and returns the outputs.

_built: set[tuple[str, str, str]] = set()


@functools.cache
def shipped_template(source: str, header: str = "") -> Template:
    """`source` is a path under kernels_cu, and `header` goes before it. Tests bound the spills."""
    name, path = source.removesuffix(".cu").replace("/", "_"), KERNELS_DIR / source
    flags = _SKIPPED_HEADERS if source.startswith("attention/") else ()
    if not header:
        return Template.from_file(path, name, flags=flags, allow_spills=True)
    name += f"_{hashlib.sha256(header.encode()).hexdigest()[:24]}"
    template = Template(header + path.read_text("utf-8"), name, flags=flags, allow_spills=True)
    template._folder = path.parent.resolve()
    return template


@functools.cache
def shipped_module(
    source: str, device: torch.device | None, header: str = "", /, **constants: Constant
) -> Module:
    """Like `specialize`, without looking for edits to the files on each call."""
    return shipped_template(source, header).specialize(device=device, **constants)


def requests(steps: Sequence[Step], arch: str) -> list[batch.Request]:
    """The distinct builds that the steps need."""
    each = (
        batch.Request(shipped_template(s.source, s.header), arch, s.constants, s.title)
        for s in steps
    )
    return list({request.identity: request for request in each}.values())


def are_built(steps: Sequence[Step], device: torch.device) -> bool:
    """Whether `bind` would need no compiler. What is missing is built in the background."""
    return background.are_built(requests(steps, target.current_arch(_gpu(device))))


def build(steps: Sequence[Step], device: torch.device) -> None:
    """Compiles what is missing, side by side."""
    wanted = requests(steps, target.current_arch(_gpu(device)))
    if new := [request for request in wanted if request.identity not in _built]:
        batch.build_all(new, progress=False)
    _built.update(request.identity for request in new)


def bind(steps: Sequence[Step], outputs: Sequence[View | None], device: torch.device) -> Launch:
    """Returns what launches the steps, once they are built. On no GPU, nothing can launch."""
    build(steps, device)
    gpu = _gpu(device)
    modules = [shipped_module(step.source, gpu, step.header, **step.constants) for step in steps]
    calls = zip(modules, steps, strict=True)
    functions = [(getattr(module, step.entry_point), step.arguments) for module, step in calls]
    return Program(functions, outputs, device).run


def _gpu(device: torch.device) -> torch.device | None:
    return device if device.type == "cuda" else None
