"""Builds kernels in a helper process, so that no call has to wait for the compiler.

A thread would not do: `load_inline` changes the environment and torch's settings while it runs,
under the feet of the user's program. The helper ends, and takes its compilers with it, as soon as
its input closes: when all is built, or when this process ends in any way.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from vortex_kernels.errors import CompileError
from vortex_kernels.jit import batch
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.build import watchdog
from vortex_kernels.jit.cache import lookup
from vortex_kernels.log import logger


class _Builds:
    """What this process has asked for. A forked child starts with a new one."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.helper: subprocess.Popen[bytes] | None = None
        self.pending: set[Hashable] = set()
        self.built: set[Hashable] = set()
        self.failures: dict[Hashable, Exception] = {}

    def start(self, request: batch.Request) -> None:
        if self.helper is None:
            # Not its stdout, to which Python's start-up or any import may print.
            answers, written = os.pipe()
            try:
                self.helper = subprocess.Popen(
                    [sys.executable, "-c", f"from {__name__} import serve; serve({written})"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[written],
                    bufsize=0,
                    env=lookup.environment(),
                    start_new_session=True,  # Ctrl-C is for the user's program to act on.
                )
            finally:
                os.close(written)
            threading.Thread(target=self._collect, args=[self.helper, answers], daemon=True).start()
        assert self.helper.stdin
        logger.info("compiling %s, in the background", request.job())
        self.pending.add(request.identity)
        with contextlib.suppress(BrokenPipeError):  # `_collect` reports it.
            self.helper.stdin.write(pickle.dumps(request))

    def _collect(self, helper: subprocess.Popen[bytes], pipe: int) -> None:
        with helper, open(pipe, "rb") as answers:
            while self.helper is helper:
                try:
                    identity, error = pickle.load(answers)
                    outcomes = {identity: error}
                except (EOFError, pickle.UnpicklingError):
                    outcomes = None
                with self.changed:
                    ended = CompileError("the process that builds kernels in the background ended")
                    for identity, error in (outcomes or dict.fromkeys(self.pending, ended)).items():
                        self.pending.discard(identity)
                        if error is None:
                            self.built.add(identity)
                        else:
                            self.failures[identity] = error
                    if not self.pending:
                        self.helper = None
                    self.changed.notify_all()


_builds = _Builds()


def are_built(requests: Sequence[batch.Request]) -> bool:
    """Whether all can be loaded without a compile. Starts the others, and raises any failure."""
    if lookup.never_compile():  # Loading says at once what is missing.
        return True
    with _builds.changed:
        for request in requests:
            if error := _builds.failures.pop(request.identity, None):
                raise error
            if request.identity not in _builds.pending and request.identity not in _builds.built:
                if lookup.find(request.job()) and lookup.find(launcher.job(request.arch)):
                    _builds.built.add(request.identity)
                else:
                    _builds.start(request)
        return all(request.identity in _builds.built for request in requests)


def wait_for_builds() -> None:
    """Returns when all kernels that calls with `wait=False` have asked for are in the cache.

    Raises:
        CompileError: If one of them failed, and no call has raised that yet.
    """
    with _builds.changed:
        _builds.changed.wait_for(lambda: not _builds.pending)
        failures, _builds.failures = list(_builds.failures.values()), {}
    if failures:
        raise failures[0]


def serve(pipe: int) -> None:
    """The helper's main function. It reads requests from stdin, and writes to `pipe`."""
    os.set_inheritable(pipe, False)  # A compiler that held it would hide the helper's end.
    answers, writing, stop = os.fdopen(pipe, "wb", 0), threading.Lock(), threading.Event()

    def build(request: batch.Request) -> None:
        failure = None
        try:
            with lookup.quietly(), watchdog.until(stop):
                request.build()
        except Exception as error:
            failure = error
        with writing, contextlib.suppress(BrokenPipeError):
            answers.write(pickle.dumps((request.identity, failure)))

    pool = ThreadPoolExecutor(batch.workers())
    with contextlib.suppress(EOFError):
        while True:
            pool.submit(build, pickle.load(sys.stdin.buffer))
    stop.set()
    pool.shutdown(cancel_futures=True)


def _forget_in_child() -> None:
    """The child's copy of the pipe would keep the helper alive after its parent."""
    global _builds
    if _builds.helper and _builds.helper.stdin:
        _builds.helper.stdin.close()
    _builds = _Builds()


os.register_at_fork(after_in_child=_forget_in_child)
