"""Plans the writing of new tokens to a cache of pages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.binding.steps import Argument, Step
from vortex_kernels.ops import checks, overlap, shipped
from vortex_kernels.ops.attention.call import layout
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.keys import cache, rows
from vortex_kernels.ops.attention.call.keys.paged import Paged
from vortex_kernels.ops.attention.call.keys.pages import UNSCALED, Pages
from vortex_kernels.ops.attention.call.options import check_switches
from vortex_kernels.ops.attention.call.tensors import Tensors, input_view
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.reference.append import append_in_pytorch
from vortex_kernels.ops.plans import remember

SOURCE = "cache/append.cu"

_STARTS = "cu_seqlens"
_Write = Callable[[Tensors, torch.Tensor, Any], None]


def write(call: Call, k: torch.Tensor, v: Any, zero_pads: bool) -> None:
    """Writes the new tokens to the cache of a call that has `Paged` keys and no q.

    With `zero_pads`, a length of 0 marks a sequence that only pads the batch. Otherwise it does so
    only where the sequence has no first page.
    """
    key, run = PLANS.look_up(PLANS.writes, call, (k, v), (zero_pads,))
    if run is None:
        run, lasts = _plan(call, k, v, zero_pads)
        if lasts:
            remember(PLANS.writes, key, run)
    run(call.tensors, k, v)


def step(dtype: torch.dtype, pages: Pages, zero_pads: bool = True, by_slots: bool = False) -> Step:
    """Returns the launch. Its inputs are `Tensors`, then the new keys and the new values."""
    stored, rank = rows.FP8 if pages.fp8 or pages.row_bytes else dtype, 3 - pages.latent
    caches = [input_view(side, rank + 1, stored) for side in "kv"]
    new = [input_view(side, rank, dtype, ["new k", "new v"]) for side in ("new k", "new v")]
    own: dict[str, Argument] = {
        "k_cache": caches[0],
        "v_cache": caches[1],
        "k": new[0],
        "v": new[1],
    }
    if pages.latent:
        own = {"k_cache": caches[0].axes(0, 1, None, 2), "k": new[0].axes(0, None, 1)}
        own |= {"v_cache": None, "v": None}
    own |= pages.table_arguments() | {"starts": pages.starts(), "zero_pads": zero_pads}
    own["slots"] = input_view("indices", 1, torch.int32) if by_slots else None
    own["lengths"] = None if by_slots else own["lengths"]
    scaled = pages.scales_keys() or pages.v_scaling != UNSCALED
    title = f"the write to a cache ({str(stored).removeprefix('torch.')})"
    constants: Any = {
        "T": dtype,
        "STORED_T": stored,
        "SCALED": scaled,
        "ROW_BYTES": pages.row_bytes,
    }
    return Step(SOURCE, "append", constants, own, title)


def _plan(call: Call, k: torch.Tensor, v: Any, zero_pads: bool) -> tuple[_Write, bool]:
    """Returns what writes, and whether it is to be kept. PyTorch stands in only for a while."""
    tensors, request, keys = call
    assert isinstance(keys, Paged)
    check_switches(wait=request.wait)
    if keys.latent and not (v is None and tensors.v_scales is None and keys.v_scale is None):
        raise UnsupportedInput("v_cache is None; accepted with that: None for v and v_scale")
    new = {"k": k} if keys.latent else {"k": k, "v": v}
    cache.check(tensors, keys.latent, new, _STARTS)
    for side, tokens in new.items():
        _check_side(side, tokens, getattr(tensors, side), k)
    pages = cache.describe(tensors, keys.latent, keys.k_scale, keys.v_scale)
    store: _Write = functools.partial(append_in_pytorch, keys, zero_pads)
    by_slots = tensors.indices is not None
    if by_slots:
        checks.check_tokens("slots", tensors.indices, k, "k")
    steps = [step(k.dtype, pages, zero_pads, by_slots)]
    launches = k.is_cuda and (
        request.wait or target.is_capturing(k.device) or shipped.are_built(steps, k.device)
    )
    if launches:
        program = shipped.bind(steps, [], k.device)
        store = lambda tensors, k, v: program((*tensors, k, v))  # noqa: E731
    copies, *new_copies = _readable(tensors, k, v)
    copied = layout.any_copied((*tensors, k, v), (*copies, *new_copies))
    apart: set[int] = set()  # Distances between the two caches at which they share no element.

    def run(tensors: Tensors, k: torch.Tensor, v: Any) -> None:
        any_place = by_slots or cache.count_sequences(tensors, k.shape[0], _STARTS)
        caches = (tensors.k,) if pages.latent else (tensors.k, tensors.v)
        _refuse_overlap(caches, {"k": k, "v": v}, apart, by_slots or bool(pages.size))
        if any_place:
            store(*(_readable(tensors, k, v) if copied else (tensors, k, v)))
            torch.autograd.graph.increment_version(caches)

    return run, launches == k.is_cuda


def _readable(tensors: Tensors, k: torch.Tensor, v: Any) -> tuple[Tensors, Any, Any]:
    return layout.readable(tensors), layout.readable_rows(k), layout.readable_rows(v)


def _check_side(name: str, new: torch.Tensor, stored: torch.Tensor, k: torch.Tensor) -> None:
    row = *stored.shape[2:-1], rows.width(stored)
    if new.shape[1:] != row or len(new) != len(k):
        accepted = ", ".join(map(str, ["tokens" if new is k else len(k), *row]))
        raise UnsupportedInput(f"{name} has shape {list(new.shape)}; accepted: [{accepted}]")
    if overlap.overlaps_itself(stored):
        raise UnsupportedInput(
            f"{name}_cache has strides {stored.stride()}, so its elements overlap; "
            "accepted: distinct elements"
        )


def _refuse_overlap(
    caches: tuple[Any, ...], new: dict[str, Any], apart: set[int], paged: bool
) -> None:
    if len(caches) == 2 and (distance := caches[1].data_ptr() - caches[0].data_ptr()) not in apart:
        if overlap.overlaps(*caches) and not (paged and _are_pages_apart(*caches, distance)):
            raise UnsupportedInput("k_cache overlaps v_cache in memory; accepted: separate caches")
        apart.add(distance)
    for stored, (name, x) in itertools.product(caches, new.items()):
        if overlap.overlaps_in_storage(stored, x):
            raise UnsupportedInput(f"{name} overlaps the cache in memory; accepted: a copy")


def _are_pages_apart(k: torch.Tensor, v: torch.Tensor, distance: int) -> bool:
    """Returns whether both view one pool, whole pages apart. The table then keeps them apart."""
    alike = k.shape == v.shape and k.stride() == v.stride() and len(k) > 1
    return alike and distance != 0 and distance % (k.stride(0) * k.element_size()) == 0
