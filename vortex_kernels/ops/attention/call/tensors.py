"""The tensors of one attention call, and how a launch finds each among its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.steps import View
from vortex_kernels.ops import checks

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Result = tuple[torch.Tensor, Any]  # The output, and the LSE or None.


class Tensors(NamedTuple):
    """All the tensors of a call. Its `Keys` say which are given, and what their axes are."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    query_starts: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None
    k_rope: torch.Tensor | None = None  # The keys' last columns, for all heads. `k` has the rest.
    seed: torch.Tensor | None = None  # Dropout's seed.
    alibi_slopes: torch.Tensor | None = None
    page_table: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    k_scales: torch.Tensor | None = None
    v_scales: torch.Tensor | None = None
    indices: torch.Tensor | None = None  # The rows of `k` that each query reads, or a write fills.
    counts: torch.Tensor | None = None  # How many of its indices each query reads.
    extra_cache: torch.Tensor | None = None  # More chosen rows, in the same softmax.
    extra_indices: torch.Tensor | None = None
    new_mask: torch.Tensor | None = None  # Which of a sequence's new tokens in a cache see which.
    into: torch.Tensor | None = None  # The caller's `out`.
    variant: tuple[torch.Tensor, ...] | None = None  # What score and mask functions read.

    @classmethod
    def of_flat(cls, flat: Sequence[Any]) -> Tensors:
        """Returns the tensors whose `flat` begins with these."""
        if len(flat) <= SINGLE:
            return cls(*flat)
        return cls._make((*flat[:SINGLE], tuple(flat[SINGLE:])))

    def flat(self) -> tuple[Any, ...]:
        """Returns the fields, with a variant's tensors in place of their tuple."""
        return *self[:SINGLE], *(self.variant or ())

    def inputs(self, *others: torch.Tensor | None) -> tuple[Any, ...]:
        """Returns a launch's inputs: these, the others, and a variant's from VARIANT_INPUTS on."""
        if self.variant is None:
            return *self, *others
        first = *self[:SINGLE], None, *others
        return *first, *[None] * (VARIANT_INPUTS - len(first)), *self.variant

    @property
    def rope_dim(self) -> int:
        return 0 if self.k_rope is None else self.k_rope.shape[-1]

    @property
    def may_count_sequences(self) -> bool:
        """Whether an extra is given that may have a row for each sequence."""
        return self.alibi_slopes is not None

    def extras(self) -> dict[Extra, torch.Tensor]:
        """Returns the EXTRAS that are given."""
        found = ((extra, getattr(self, extra.name)) for extra in EXTRAS)
        return {extra: tensor for extra, tensor in found if tensor is not None}

    def with_seed(self, seed: torch.Tensor) -> Tensors:
        """Returns what `_replace` would, in a third of its time."""
        return tuple.__new__(Tensors, (*self[:_SEED], seed, *self[_SEED + 1 :]))

    def with_whole_keys(self) -> Tensors:
        if self.k_rope is None:
            return self
        k = torch.cat([self.k, self.k_rope.expand(-1, self.k.shape[1], -1)], -1)
        return self._replace(k=k, k_rope=None)


_SEED = Tensors._fields.index("seed")
SINGLE = Tensors._fields.index("variant")  # The fields before this one are single tensors.
VARIANT_INPUTS = len(Tensors._fields) + 5  # The backward pass has five other inputs.


def input_view(name: str, rank: int, dtype: torch.dtype, others: Sequence[str] = ()) -> View:
    """Returns the view of a field of `Tensors`, or of one of the `others` that follow those."""
    return View.of_input((*Tensors._fields, *others).index(name), rank, dtype)


class Extra(NamedTuple):
    """An optional tensor with a number for each head. Keys of every kind take it."""

    name: str  # Its field in `Tensors`, and its parameter in the kernels.
    feature: str  # Kernels declare this. In upper case, it is the constant that turns it on.
    dtypes: tuple[torch.dtype, ...]
    by_sequence: bool = False  # It may be `[sequences, H]` too.
    is_bias: bool = False  # It adds a fixed term to each score, and has no gradient.

    def check(self, tensor: torch.Tensor, tensors: Tensors, sequences: int) -> None:
        checks.check_tensors({"q": tensors.q, self.name: tensor})
        heads = tensors.q.shape[1]
        shapes = [[heads], [sequences, heads]] if self.by_sequence else [[heads]]
        if tensor.dtype not in self.dtypes or list(tensor.shape) not in shapes:
            raise UnsupportedInput(
                f"{self.name} is {tensor.dtype} of shape {list(tensor.shape)}; accepted: "
                f"{'floats' if self.dtypes == FLOATS else 'float32'}, "
                + " or ".join(map(str, shapes))
            )
        if self.is_bias:
            checks.refuse_gradients({self.name: tensor})
            if tensors.mask is not None:
                raise UnsupportedInput(
                    f"{self.name} is given with a mask; accepted: one of the two"
                )


EXTRAS = (
    Extra("sinks", "sinks", FLOATS),
    Extra("alibi_slopes", "ALiBi", (torch.float32,), by_sequence=True, is_bias=True),
)


class Sizes(NamedTuple):
    """A call's sizes. For packed sequences, `batch` counts them and the lengths are the maxima."""

    batch: int
    heads: int
    kv_heads: int
    query_len: int
    key_len: int
    head_dim: int
    value_dim: int
