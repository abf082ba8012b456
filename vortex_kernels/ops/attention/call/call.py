"""One attention call, as every public function and every integration states it."""

from __future__ import annotations

from typing import Any, NamedTuple

from vortex_kernels.ops import checks
from vortex_kernels.ops.attention.call import gpus, limits
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.keys.dense import BATCHED, TokensFirst
from vortex_kernels.ops.attention.call.options import Options, Request
from vortex_kernels.ops.attention.call.problem import Mask, Problem
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors


class Call(NamedTuple):
    """A call's arguments, as the caller gave them. Until `check` passes, they may be anything."""

    tensors: Tensors
    request: Request
    keys: Keys  # It has no default, which torch.compile could not follow in torch 2.11.

    def with_options(self, **options: Any) -> Call:
        return Call(self.tensors, self.request._replace(**options), self.keys)

    def with_tensors(self, tensors: Tensors) -> Call:
        return Call(tensors, self.request, self.keys)

    def heads_first(self) -> Call:
        """Returns a call with `TokensFirst` keys as one on `[B, H, S, D]` views."""
        for name, x in zip("qkv", self.tensors, strict=False):
            checks.check_rank(name, x, TokensFirst.axes)
        return Call(TokensFirst.transposed(self.tensors), self.request, BATCHED)

    def check(self) -> tuple[Sizes, Options]:
        """Returns the sizes and the checked options, or raises `UnsupportedInput`."""
        tensors = self.tensors
        sizes = self.keys.check(tensors)
        options = self.request.check(sizes.head_dim)
        if tensors.q.is_cuda:
            limits.check_supported(
                tensors, sizes, options.precision, gpus.describe(tensors.q.device)
            )
        return sizes, options

    def describe(self, sizes: Sizes, options: Options, gpu: gpus.Gpu, exact: bool) -> Problem:
        """Returns the problem that a checked call poses. Unless `exact`, lengths are rounded."""
        tensors = self.tensors
        mask, packed = tensors.mask, tensors.query_starts is not None
        problem = Problem(
            gpu,
            tensors.q.dtype,
            sizes,
            options,
            mask=None if mask is None else Mask.of(mask, packed, options),
            extras=tuple((extra, x.dtype, x.dim()) for extra, x in tensors.extras().items()),
            rope_dim=tensors.rope_dim,
            order=self.keys.output_order(tensors.q),
        )
        return self.keys.complete(problem, tensors, exact)
