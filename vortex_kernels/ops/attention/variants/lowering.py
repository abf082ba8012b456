"""From a graph of ATen's operators to a FlexProgram's nodes, with each conversion spelled out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from vortex_kernels.ops.attention.variants.program import (
    COMPARISONS,
    DTYPES,
    HALVES,
    INTEGERS,
    OPERATIONS,
    Node,
)

_RENAMED = {
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "ilshift": "bitwise_left_shift",
    "irshift": "bitwise_right_shift",
    "true_divide": "div",
}
# Each gives one of its arguments, in the dtype of its result.
_PASSES_ON = {
    **dict.fromkeys(["alias", "clone", "detach", "to_copy", "convert_element_type"], 0),
    **dict.fromkeys(["expand", "view", "squeeze", "unsqueeze", "lift_fresh_copy"], 0),
    **dict.fromkeys(["copy", "copy_to", "fill", "full", "full_like"], 1),
    "scalar_tensor": 0,
    "new_full": 2,
}
_CONSTANTS = {"zeros_like": 0, "new_zeros": 0, "zeros": 0, "ones_like": 1, "new_ones": 1, "ones": 1}
_COMPOSED = ("masked_fill", "reciprocal")
_ROUNDING = ("floor", "ceil", "trunc", "round")
_SMALL_POWERS = (1, 2, 3, 4)


class Untranslatable(Exception):
    """Says why a function cannot become CUDA. The user's line is added further up."""


def knows(operator: Any) -> bool:
    """Returns whether we translate an operator. torch decomposes any other."""
    name = _name_of(operator)
    if name == "round" and "decimals" in str(operator):
        return False
    return any(name in names for names in (OPERATIONS, _PASSES_ON, _CONSTANTS, _COMPOSED))


def _name_of(operator: Any) -> str:
    name = operator.__name__.partition(".")[0].strip("_")
    return _RENAMED.get(name, name)


class Lowering:
    """Turns a traced graph into `nodes`. Calling it on a graph's node gives its result's place."""

    def __init__(
        self, leaves: Mapping[fx.Node, tuple[Node, Sequence[Any]]], numbers: Iterable[Any] = ()
    ) -> None:
        """Takes the node that each input of the graph stands for, with its operands.

        `numbers` are the inputs that stand for Python numbers.
        """
        self._leaves, self._numbers = leaves, set(numbers)
        self._lowered: dict[fx.Node, int] = {}
        self._places: dict[tuple[Node, str], int] = {}
        self.nodes: list[Node] = []

    def __call__(self, traced: fx.Node) -> int:
        if traced not in self._lowered:
            self._lowered[traced] = self._lower(traced)
        return self._lowered[traced]

    def cast(self, given: Any, dtype: torch.dtype) -> int:
        """Returns the place of a graph's node or of a number, in that dtype."""
        if isinstance(given, fx.Node):
            return self._converted(self(given), dtype)
        exact = torch.float64 if isinstance(given, float) else torch.int64
        number = torch.tensor(given, dtype=exact).to(dtype).item()
        return self._add(Node("constant", dtype, value=number))

    def _converted(self, place: int, dtype: torch.dtype) -> int:
        node = self.nodes[place]
        if node.operation == "constant":
            return self.cast(node.value, dtype)
        return place if node.dtype == dtype else self._add(Node("cast", dtype, (place,)))

    def _add(self, node: Node) -> int:
        if node.dtype not in DTYPES:
            raise Untranslatable(f"{node.dtype} is not among the accepted dtypes")
        place = self._places.setdefault((node, repr(node.value)), len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def _lower(self, traced: fx.Node) -> int:
        if traced in self._leaves:
            node, indices = self._leaves[traced]
            places = (
                self(x) if isinstance(x, fx.Node) else self.cast(x, torch.int64) for x in indices
            )
            return self._add(node._replace(operands=tuple(places)))
        if traced.op == "get_attr":
            constant = getattr(traced.graph.owning_module, str(traced.target))
            return self.cast(constant.item(), constant.dtype)
        result, name, arguments = traced.meta["val"], _name_of(traced.target), traced.args
        if not knows(traced.target) or str(traced.target) == "aten.view.dtype":
            raise Untranslatable(f"{traced.target} has no translation")
        if result.numel() != 1:
            raise Untranslatable(f"it makes a tensor of shape {list(result.shape)}")
        if name in _CONSTANTS:
            return self.cast(_CONSTANTS[name], result.dtype)
        if name in _PASSES_ON:
            return self.cast(arguments[_PASSES_ON[name]], result.dtype)
        if name == "masked_fill":
            name, arguments = "where", (arguments[1], arguments[2], arguments[0])
        elif name == "reciprocal":
            name, arguments = "div", (1, *arguments)
        dtype = result.dtype
        if name in COMPARISONS:
            dtype = torch.result_type(*map(_example, arguments))
        conditions = [self.cast(arguments[0], torch.bool)] if name == "where" else []
        # As torch does, work on halves in fp32, where a Python number is not rounded first.
        wide = torch.float32 if dtype in HALVES else dtype
        operands = [
            self.cast(number, wide)
            if name not in COMPARISONS and (number := self._number_in(x)) is not None
            else self._converted(self.cast(x, dtype), wide)
            for x in arguments[len(conditions) :]
        ]
        place = self._operate(name, wide, [*conditions, *operands], traced.kwargs)
        return self._converted(place, result.dtype)

    def _number_in(self, operand: Any) -> Any:
        """Returns the Python number, or the input for one, that an operand is. Or else None."""
        if isinstance(operand, fx.Node) and str(operand.target) == "aten._to_copy.default":
            operand = operand.args[0]
        return operand if operand in self._numbers or not isinstance(operand, fx.Node) else None

    def _operate(
        self, name: str, dtype: torch.dtype, operands: list[int], keywords: Mapping[str, Any]
    ) -> int:
        def apply(operation: str, *given: int) -> int:
            result = torch.bool if operation in COMPARISONS else dtype
            return self._add(Node(operation, result, given))

        first, last = operands[0], self.nodes[operands[-1]]
        constant = last.value if last.operation == "constant" else None
        if (alpha := keywords.get("alpha", 1)) != 1:
            return apply(name, first, apply("mul", operands[1], self.cast(alpha, dtype)))
        if name in ("div", "floor_divide", "remainder", "fmod") and dtype in INTEGERS:
            if constant == 0:
                raise Untranslatable("an integer is divided by zero")
            if name == "div" and keywords.get("rounding_mode") != "floor":
                whole = apply("sub", first, apply("fmod", *operands))
                return apply("floor_divide", whole, operands[1])
        if name == "div" and (rounding := keywords.get("rounding_mode")):
            if rounding == "floor":
                return apply("floor_divide", *operands)
            return apply("trunc", apply("div", *operands))
        if name in _ROUNDING and not dtype.is_floating_point:
            return first
        if name == "pow" and constant in _SMALL_POWERS:
            power = first
            for _ in range(1, int(constant)):
                power = apply("mul", power, first)
            return power
        return apply(name, *operands)


def _example(argument: Any) -> Any:
    if isinstance(argument, fx.Node):
        return torch.empty((), dtype=argument.meta["val"].dtype)
    return argument
