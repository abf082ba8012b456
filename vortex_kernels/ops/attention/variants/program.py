"""A traced score function and mask function, as plain data: a list of operations on numbers.

Exported programs hold its text, so a change to what that means needs a new version.
"""

from __future__ import annotations

import functools
import json
from typing import Literal, NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput

VERSION = 1
INPUTS = ("score", "batch", "head", "query", "key")
HALVES = (torch.bfloat16, torch.float16)  # Only loads and casts have these.
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ON_FLOATS = frozenset(
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh "
    "tanh asinh acosh atanh erf erfc hypot copysign sigmoid floor ceil trunc round div".split()
)
# Each is the function of that name in torch, on operands of one dtype.
OPERATIONS = frozenset(
    "add sub mul neg abs sign pow minimum maximum floor_divide remainder fmod where bitwise_and "
    "bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift".split()
).union(COMPARISONS, ON_FLOATS)
# Which reads a kernel checks. "computed" leaves out those whose indices are all the call's own.
Checks = Literal["all", "computed", "none"]


class Node(NamedTuple):
    """One operation of a FlexProgram. Its `operands` are places of earlier nodes.

    A "constant" has a `value`. A "load" reads the captured tensor whose slot is its `value`, at its
    operands. There are also the INPUTS, "cast" and the OPERATIONS.
    """

    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    value: float = 0


class FlexProgram(NamedTuple):
    """A score function and a mask function, as one list of operations.

    `score` and `mask` are the places of the results, or None where there is no such function.
    `slope` is the derivative of the new score by the old. `load_slopes` pairs each load that the
    new score depends on with the derivative by that.
    """

    nodes: tuple[Node, ...]
    tensors: tuple[tuple[torch.dtype, int], ...]  # The dtype and the rank of each that is captured.
    score: int | None = None
    slope: int | None = None
    load_slopes: tuple[tuple[int, int], ...] = ()
    mask: int | None = None

    @property
    def is_sloped(self) -> bool:
        """Whether the score function does more than add something to the score."""
        slope = None if self.slope is None else self.nodes[self.slope]
        return slope is not None and (slope.operation, slope.value) != ("constant", 1)

    @property
    def shows_all(self) -> bool:
        """Whether the mask function is True everywhere, as that of `from_kv_blocks` is."""
        return self.mask is None or self.nodes[self.mask] == ("constant", torch.bool, (), 1)

    def needed_for(self, *results: int) -> list[int]:
        """Returns the places of the nodes that these results come of, in order."""
        needed = set(results)
        for place in reversed(range(len(self.nodes))):
            if place in needed:
                needed.update(self.nodes[place].operands)
        return sorted(needed)

    def text(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()}, default=str)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> FlexProgram:
    """Returns the text's program. Only known names and numbers pass, as they go into CUDA."""
    fields = json.loads(text)
    if fields["version"] > VERSION:
        raise UnsupportedInput("a later vortex_kernels traced this function; upgrade to run it")
    dtypes = {str(dtype): dtype for dtype in DTYPES}
    names = {name: name for name in (*INPUTS, "constant", "load", "cast", *OPERATIONS)}
    nodes = tuple(
        Node(names[name], dtypes[dtype], tuple(map(int, operands)), +value)
        for name, dtype, operands, value in fields["nodes"]
    )
    score, slope, mask = (fields[name] and int(fields[name]) for name in ("score", "slope", "mask"))
    tensors = tuple((dtypes[dtype], int(rank)) for dtype, rank in fields["tensors"])
    load_slopes = tuple((int(load), int(by_load)) for load, by_load in fields["load_slopes"])
    return FlexProgram(nodes, tensors, score, slope, load_slopes, mask)


class Blocks(NamedTuple):
    """The size of a BlockMask's blocks, and what its lists are like."""

    queries: int
    keys: int
    broadcast: tuple[bool, bool]  # One set of lists serves the batch, or the heads.
    has_full: bool  # It lists the blocks that need no mask function.


class Variant(NamedTuple):
    """What a call of `flex_attention` adds to attention's options.

    Its tensors are the captured ones, and then the BlockMask's counts and lists.
    """

    text: str  # The text of its FlexProgram.
    blocks: Blocks | None = None
    learned: tuple[int, ...] = ()  # The slots of the captured tensors that need a gradient.
    checks: Checks = "all"

    @property
    def program(self) -> FlexProgram:
        return parse(self.text)
