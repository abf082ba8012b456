"""Keys that each query has chosen by index, among the rows of one or two latent caches."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.launcher import LiveAxes
from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call.keys import rows
from vortex_kernels.ops.attention.call.keys.base import Keys, live_axes
from vortex_kernels.ops.attention.call.keys.chosen import Cache, Chosen
from vortex_kernels.ops.attention.call.limits import MAX_TOKENS
from vortex_kernels.ops.attention.call.options import is_count
from vortex_kernels.ops.attention.call.problem import Problem, length_classes
from vortex_kernels.ops.attention.call.tensors import FLOATS, Result, Sizes, Tensors

_TOKENS, _ROWS = 1, 2
_WIDTHS, _VALUE_DIM = (576, 512), 512  # The CPU takes any.
_MANY_TOKENS = 1024  # From here on, all counts of queries are scheduled alike.


@dataclass
class Gathered(Keys):
    """`k` is a cache whose first `value_dim` columns are the values. q is `[tokens, H, D]`."""

    live_axes = live_axes(
        [LiveAxes(8, third_last=_TOKENS), LiveAxes(second_last=_TOKENS)] * 2,
        q=LiveAxes(8, third_last=_TOKENS),
        k=LiveAxes(second_last=_ROWS),
        indices=LiveAxes(second_last=_TOKENS),
        counts=LiveAxes(last=_TOKENS),
        extra_indices=LiveAxes(second_last=_TOKENS),
    )

    value_dim: Any
    # In the LSE's place comes `[2, tokens, H]`: the LSE without the sinks, and the largest logit.
    statistics: bool = False

    def check(self, tensors: Tensors) -> Sizes:
        q = tensors.q
        choices: Any = [("cache", tensors.k, "indices", tensors.indices)]
        if tensors.extra_cache is not None or tensors.extra_indices is not None:
            choices += [("extra[0]", tensors.extra_cache, "extra[1]", tensors.extra_indices)]
        checks.check_tensors({"q": q})
        checks.check_axes("q", q, "tokens", "heads", "dim")
        self._check_widths(q)
        for cache_name, cache, indices_name, indices in choices:
            checks.check_tensors({"q": q, cache_name: cache, indices_name: indices})
            _check_cache(cache_name, cache, q)
            checks.check_indices(indices_name, indices, "tokens", "k")
            checks.check_tokens(indices_name, indices, q)
        if tensors.counts is not None:
            checks.check_tensors({"q": q, "counts": tensors.counts})
            checks.check_indices("counts", tensors.counts, "tokens")
            checks.check_tokens("counts", tensors.counts, q)
        for extra, tensor in tensors.extras().items():
            extra.check(tensor, tensors, 1)
        return self.sizes(tensors)

    def sizes(self, tensors: Tensors) -> Sizes:
        """Returns the sizes of a batch in which each query is a sequence."""
        tokens, heads, width = tensors.q.shape
        chosen = sum(x.shape[1] for x in (tensors.indices, tensors.extra_indices) if x is not None)
        return Sizes(tokens, heads, 1, 1, chosen, width, self.value_dim)

    def classes(self, tensors: Tensors, lengths: tuple[int, ...]) -> Hashable:
        numbers = self.value_dim, self.statistics
        return numbers, *map(type, numbers), _token_class(tensors.q.shape[0])

    def complete(self, problem: Problem, tensors: Tensors, exact: bool) -> Problem:
        first, extra = (
            None if x is None else Cache(x.dim(), rows.size(x))
            for x in (tensors.k, tensors.extra_cache)
        )
        assert first
        source = Chosen(True, first, extra, tensors.counts is not None, self.statistics)
        sizes = problem.sizes._replace(batch=_token_class(problem.sizes.batch))
        return problem._replace(source=source, sizes=sizes)

    def output_order(self, q: torch.Tensor) -> tuple[int, ...]:
        return 0, 1, 2

    def empty_results(self, tensors: Tensors) -> Result:
        q, lse_shape = tensors.q, (*[2] * self.statistics, *tensors.q.shape[:2])
        lse = q.new_empty(lse_shape, dtype=torch.float32)
        return q.new_empty(*q.shape[:2], self.value_dim), lse

    def _check_widths(self, q: torch.Tensor) -> None:
        width, value_dim = q.shape[2], self.value_dim
        if q.dtype not in (FLOATS[:2] if q.is_cuda else FLOATS):
            raise UnsupportedInput(
                f"q is {q.dtype}; accepted: bfloat16 or float16, and on the CPU any float"
            )
        if not (is_count(value_dim) and 0 < value_dim <= width):
            raise UnsupportedInput(f"value_dim is {value_dim!r}; accepted: from 1 to q's {width}")
        if q.is_cuda and (width not in _WIDTHS or value_dim != _VALUE_DIM):
            raise UnsupportedInput(
                f"q has head dim {width}, and value_dim is {value_dim}; "
                "accepted on CUDA: 576 or 512, and 512"
            )


def _token_class(tokens: int) -> int:
    return length_classes(min(tokens, _MANY_TOKENS), 0)[0]


def _check_cache(name: str, cache: Any, q: torch.Tensor) -> None:
    if cache.dtype == torch.uint8:
        rows.check(name, cache, rows.LATENT)
    elif cache.dtype != q.dtype or cache.dim() not in (2, 3):
        raise UnsupportedInput(
            f"{name} is {cache.dtype} of shape {list(cache.shape)}; accepted: q's {q.dtype} of "
            "[rows, D] or [pages, slots, D], or FP8 rows as uint8"
        )
    if rows.width(cache) != q.shape[2]:
        raise UnsupportedInput(
            f"q has head dim {q.shape[2]}, but the rows of {name} have {rows.width(cache)}"
        )
    if cache.is_cuda and rows.count(cache) > MAX_TOKENS:
        raise UnsupportedInput(f"{name} has {rows.count(cache)} rows; accepted: under 2^29")
