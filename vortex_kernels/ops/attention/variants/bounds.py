"""Makes a function give NaN where torch would raise: for a bad index, or an integer divided by 0.

Every read is kept inside its tensor, so none is unsafe. What is added here follows a failure to the
result, unless `where`, `&` or `|` discards it on the way.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vortex_kernels.ops.attention.variants.program import INPUTS, Checks, FlexProgram, Node

_KEEP_NAN = ("add", "sub", "mul", "neg", "cast")
_DIVISIONS = ("floor_divide", "remainder", "fmod")


class Guarded(NamedTuple):
    """A program with more nodes, among them "outside": a "load" that tells if its index is bad.

    Its score is NaN where that fails. `mask_fails` is the node that says if its mask does.
    """

    program: FlexProgram
    mask_fails: int | None


def checks_for(
    program: FlexProgram, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> Checks:
    """Returns which reads a kernel must check, for scores of these four sizes.

    Checks take registers, and the host can tell whether a read such as `ids[batch, key]` is safe.
    """
    for slot, axis, along in _direct_indices(program):
        if tensors[slot].shape[axis] < sizes[along]:
            return "all"
    return "computed"


@functools.lru_cache(maxsize=1024)
def guarded(program: FlexProgram, checks: Checks = "all") -> Guarded:
    if checks == "none":
        return Guarded(program, None)
    guard = _Guard(program, checks)
    score = None if program.score is None else guard.or_nan(program.score)
    fails = None if program.mask is None else guard.fails[program.mask]
    return Guarded(program._replace(nodes=tuple(guard.nodes), score=score), fails)


@functools.lru_cache(maxsize=1024)
def _direct_indices(program: FlexProgram) -> list[tuple[int, int, int]]:
    """Returns each direct read's indices: the tensor's slot, its axis, and that of the scores."""
    return [
        (int(node.value), axis, INPUTS.index(program.nodes[index].operation) - 1)
        for node in program.nodes
        if _is_direct(program, node)
        for axis, index in enumerate(node.operands)
    ]


def _is_direct(program: FlexProgram, node: Node) -> bool:
    indices = (program.nodes[x].operation for x in node.operands)
    return node.operation == "load" and all(name in INPUTS for name in indices)


class _Guard:
    def __init__(self, program: FlexProgram, checks: Checks) -> None:
        self._is_safe = lambda node: checks == "computed" and _is_direct(program, node)
        self.nodes = list(program.nodes)
        self.fails: list[int | None] = []  # For each of the program's nodes. None is never.
        self._with_nan: dict[int, int] = {}
        for node in program.nodes:
            self.fails.append(self._failure_of(node))

    def or_nan(self, place: int) -> int:
        """Returns a node that equals the float at `place`, and is NaN where that fails.

        The NaN comes in as early as it can: a value that many scores share is then checked once.
        """
        node, fails = self.nodes[place], self.fails[place]
        if fails is not None and place not in self._with_nan:
            floats = all(self.nodes[x].dtype.is_floating_point for x in node.operands)
            if node.operation in _KEEP_NAN and floats:
                new = node._replace(operands=tuple(map(self.or_nan, node.operands)))
            else:
                nan = self._add(Node("constant", node.dtype, value=math.nan))
                new = Node("where", node.dtype, (fails, nan, place))
            self._with_nan[place] = self._add(new)
        return self._with_nan.get(place, place)

    def _failure_of(self, node: Node) -> int | None:
        name, own = node.operation, [self.fails[x] for x in node.operands]
        if name == "load" and node.operands and not self._is_safe(node):
            own.append(self._add(node._replace(operation="outside", dtype=torch.bool)))
        if name in _DIVISIONS and not node.dtype.is_floating_point:
            divisor = node.operands[1]
            if self.nodes[divisor].operation != "constant":
                zero = self._add(Node("constant", node.dtype, value=0))
                own.append(self._logic("eq", divisor, zero))
        if all(x is None for x in own):
            return None
        if name == "where":
            never = self._add(Node("constant", torch.bool, value=False))
            branches = (never if x is None else x for x in own[1:])
            own = [own[0], self._logic("where", node.operands[0], *branches)]
        elif name in ("bitwise_and", "bitwise_or", "mul", "add") and node.dtype == torch.bool:
            # One side's failure counts unless the other side decides the result alone.
            undecided = [
                self._any([x if name in ("bitwise_and", "mul") else self._not(x), fails])
                for x, fails in zip(node.operands, own, strict=True)
            ]
            pairs = zip(own, reversed(undecided), strict=True)
            own = [self._logic("bitwise_and", x, other) for x, other in pairs if x is not None]
        return self._any(own)

    def _any(self, places: list[int | None]) -> int:
        distinct = dict.fromkeys(x for x in places if x is not None)
        return functools.reduce(functools.partial(self._logic, "bitwise_or"), distinct)

    def _not(self, place: int) -> int:
        return self._logic("bitwise_not", place)

    def _logic(self, name: str, *operands: int) -> int:
        return self._add(Node(name, torch.bool, operands))

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1
