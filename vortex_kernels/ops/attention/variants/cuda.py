"""Writes a FlexProgram as the struct that kernels_cu/attention/common/variant.cuh describes.

Indices are int64, as in torch, but 64-bit arithmetic is slow. So the range of every integer is
worked out, and those that fit are held in 32 bits.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch

from vortex_kernels.jit.dtypes import C_TYPES
from vortex_kernels.ops.attention.variants.bounds import guarded
from vortex_kernels.ops.attention.variants.program import (
    COMPARISONS,
    HALVES,
    INPUTS,
    INTEGERS,
    ON_FLOATS,
    Checks,
    FlexProgram,
    Node,
)

Range = tuple[int, int]  # It includes both ends.

_POSITIONS = 0, 2**29 + 2**10  # Lengths are under 2^29, and a tile may reach past the end.
_BATCHES = 0, 2**30
_WRAPPING = {"add": "+", "sub": "-", "mul": "*"}
_INFIX = _WRAPPING | COMPARISONS | {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_DIVISIONS = {"floor_divide": "/", "remainder": "%", "fmod": "%"}
# These take their least and their greatest value at the ends of their operands' ranges.
_MONOTONE = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "bitwise_not": operator.invert,
    "minimum": min,
    "maximum": max,
}


@functools.lru_cache(maxsize=256)
def header(
    program: FlexProgram,
    block_size: tuple[int, int] | None,
    learned: Sequence[int],
    checks: Checks = "all",
) -> str:
    """Returns the struct's source. `learned` has the slots of the tensors that get a gradient."""
    program, mask_fails = guarded(program, checks)
    writer = _Writer(program)
    views = {
        f"tensor{slot}": f"vortex::View<const {C_TYPES[dtype].name}, {max(1, rank)}>"
        for slot, (dtype, rank) in enumerate(program.tensors)
    } | {
        f"sums{slot}": f"vortex::View<float, {1 + max(1, program.tensors[slot][1])}>"
        for slot in learned
    }
    members = [f"{kind} {name};" for name, kind in views.items()]
    base, arguments = "NoVariant", ["{}", *views]
    if block_size:
        base, arguments[0] = "BlockVariant<{:d}, {:d}>".format(*block_size), "{{}, block_kinds}"
        views["block_kinds"] = "vortex::View<const uint8_t, 4>"

    if program.score is not None:
        members += ["static constexpr bool kChangesScores = true;"]
        members += writer.method("float new_score(float score, const Place& at)", program.score)
    if program.slope is not None and program.is_sloped:
        members += ["static constexpr bool kSloped = true;"]
        members += writer.method("float slope(float score, const Place& at)", program.slope)
    if program.mask is not None:
        members += writer.method("bool shows(const Place& at)", program.mask)
    if mask_fails is not None:
        members += ["static constexpr bool kMaskMayFail = true;"]
        members += writer.method("bool mask_fails(const Place& at)", mask_fails)
    if slopes := [pair for pair in program.load_slopes if program.nodes[pair[0]].value in learned]:
        members += [f"static constexpr int kContributions = {len(slopes)};"]
        members += writer.contributions(slopes)
    return "\n".join(
        [
            '#include "../flex/arithmetic.cuh"',
            "#define VARIANT_PARAMETERS " + " ".join(f"{t} {name}," for name, t in views.items()),
            f"#define VARIANT Variant{{{', '.join(arguments)}}}",
            "namespace attention {",
            f"struct Variant : {base} {{",
            *_indented(members),
            "};",
            "}  // namespace attention\n",
        ]
    )


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Writer:
    def __init__(self, program: FlexProgram) -> None:
        self._program, self._nodes = program, program.nodes
        self._ranges: list[Range] = []  # (0, 0) for floats
        self._wraps: list[bool] = []
        for node in self._nodes:
            whole, found = _whole_range(node.dtype), None
            if node.dtype in INTEGERS:
                found = self._range_of(node, [self._ranges[x] for x in node.operands])
            fits = found is not None and whole[0] <= found[0] and found[1] <= whole[1]
            self._ranges.append(found if found and fits else whole)
            self._wraps.append(not fits and not node.dtype.is_floating_point)

    def method(self, signature: str, result: int) -> list[str]:
        body = [*self._statements(result), f"return {self._name(result)};"]
        return [f"__device__ {signature} const {{", *_indented(body), "}"]

    def contributions(self, slopes: Sequence[tuple[int, int]]) -> list[str]:
        lines = []
        for which, (load, slope) in enumerate(slopes):
            node = self._nodes[load]
            total = f"sum_of(sums{node.value:d}, {self._indices(node)})"
            result = f"return {{{total}, {self._name(slope)}}};"
            body = [*self._statements(slope, *node.operands), result]
            lines += [f"if (which == {which}) {{", *_indented(body), "}"]
        signature = "Contribution contribution(int which, float score, const Place& at)"
        return [f"__device__ {signature} const {{", *_indented([*lines, "return {};"]), "}"]

    def _statements(self, *results: int) -> list[str]:
        return [
            f"const {self._type(place)} v{place} = {self._expression(place)};"
            for place in self._program.needed_for(*results)
            if self._name(place) == f"v{place}"
        ]

    def _name(self, place: int) -> str:
        node = self._nodes[place]
        if node.operation == "constant":
            return _literal(node.value, self._type(place))
        if node.operation in INPUTS:
            return "score" if node.operation == "score" else f"at.{node.operation}"
        return f"v{place}"

    def _type(self, *places: int) -> str:
        """Returns the C++ type that holds all of these."""
        dtype = self._nodes[places[0]].dtype
        if dtype not in INTEGERS:
            return "float" if dtype in HALVES else C_TYPES[dtype].name
        ends = [end for place in places for end in self._ranges[place]]
        return "int" if all(-(2**31) <= end < 2**31 for end in ends) else "int64_t"

    def _expression(self, place: int) -> str:
        node = self._nodes[place]
        if node.operation in ("load", "outside"):
            return f"flex::{node.operation}(tensor{node.value:d}, {self._indices(node)})"
        if node.operation == "where":
            return "{} ? {} : {}".format(*map(self._name, node.operands))
        if node.operation == "cast":
            given = self._name(node.operands[0])
            if node.dtype in HALVES:
                return f"float({C_TYPES[node.dtype].name}(float({given})))"
            result = f"int64_t({given})" if node.dtype in INTEGERS and self._wraps[place] else given
        else:
            result = self._operation(place)
        narrows = self._wraps[place] and node.dtype in INTEGERS and node.dtype.itemsize < 4
        return f"{C_TYPES[node.dtype].name}({result})" if narrows else result

    def _operation(self, place: int) -> str:
        node = self._nodes[place]
        name, first = node.operation, node.operands[0]
        kind = self._type(*node.operands, *[place] * (name not in COMPARISONS))
        whole = node.dtype in INTEGERS
        if whole and name in _DIVISIONS and min(self._ranges[x][0] for x in node.operands) >= 0:
            return self._unsigned(kind, f" {_DIVISIONS[name]} ", node.operands)
        if whole and self._wraps[place]:  # In C++, only unsigned numbers may.
            if name in _WRAPPING:
                return self._unsigned(kind, f" {_WRAPPING[name]} ", node.operands)
            if name in ("neg", "abs"):
                own = self._unsigned(kind, "", node.operands)
                return (
                    f"0 - {own}"
                    if name == "neg"
                    else f"{self._name(first)} < 0 ? 0 - {own} : {own}"
                )
        given = [
            self._name(x) if self._type(x) == kind else f"{kind}({self._name(x)})"
            for x in node.operands
        ]
        if name in _INFIX:
            return f" {_INFIX[name]} ".join(given)
        if name == "div":
            if self._is_one_number(node.operands[1]):  # As torch on CUDA.
                return f"{given[0]} * (1 / {given[1]})"
            return " / ".join(given)
        if name in ("neg", "bitwise_not"):
            return ("-" if name == "neg" else "!" if kind == "bool" else "~") + given[0]
        in_cuda = name == "abs" or (name in ON_FLOATS and name != "sigmoid")
        function = "::rint" if name == "round" else f"::{name}" if in_cuda else f"flex::{name}"
        return f"{function}({', '.join(given)})"

    def _is_one_number(self, place: int) -> bool:
        """Returns whether it comes of a Python number, baked in or as an argument."""
        name, dtype, operands, _ = self._nodes[place]
        if name == "cast":
            return self._is_one_number(operands[0])
        return name == "constant" or (name == "load" and not operands and dtype.itemsize == 8)

    def _unsigned(self, kind: str, between: str, operands: Sequence[int]) -> str:
        unsigned = "uint32_t" if kind == "int" else "uint64_t"
        return between.join(f"{unsigned}({self._name(x)})" for x in operands)

    def _indices(self, load: Node) -> str:
        """Returns a load's indices in C++. One that is known not to be negative is unsigned."""
        each = (
            self._name(x) if self._ranges[x][0] < 0 else self._unsigned(self._type(x), "", [x])
            for x in load.operands
        )
        return ", ".join(each) or "0u"

    def _range_of(self, node: Node, ranges: list[Range]) -> Range | None:
        """Returns the range of a node's values before any wrapping round, or None for any."""
        name = node.operation
        if name in INPUTS:
            return _POSITIONS if name in ("query", "key") else _BATCHES
        if name == "constant":
            return int(node.value), int(node.value)
        if name == "load":
            return None
        if name == "cast":
            return None if self._nodes[node.operands[0]].dtype.is_floating_point else ranges[0]
        (low, high), (least, most) = ranges[0], ranges[-1]
        function = _MONOTONE.get(name)
        if name == "floor_divide" and least > 0:
            function = operator.floordiv
        elif name in ("bitwise_left_shift", "bitwise_right_shift") and 0 <= least <= most < 32:
            function = operator.lshift if "left" in name else operator.rshift
        if function:
            ends = [function(*corner) for corner in itertools.product(*ranges)]
            return min(ends), max(ends)
        if name == "where":
            return min(ranges[1][0], least), max(ranges[1][1], most)
        if name == "abs":
            return 0, max(-low, high)
        if name == "floor_divide":
            return -max(-low, high), max(-low, high)
        if name == "remainder" and least >= 0:
            return 0, most
        if name == "fmod":
            return min(0, low), max(0, high)
        if name == "bitwise_and" and max(low, least) >= 0:
            return 0, min(top for bottom, top in ranges if bottom >= 0)
        if name in ("bitwise_or", "bitwise_xor") and min(low, least) >= 0:
            return 0, 2 ** max(high, most).bit_length() - 1
        return (-1, 1) if name == "sign" else None


def _whole_range(dtype: torch.dtype) -> Range:
    if dtype in INTEGERS:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return 0, int(dtype == torch.bool)


def _literal(value: float, kind: str) -> str:
    if kind == "bool":
        return "true" if value else "false"
    if kind in ("int", "int64_t"):
        lowest = {("int", -(2**31)): "INT32_MIN", ("int64_t", -(2**63)): "INT64_MIN"}
        text = lowest.get((kind, int(value)), f"{int(value):d}")
    elif math.isfinite(value):
        text = f"{float(value)!r}{'f' * (kind == 'float')}"
    else:
        text = "vortex::kInfinity" if math.isinf(value) else '__builtin_nanf("")'
        text = "-" * (value < 0) + (text if kind == "float" else f"double({text})")
    return f"({text})" if value < 0 or text.startswith("-") else text
