"""Plans the writing of new tokens to a cache of pages, and is its torch operator."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.steps import Argument, Step
from vortex_kernels.ops import checks, overlap, plans, shipped
from vortex_kernels.ops.attention.paged import reference
from vortex_kernels.ops.attention.paged import tensors as paged
from vortex_kernels.ops.attention.paged.tensors import PagedTensors, Scaling, input_view

SOURCE = "cache/append.cu"

_STARTS = "cu_seqlens"
_plans: dict[Hashable, Callable[[PagedTensors], None]] = {}


def append(tensors: PagedTensors, k_scale: Any, v_scale: Any, zero_pads: bool = True) -> None:
    """Writes the new tokens. The scales are those that are numbers.

    With `zero_pads`, a length of 0 marks a sequence that only pads the batch. Otherwise it is bad.
    """
    if not tracing.is_traced():
        return _eager(tensors, k_scale, v_scale, zero_pads)
    checks.refuse_gradients(tensors._asdict())
    given = (getattr(tensors, name) for name in _IN_OPERATOR)
    return _operator(*given, k_scale, v_scale, zero_pads)


def step(tensors: PagedTensors, scalings: tuple[Scaling, Scaling], zero_pads: bool = True) -> Step:
    dtype, stored = tensors.k.dtype, tensors.k_cache.dtype
    arguments: dict[str, Argument] = {
        "k_cache": input_view("k_cache", 3, stored).axes(0, 1, None, 2),
        "k": input_view("k", 2, dtype).axes(0, None, 1),
        "v_cache": None,
        "v": None,
        "key_scales": scalings[0].view("k_scale"),
        "value_scales": scalings[1].view("v_scale"),
        "key_scale": scalings[0].number,
        "value_scale": scalings[1].number,
        "lengths": input_view("key_lengths", 1, torch.int32),
        "zero_pads": zero_pads,
    }
    if tensors.v_cache is not None:
        arguments |= {name: input_view(name, 4, stored) for name in ("k_cache", "v_cache")}
        arguments |= {name: input_view(name, 3, dtype) for name in "kv"}
    for name, rank in (("page_table", 2), ("starts", 1)):
        given = getattr(tensors, name) is not None
        arguments[name] = input_view(name, rank, torch.int32) if given else None
    scaled = stored != dtype or scalings != (Scaling(), Scaling())
    constants = {"T": dtype, "STORED_T": stored, "SCALED": scaled}
    title = f"append_to_cache ({str(stored).removeprefix('torch.')})"
    return Step(SOURCE, "append", constants, arguments, title)


def _eager(tensors: PagedTensors, k_scale: Any, v_scale: Any, zero_pads: bool = True) -> None:
    given = {"k_scale": k_scale, "v_scale": v_scale, "zero_pads": zero_pads}
    key = paged.key_of(tensors, given)
    (_plans.get(key) or plans.remember(_plans, key, _plan(tensors, **given)))(tensors)


def _plan(
    tensors: PagedTensors, k_scale: Any, v_scale: Any, zero_pads: bool
) -> Callable[[PagedTensors], None]:
    sides = "k" if tensors.v_cache is None else "kv"
    if sides == "k" and not (tensors.v is None and tensors.v_scale is None and v_scale is None):
        raise UnsupportedInput("v_cache is None; accepted with that: None for v and v_scale")
    paged.check(tensors, {side: getattr(tensors, side) for side in sides}, _STARTS)
    for side in sides:
        _check_side(side, getattr(tensors, side), getattr(tensors, f"{side}_cache"), tensors.k)
    scalings = (
        paged.scaling("k_scale", tensors, k_scale),
        paged.scaling("v_scale", tensors, v_scale),
    )
    write: Callable[[Any], Any] = functools.partial(reference.append, scalings, zero_pads)
    if tensors.k.is_cuda:
        write = shipped.bind([step(tensors, scalings, zero_pads)], [], tensors.k.device)
    copied = paged.readable(tensors) is not None
    apart: set[int] = set()  # Distances between the two caches at which they share no element.

    def run(tensors: PagedTensors) -> None:
        sequences = paged.check_counts(tensors, tensors.k.shape[0], _STARTS)
        caches = [cache for cache in (tensors.k_cache, tensors.v_cache) if cache is not None]
        _refuse_overlap(caches, {"k": tensors.k, "v": tensors.v}, apart)
        if sequences:
            write((copied and paged.readable(tensors)) or tensors)
            torch._C._increment_version(caches)

    return run


def _check_side(name: str, new: torch.Tensor, cache: torch.Tensor, k: torch.Tensor) -> None:
    if new.shape[1:] != cache.shape[2:] or len(new) != len(k):
        accepted = ", ".join(map(str, ["tokens" if new is k else len(k), *cache.shape[2:]]))
        raise UnsupportedInput(f"{name} has shape {list(new.shape)}; accepted: [{accepted}]")
    if overlap.overlaps_itself(cache):
        raise UnsupportedInput(
            f"{name}_cache has strides {cache.stride()}, so its elements overlap; "
            "accepted: distinct elements"
        )


def _refuse_overlap(caches: list[torch.Tensor], new: dict[str, Any], apart: set[int]) -> None:
    if len(caches) == 2 and (distance := caches[1].data_ptr() - caches[0].data_ptr()) not in apart:
        if overlap.overlaps(*caches):
            raise UnsupportedInput("k_cache overlaps v_cache in memory; accepted: separate caches")
        apart.add(distance)
    for cache, (name, x) in itertools.product(caches, new.items()):
        same_storage = x is not None and x.untyped_storage() is cache.untyped_storage()
        if same_storage and overlap.overlaps(cache, x):
            raise UnsupportedInput(f"{name} overlaps the cache in memory; accepted: a copy")


def _run_operator(*arguments: Any) -> None:
    given = dict(zip(_IN_OPERATOR, arguments, strict=False))
    _eager(PagedTensors(sinks=None, **given), *arguments[len(given) :])


_IN_OPERATOR = [name for name in PagedTensors._fields if name not in ("sinks", "q", "alibi_slopes")]
_operator = tracing.operator(
    "append_to_cache",
    "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor? k_scales, Tensor? v_scales, "
    "Tensor? page_table, Tensor key_lengths, Tensor? cu_seqlens, Tensor k, Tensor? v, "
    "float? k_scale, float? v_scale, bool zero_pads=True) -> ()",
    _run_operator,
    lambda *_: None,
    mutates=["k_cache", "v_cache"],
)
