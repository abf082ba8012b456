"""Builds the counts and the lists of a BlockMask from a traced mask function."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from vortex_kernels import tracing
from vortex_kernels.jit.binding.steps import Step, View, ceil_div
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, limits
from vortex_kernels.ops.attention.call.tensors import VARIANT_INPUTS
from vortex_kernels.ops.attention.call.variant import check_captured
from vortex_kernels.ops.attention.kernels.steps import variant
from vortex_kernels.ops.attention.reference.variant import Part
from vortex_kernels.ops.attention.variants import cuda
from vortex_kernels.ops.attention.variants.bounds import checks_for, guarded
from vortex_kernels.ops.attention.variants.program import Checks, parse

_SCORES_AT_ONCE = 2**22


def block_lists(
    scores: torch.Tensor, tensors: list[torch.Tensor], text: str, block_size: list[int]
) -> list[torch.Tensor]:
    """Returns a BlockMask's eight tensors in order. `scores` gives the shape and the device."""
    build = _operator if tracing.is_traced() else _build
    return build(scores, [x.detach() for x in tensors], text, block_size)


def joined(*counts_and_lists: torch.Tensor) -> list[torch.Tensor]:
    """Returns one count and one list of blocks, from those of the partial and the full ones."""
    marked = torch.zeros_like(counts_and_lists[1])
    places = torch.arange(marked.shape[3], device=marked.device)
    for counts, lists in (counts_and_lists[:2], counts_and_lists[2:]):
        marked = marked.scatter_add(3, lists.long(), (places < counts[..., None]).int())
    return _listed(marked)


def steps_of(
    text: str, queries: int, keys: int, checks: Checks = "all"
) -> tuple[list[Step], list[View]]:
    """Returns the steps and their results. The first input has the shape of the scores."""
    program, scores = parse(text), View.of_input(0, 4, torch.bool).sizes
    shape = *scores[:2], ceil_div(scores[2], queries), ceil_div(scores[3], keys)
    kinds, results = View.of_buffer(shape, torch.uint8), []
    step = functools.partial(
        variant.on_blocks, (queries, keys), cuda.header(program, None, (), checks)
    )
    own = {"kinds": kinds, "queries": scores[2], "keys": scores[3], **variant.captured(program)}
    steps = [step("classify", own)]
    for side in (kinds, kinds.axes(0, 1, 3, 2)):
        for full in (False, True):
            counts, lists = (View.of_buffer(side.sizes[:rank], torch.int32) for rank in (3, 4))
            steps.append(
                step("list", {"counts": counts, "lists": lists, "kinds": side, "full": full})
            )
            results += [counts, lists]
    return steps, results


def _build(
    scores: torch.Tensor, tensors: list[torch.Tensor], text: str, block_size: list[int]
) -> list[torch.Tensor]:
    check_captured(text, tensors, scores.device)
    if not scores.is_cuda:
        return _in_pytorch(scores, tensors, text, *block_size)
    inputs = scores, *[None] * (VARIANT_INPUTS - 1), *tensors
    checks = checks_for(parse(text), tensors, scores.shape)
    return list(_launches(text, *block_size, checks, scores.device)(inputs))


@functools.lru_cache(maxsize=1024)
def _launches(
    text: str, queries: int, keys: int, checks: Checks, device: torch.device
) -> shipped.Launch:
    limits.check_gpu(gpus.describe(device))
    return shipped.bind(*steps_of(text, queries, keys, checks), device)


def _in_pytorch(
    scores: torch.Tensor, tensors: Sequence[torch.Tensor], text: str, queries: int, keys: int
) -> list[torch.Tensor]:
    (program, mask_fails), (batch, heads, query_len, key_len) = guarded(parse(text)), scores.shape
    shape = batch, heads, ceil_div(query_len, queries), ceil_div(key_len, keys)
    # How many of each block's scores are shown, and at how many the function fails.
    shown, failed = torch.zeros(2, *shape, dtype=torch.int64)
    step = max(1, _SCORES_AT_ONCE // (batch * heads * key_len))
    for start in range(0, query_len, step):
        own = batch, heads, min(step, query_len - start), key_len
        part = Part(program, tensors, own, (start, 0), scores.device)
        for counts, result in ((shown, program.mask), (failed, mask_fails)):
            if result is not None:
                marks = F.pad(part.value(result).expand(own), (0, -key_len % keys))
                rows = part.inputs["query"][:, 0] // queries
                counts.index_add_(2, rows, marks.unflatten(3, (-1, keys)).sum(4))
    full = (shown == queries * keys) & (failed == 0)
    partial = (shown + failed > 0) & ~full
    return [x for marked in (partial, full, partial.mT, full.mT) for x in _listed(marked)]


def _listed(marked: torch.Tensor) -> list[torch.Tensor]:
    """Returns how many blocks each row has marked, and its columns with those first."""
    results = marked.sum(3), marked.argsort(dim=3, descending=True, stable=True)
    return [x.to(torch.int32, memory_format=torch.contiguous_format) for x in results]


def _fake(scores: torch.Tensor, tensors: Any, text: str, block_size: list[int]) -> Any:
    rows, columns = map(ceil_div, scores.shape[2:], block_size)
    sides = [(rows, columns)] * 2 + [(columns, rows)] * 2
    shapes = [(*scores.shape[:2], *side[:rank]) for side in sides for rank in (1, 2)]
    return [scores.new_empty(shape, dtype=torch.int32) for shape in shapes]


_operator = tracing.operator(
    "block_lists",
    "(Tensor scores, Tensor[] tensors, str program, int[] block_size) -> Tensor[]",
    _build,
    _fake,
)
