"""The process that runs a function under a tool. Its arguments are a folder and a mode.

It leaves in the folder what the tool cannot know: the kernels' sources, and how the call ended.
"""

from __future__ import annotations

import gc
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vortex_kernels.inspection import parcel
from vortex_kernels.jit import Module
from vortex_kernels.jit.build.source import kept_name
from vortex_kernels.jit.extension import api as extensions


def _sources() -> list[tuple[str, str, str]]:
    """Returns the compiler's name, the user's name and the text of each source that is loaded."""
    snapshots = [x._origin.job.snapshot for x in gc.get_objects() if type(x) is Module]
    found = []
    for request in extensions.made.values():
        snapshots += [source.snapshot for source in request.sources]
        parts = (each for x in request.sources if x.is_cuda for each in x.parts.items())
        found += [(kept_name(name), f"{request.name}'s {name}", text) for name, text in parts]
    for file in (file for snapshot in snapshots for file in snapshot.files):
        name = Path(file.name).name if Path(file.name).is_absolute() else kept_name(file.name)
        found.append((name, file.name, file.scan.text))
    return list(dict.fromkeys(found))


def _once(call: Callable[[], object], folder: Path) -> None:
    call()


def _marked(call: Callable[[], object], folder: Path) -> None:
    """Makes a call that loads and tunes, and then one for Nsight Compute to see."""
    call()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


def _traced(call: Callable[[], object], folder: Path) -> None:
    call()
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as trace:
        call()
        torch.cuda.synchronize()
    trace.export_chrome_trace(str(folder / "trace.json"))


def main(folder: Path, mode: str) -> None:
    notes: dict[str, Any] = {"sources": [], "error": None, "ended": False}

    def write() -> None:
        notes["sources"] = _sources()
        (folder / "notes.json").write_text(json.dumps(notes))

    try:
        function, inputs, has_gradients = parcel.load(folder / "parcel.pt")
        write()  # A kernel may never return.
        with torch.set_grad_enabled(has_gradients):
            modes = {"once": _once, "marked": _marked, "traced": _traced}
            modes[mode](lambda: function(*inputs), folder)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        traceback.print_exc()
        notes["error"] = f"{type(error).__name__}: {error}".strip()
    notes["ended"] = True
    write()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
