"""The overrides of one process under `vortex-kernels run`, and the report at its end."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from vortex_kernels.integrations.sdpa import override_sdpa, scopes
from vortex_kernels.jit.cache import lookup
from vortex_kernels.jit.extension import override_load_inline

_blocks: dict[str, AbstractContextManager[Any]] = {}  # They stay open until the process ends.


def start(settings: Mapping[str, Any]) -> None:
    """Turns on each override whose target has been imported. It is called after each of those."""
    if "sdpa" not in _blocks:
        if "sdpa" in settings["overrides"]:
            block = override_sdpa(settings["precision"], wait=settings["wait"], all_threads=True)
        else:
            block = scopes.listening()
        _blocks["sdpa"] = block
        _Ending(block.__enter__(), settings["process"])
    is_imported = "torch.utils.cpp_extension" in sys.modules
    if "load" in settings["overrides"] and is_imported and "load" not in _blocks:
        _blocks["load"] = override_load_inline()
        _blocks["load"].__enter__()


class _Ending:
    """Prints a process's report as it exits. Only the script's own says that it has nothing."""

    def __init__(self, report: scopes.Report, first_process: int) -> None:
        self._report, self._first_process, self._built = report, first_process, 0
        atexit.register(self._print)
        os.register_at_fork(after_in_child=self._forget)
        # A forked worker of multiprocessing skips atexit.
        multiprocessing.util.register_after_fork(self, _Ending._print_at_a_workers_end)

    def _forget(self) -> None:
        self._report.calls.clear()
        self._built = len(lookup.built)

    def _print_at_a_workers_end(self) -> None:
        multiprocessing.util.Finalize(None, self._print, exitpriority=0)

    def _print(self) -> None:
        built = [path.parents[1].name.rpartition("-")[0] for path in lookup.built[self._built :]]
        is_first = os.getpid() == self._first_process
        if self._report.calls or built or is_first:
            rank = os.environ.get("RANK")
            where = f" in rank {rank}" if rank else "" if is_first else f" in process {os.getpid()}"
            compiled = f"Compiled: {', '.join(built)}." if built else "Nothing was compiled."
            sys.stderr.write(f"vortex_kernels: attention{where}\n{self._report}\n{compiled}\n")
        self._forget()
