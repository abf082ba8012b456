"""Score and mask functions in plain PyTorch, from their FlexProgram."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.variants.bounds import guarded
from vortex_kernels.ops.attention.variants.program import Blocks, FlexProgram, Variant

# As in kernels_cu/attention/common/block_kind.cuh.
FULL, PARTIAL = 1, 3


class Part:
    """The functions on some of the scores: those of `shape`, from a first query and a first key."""

    def __init__(
        self,
        program: FlexProgram,
        tensors: Sequence[torch.Tensor],
        shape: Sequence[int],
        first: tuple[int, int],
        device: torch.device,
    ) -> None:
        self._program, self._tensors, self._device = program, tensors, device
        self.shape = shape
        self._values: dict[int, torch.Tensor] = {}
        self.inputs = {
            name: torch.arange(start, start + size, device=device).view(-1, *[1] * (3 - axis))
            for axis, (name, start, size) in enumerate(
                zip(("batch", "head", "query", "key"), (0, 0, *first), shape, strict=True)
            )
        }

    def value(self, result: int) -> torch.Tensor:
        for place in self._program.needed_for(result):
            if place not in self._values:
                self._values[place] = self._compute(place)
        return self._values[result]

    def indices(self, load: int) -> tuple[torch.Tensor, ...]:
        """Returns a load's indices. As in the kernels, a bad one becomes the last element's."""
        node = self._program.nodes[load]
        indices = (self.value(x).long() for x in node.operands)
        pairs = zip(indices, self._tensors[int(node.value)].shape, strict=True)
        return tuple(torch.where((x >= -size) & (x < size), x, -1) % size for x, size in pairs)

    def _compute(self, place: int) -> torch.Tensor:
        name, dtype, operands, value = self._program.nodes[place]
        given = [self._values[x] for x in operands]
        if name in self.inputs:
            return self.inputs[name]
        if name == "constant":
            return torch.full([1], value, dtype=dtype, device=self._device)
        if name == "load":
            return self._tensors[int(value)].detach()[self.indices(place)]
        if name == "outside":
            pairs = zip(given, self._tensors[int(value)].shape, strict=True)
            each = ((x.long() < -size) | (x.long() >= size) for x, size in pairs)
            return functools.reduce(torch.logical_or, each)
        return given[0].to(dtype) if name == "cast" else getattr(torch, name)(*given)


class Applied:
    """A variant on one call's scores. In the backward pass, its tensors end with their sums."""

    def __init__(self, variant: Variant, tensors: Sequence[torch.Tensor] | None, keys: int) -> None:
        self._variant, self._tensors = variant, tensors or ()
        self._program, self._mask_fails = guarded(variant.program, variant.checks)
        if blocks := variant.blocks:
            lists = self._tensors[len(self._program.tensors) :]
            self._kinds = _kinds(blocks, lists, -(-keys // blocks.keys))

    def part(self, shape: Sequence[int], first: tuple[int, int], device: torch.device) -> Part:
        return Part(self._program, self._tensors, shape, first, device)

    def shown(self, part: Part) -> torch.Tensor | None:
        if (kinds := self._kinds_in(part)) is None:
            return None
        inside = True if self._program.mask is None else part.value(self._program.mask)
        return (kinds == FULL) | ((kinds == PARTIAL) & inside)

    def logits(self, part: Part, scores: torch.Tensor) -> torch.Tensor:
        """Returns the scores after the score function and the mask, as a new tensor."""
        part.inputs["score"] = scores
        logits = scores if self._program.score is None else part.value(self._program.score)
        logits, shown = logits.expand_as(scores), self.shown(part)
        if shown is None:
            return logits.clone()
        logits = logits.masked_fill(~shown, -math.inf)
        if self._mask_fails is not None:
            fails = part.value(self._mask_fails) & (self._kinds_in(part) == PARTIAL)
            logits.masked_fill_(fails, math.nan)
        return logits

    def backward(self, part: Part, grad_logits: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of the scores, and adds to the sums. Call `logits` first."""

        def times(slope: int) -> torch.Tensor:
            return torch.where(grad_logits == 0, 0, grad_logits * part.value(slope))

        program, learned = self._program, self._variant.learned
        sums = dict(zip(learned, self._tensors[len(self._tensors) - len(learned) :], strict=True))
        for load, slope in program.load_slopes:
            if (total := sums.get(int(program.nodes[load].value))) is not None:
                indices = part.indices(load)
                terms = times(slope).sum_to_size(
                    torch.broadcast_shapes([1], *(x.shape for x in indices))
                )
                if indices:
                    total.index_put_(indices, terms, accumulate=True)
                else:
                    total += terms[0]
        return grad_logits if program.slope is None else times(program.slope)

    def _kinds_in(self, part: Part) -> torch.Tensor | None:
        if not (blocks := self._variant.blocks):
            return None
        rows, columns = part.inputs["query"] // blocks.queries, part.inputs["key"] // blocks.keys
        return self._kinds[:, :, rows, columns]


def _kinds(blocks: Blocks, lists: Sequence[torch.Tensor], columns: int) -> torch.Tensor:
    """Returns the kind of each of a BlockMask's blocks."""
    kinds = lists[0].new_zeros((*lists[0].shape, columns + 1))
    for i, kind in enumerate((PARTIAL, FULL)[: 1 + blocks.has_full]):
        counts, listed = lists[2 * i][..., None], lists[2 * i + 1].long()
        room = listed.shape[-1]
        used = torch.arange(room, device=counts.device) < counts
        if ((counts < 0) | (counts > room)).any():
            raise UnsupportedInput("block_mask counts more blocks than its lists hold")
        if (used & ((listed < 0) | (listed >= max(columns, room)))).any():
            raise UnsupportedInput("block_mask lists a block out of range")
        kinds.scatter_(-1, torch.where(used & (listed < columns), listed, columns), kind)
    return kinds
