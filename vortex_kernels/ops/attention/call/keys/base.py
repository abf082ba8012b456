"""What a policy for the keys decides, from a call's checks to its PyTorch reference."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.launcher import EXACT, LiveAxes, pack_live_axes
from vortex_kernels.ops import buffers
from vortex_kernels.ops.attention.call import layout
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import SINGLE, Result, Sizes, Tensors


class Span(NamedTuple):
    """The tokens of one sequence. By default it stands for a whole batch."""

    sequence: int = 0
    queries: slice = slice(None)
    keys: slice = slice(None)


class Keys(abc.ABC):
    """A policy for where a call's keys are. Its fields are the numbers that the caller gave."""

    live_axes: ClassVar[bytes]  # Marks the length axes, so that one plan serves many lengths.

    @abc.abstractmethod
    def check(self, tensors: Tensors) -> Sizes:
        """Returns the call's sizes, or raises `UnsupportedInput`."""

    @abc.abstractmethod
    def sizes(self, tensors: Tensors) -> Sizes:
        """Returns the sizes of a call that has been checked."""

    @abc.abstractmethod
    def classes(self, tensors: Tensors, lengths: tuple[int, ...]) -> Hashable:
        """Returns all that a plan depends on in the fields and in the `live_axes`' lengths.

        The call has not been checked, so this may raise anything.
        """

    def complete(self, problem: Problem, tensors: Tensors, exact: bool) -> Problem:
        """Returns the problem with these keys in it, and its lengths rounded unless `exact`."""
        return problem

    def output_order(self, q: torch.Tensor) -> tuple[int, ...]:
        return buffers.memory_order(q)

    def empty_results(self, tensors: Tensors) -> Result:
        q = tensors.q
        lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
        return layout.empty_output(q, tensors.v.shape[-1]), lse

    def spans(self, tensors: Tensors) -> list[Span]:
        """Returns the parts that the reference takes one at a time. It may read device memory."""
        return [Span()]

    def part(self, tensors: Tensors, span: Span, options: Options) -> Tensors:
        """Returns the tensors of one of those parts, as a batch."""
        if tensors.q.dim() == 4:
            return tensors
        q, k, v = tensors.q[span.queries], tensors.k[span.keys], tensors.v[span.keys]
        own = slice(span.sequence, span.sequence + 1), slice(None), slice(len(q)), slice(len(k))
        return one_sequence(tensors, span, q, k, v)._replace(mask=layout.part_of(tensors.mask, own))


def live_axes(others: Sequence[LiveAxes], **by_name: LiveAxes) -> bytes:
    """Returns the live axes of `Tensors` and of the `others` that follow. The rest have none."""
    return pack_live_axes(*(by_name.get(name, EXACT) for name in Tensors._fields[:SINGLE]), *others)


def one_sequence(tensors: Tensors, span: Span, *qkv: torch.Tensor) -> Tensors:
    """Returns the tensors as a batch of one, with that sequence's q, k, v and extras."""
    own: dict[str, Any] = dict(zip("qkv", map(layout.batched, qkv), strict=True))
    own |= {extra.name: x[span.sequence] for extra, x in tensors.extras().items() if x.dim() == 2}
    return tensors._replace(**own)


def slices_between(offsets: list[int], tokens: int, name: str) -> list[slice]:
    """Returns the tokens of each packed sequence. `name` is the argument that gave the offsets."""
    if offsets[0] < 0 or offsets != sorted(offsets) or offsets[-1] > tokens:
        raise UnsupportedInput(f"{name} must rise, between 0 and the {tokens} tokens")
    return [slice(begin, end) for begin, end in itertools.pairwise(offsets)]
