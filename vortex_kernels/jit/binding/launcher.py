"""Builds and loads the native launcher, kernels_cu/launcher, which all calls go through."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import numbers
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private
from vortex_kernels.jit import dlpack, target
from vortex_kernels.jit.build import watchdog
from vortex_kernels.jit.build.job import Job
from vortex_kernels.jit.build.source import KERNELS_DIR, Snapshot
from vortex_kernels.jit.cache import lookup

_SOURCE = KERNELS_DIR / "launcher/launcher.cu"

# These are described where the launcher defines them, and replaced when it is loaded. Until then
# no tensors have a signature, so a call is planned anew, which loads it if the call needs it.
call: Callable[..., Any]
run: Callable[..., Any]
signature: Callable[..., Any] = lambda *_: (None, None)  # noqa: E731

_lock = threading.Lock()
_given: list[Any] = []  # What the launcher points to.


class LiveAxes(NamedTuple):
    """Which of a tensor's last three axes have a length that `signature` leaves out.

    Lengths are numbered from 1. The key says whether each stride is a multiple of `granule`.
    """

    granule: int = 1
    last: int = 0
    second_last: int = 0
    third_last: int = 0


EXACT = LiveAxes(0)  # The key holds all of the tensor's sizes and strides.


def pack_live_axes(*tensors: LiveAxes) -> bytes:
    return bytes(number for axes in tensors for number in axes)


@functools.cache
def job(arch: str) -> Job:
    """It holds no kernel, but lies beside those of each architecture, to be shipped with them."""
    snapshot = Snapshot(_SOURCE, "launcher", _SOURCE.parent, ())
    return Job("launcher", snapshot, {}, arch, (), "the launcher")


@contextlib.contextmanager
def built_meanwhile(arch: str) -> Iterator[None]:
    """Sees that the cache has the launcher, while the block builds something that will need it."""
    if lookup.find(job(arch)):
        yield
        return
    stop = threading.Event()

    def build() -> Path:
        with watchdog.until(stop), lookup.quietly():
            return lookup.library_for(job(arch))

    with ThreadPoolExecutor(1) as pool:
        try:
            built = pool.submit(build)
            yield
            built.result()
        finally:
            stop.set()


def load(arch: str) -> None:
    global call, run, signature
    with _lock:
        if _given:
            return
        with lookup.quietly():
            start = ctypes.PyDLL(str(lookup.library_for(job(arch)))).vortex_launcher
        objects = [
            *(None, True, False, torch.Tensor, torch.Tensor.__torch_dispatch__, int, float, tuple),
            *(numbers.Integral, numbers.Real, (tuple, list)),
            *(torch_private.increment_version, _current_device, torch.is_grad_enabled),
            *(torch.Tensor.is_neg, torch.Tensor.is_conj),
            *(torch_private.exchange_device, torch_private.restore_device),
            *("dtype", "requires_grad", "__torch_dispatch__"),
        ]
        start.restype = ctypes.py_object
        addresses = [dlpack.exchange_table(), *map(id, objects)]
        call, signature, run = start((ctypes.c_void_p * len(addresses))(*addresses))
        _given.extend(objects)


def _current_device() -> int:
    return torch.cuda.current_device() if target.has_gpu() else -1
