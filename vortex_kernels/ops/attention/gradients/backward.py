"""The gradients of exact attention: by a backward kernel where one fits, or else by formula."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding import launcher
from vortex_kernels.ops import plans
from vortex_kernels.ops.attention import signature
from vortex_kernels.ops.attention.gradients import by_kernel
from vortex_kernels.ops.attention.gradients.problem import Wanted
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.problem import packed_class
from vortex_kernels.ops.attention.reference import backward as by_formula
from vortex_kernels.ops.attention.reference.backward import Results
from vortex_kernels.ops.attention.reference.forward import wide_dtype
from vortex_kernels.ops.attention.tensors import Longest, Tensors, filled_in, sizes_of

_LIVE_AXES = {
    rank: signature.of_tensors(rank == 3) + 2 * signature.of_results(rank == 3) for rank in (3, 4)
}

memo: dict[Hashable, by_kernel.Run] = {}


def precision_for(precision: Any) -> Any:
    """The one to run where a gradient is needed."""
    if precision == "int8":
        raise UnsupportedInput(
            "precision is 'int8', which has no gradient, and an input requires one; "
            "accepted: 'exact' or 'auto', or a call under torch.no_grad()"
        )
    return "exact" if precision == "auto" else precision


def gradients(
    tensors: Tensors,
    longest: Longest | None,
    options: Options,
    results: Results,
    needed: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Of each of `tensors.flat()`, or None where it is not needed."""
    whole, mask = tensors.with_whole_keys(), tensors.mask
    longest = longest and filled_in(tensors, longest)
    deterministic = options.deterministic
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    needs = Tensors.of_flat(needed)
    learned = options.variant.learned if options.variant else ()
    wanted = Wanted(deterministic, bool(needs.mask), bool(needs.sinks), bool(learned))
    key = _key(whole, longest, results, {"options": options, "wanted": wanted})
    run = memo.get(key) or _plan(key, whole, longest, options, results, wanted)
    grad_mask = None
    if mask is not None and wanted.mask_gradient:
        grad_mask = mask.new_zeros(mask.shape, dtype=wide_dtype(mask))
    captured: Any = None
    if own := tensors.variant:
        sums = {i: own[i].new_zeros(own[i].shape, dtype=wide_dtype(tensors.q)) for i in learned}
        captured = tuple(map(sums.get, range(len(own))))
        whole = whole._replace(variant=(*own, *sums.values()))
    dq, dk, dv, grad_sinks = run(whole, results, grad_mask)
    rope = None
    if tensors.k_rope is not None:
        dk, rope = dk.split([tensors.k.shape[-1], tensors.rope_dim], -1)
        rope = rope.sum(1, keepdim=True, dtype=rope.dtype)
    found = Tensors(dq, dk, dv, grad_mask, grad_sinks, k_rope=rope, variant=captured).flat()
    return [gradient if need else None for gradient, need in zip(found, needed, strict=True)]


def _key(
    tensors: Tensors, longest: Longest | None, results: Results, given: dict[str, Any]
) -> Hashable:
    """Unless they are baked in, lengths only share out the work, so broad classes will do."""
    exact = given["options"].static or (longest and tensors.mask is not None)
    axes = None if exact else _LIVE_AXES[tensors.q.dim()]
    found, lengths = launcher.signature((*tensors[:-1], None, *results), axes, given)
    stated = [n if exact else packed_class(int(n)) for n in longest or ()]
    return found and (found, *map(packed_class, lengths), *stated)


def _plan(
    key: Hashable,
    tensors: Tensors,
    longest: Longest | None,
    options: Options,
    results: Results,
    wanted: Wanted,
) -> by_kernel.Run:
    sizes = sizes_of(tensors, longest)
    in_pytorch = functools.partial(by_formula.gradients, longest, options, wanted.sink_gradient)
    run: by_kernel.Run | None = in_pytorch
    q, k = tensors[:2]
    if (
        q.is_cuda
        and q.numel()
        and k.numel()
        and sizes.batch
        and by_kernel.takes(q.dtype, sizes, wanted)
    ):
        run = by_kernel.plan(tensors, sizes, options, results, wanted)
    return in_pytorch if run is None else plans.remember(memo, key, run)
