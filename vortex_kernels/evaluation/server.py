"""The process that imports torch once, and forks one for each answer's build and for its run.

It reads its work as one line of JSON, writes a line for each event, and ends when its input closes.
It never touches CUDA, which would not survive a fork.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from vortex_kernels.evaluation import worker
from vortex_kernels.evaluation.results import Result
from vortex_kernels.evaluation.worker import Task
from vortex_kernels.jit import batch
from vortex_kernels.jit.build import torch_loader

_POLL_SECONDS = 0.05
_LAST_OUTPUT_BYTES = 600


class Child:
    """A process for one step on one answer. It gets ready at once, and begins at `start`."""

    def __init__(self, step: Callable[..., Result | None], task: Task, folder: Path) -> None:
        self.task, self._step, self._log = task, step, folder / "output"
        folder.mkdir(exist_ok=True)
        self._log.write_bytes(b"")
        self.pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=self._main, args=(theirs, folder))
        self._process.start()
        self._pid, self._started = self._process.pid or 0, 0.0
        with contextlib.suppress(OSError):  # It may have done so itself, and ended.
            os.setpgid(self._pid, self._pid)
        theirs.close()

    def start(self) -> Child:
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self._started = time.monotonic()
        return self

    def poll(self, seconds: float, most_bytes: float) -> list[Result | None]:
        """Returns what the step has come to, or an empty list while it runs within its limits."""
        doing = "building" if self._step is worker.build else "running"
        alive = self._process.is_alive()
        if self.pipe.poll():
            with contextlib.suppress(EOFError, OSError):
                return [self.pipe.recv()]
            self._process.join(1)
            alive = False
        if not alive:
            code = self._process.exitcode or 0
            how = (
                f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - _LAST_OUTPUT_BYTES))
                output = log.read().decode(errors="replace")
            return [
                self.task.result("crashed", f"its process {how} while {doing}\n{output}".strip())
            ]
        if time.monotonic() > self._started + seconds:
            return [self.task.result("timed_out", f"it was still {doing} after {seconds:g} s")]
        if self._resident_bytes() + self._log.stat().st_size > most_bytes:
            limit = f"{most_bytes / 2**30:.3g} GiB"
            return [
                self.task.result("crashed", f"its memory and output passed {limit} while {doing}")
            ]
        return []

    def end(self) -> None:
        """Ends the process, and all that it has started."""
        with contextlib.suppress(OSError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _resident_bytes(self) -> int:
        with contextlib.suppress(OSError):
            pages = Path(f"/proc/{self._pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def _main(self, pipe: Connection, folder: Path) -> None:
        os.setpgid(0, 0)
        os.chdir(folder)  # Answers leave files, and often share the names of their extensions.
        os.environ.update(TORCH_EXTENSIONS_DIR=str(folder), TMPDIR=str(folder))
        tempfile.tempdir = None
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_APPEND), stream)
        pipe.send(self._step(self.task, pipe.recv))


class Server:
    def __init__(self, tasks: list[Task], seconds: float, most_bytes: float, folder: Path) -> None:
        self._folders = {task: folder / str(index) for index, task in enumerate(tasks)}
        self._limits = seconds, most_bytes
        self._children: list[Child] = []

    def run(self) -> None:
        try:
            built = []
            for task, failure in self._each(worker.build, list(self._folders), batch.workers()):
                built += [] if failure else [task]
                _say(built=task.answer, result=failure and dataclasses.asdict(failure))
            built.sort(key=list(self._folders).index)
            for _, result in self._each(worker.judge, built, 1):
                _say(result=result and dataclasses.asdict(result))
        finally:
            for child in self._children:
                child.end()

    def _each(self, step: Any, tasks: list[Task], at_once: int) -> Iterator[tuple[Task, Any]]:
        """Yields each task with what its step came to. One more process is kept ready."""
        waiting, running = collections.deque(tasks), list[Child]()
        while waiting or self._children:
            while waiting and len(self._children) <= at_once:
                task = waiting.popleft()
                self._children.append(Child(step, task, self._folders[task]))
            running += [child.start() for child in self._children[len(running) : at_once]]
            if sys.stdin in wait([sys.stdin, *(x.pipe for x in running)], _POLL_SECONDS):  # type: ignore[list-item]
                raise SystemExit
            for child in running[:]:
                for outcome in child.poll(*self._limits):
                    child.end()
                    running.remove(child)
                    self._children.remove(child)
                    yield child.task, outcome


def _say(**event: object) -> None:
    print(json.dumps(event), flush=True)


if __name__ == "__main__":
    work = json.loads(sys.stdin.readline())
    torch_loader.public_module()
    with tempfile.TemporaryDirectory(prefix="vortex-eval-", ignore_cleanup_errors=True) as root:
        Server([Task(*x) for x in work["tasks"]], work["seconds"], work["bytes"], Path(root)).run()
