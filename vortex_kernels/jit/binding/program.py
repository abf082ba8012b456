"""Checks steps against their compiled entry points, and writes them out for the launcher."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.function import HEAD_WORDS, Function
from vortex_kernels.jit.binding.parameters import Kind, Parameter
from vortex_kernels.jit.binding.steps import Argument, Int, Live, Operation, View

_MOST_BUFFERS = 16  # As in kernels_cu/launcher/program.cuh, which describes the words.


class Program:
    """Launches that `run` makes in one call, on the tensors that `View.of_input` counts."""

    def __init__(
        self,
        calls: Sequence[tuple[Function, Mapping[str, Argument]]],
        outputs: Sequence[View | None],
        device: torch.device,
    ) -> None:
        self._functions = [function for function, _ in calls]
        self._device = device
        self._keywords: list[dict[str, Any]] = []  # The words point to these.
        self._values: list[int] = []
        self._places: dict[Int, int] = {}
        self._buffers: list[Live | None] = [view and view.address for view in outputs]
        index = device.index if device.type == "cuda" else -1
        words, most = [], 0
        for function, arguments in calls:
            fixed, live = _words(function, arguments)
            fixed[0], most = index, max(most, len(fixed) + len(live))
            words += [function._native.call, len(fixed), len(live), *map(self._place, fixed + live)]
        assert len(self._buffers) <= _MOST_BUFFERS
        words = [index, len(self._places), len(calls), len(outputs), most, *self._values, *words]
        self._code = struct.pack(f"{len(words)}q", *words)

    def run(self, tensors: tuple[Any, ...]) -> Any:
        result = launcher.run(self._code, tensors, torch.empty_strided)
        if type(result) is list:
            raise self._functions[result[0]]._failure(result[1])
        return result

    def _place(self, value: Int) -> int:
        """Where the launcher will hold it. It is added, after its operands, if it is new."""
        if value not in self._places:
            if isinstance(value, int):
                words = [Operation.CONSTANT, value]
            elif value.operation == Operation.ALLOCATE:
                dtype, sizes, strides = value.operands
                layout = [self._place(number) for number in (*sizes, *strides)]
                if value not in self._buffers:
                    self._buffers.append(value)
                self._keywords.append(keywords := {"dtype": dtype, "device": self._device})
                words = [
                    value.operation,
                    self._buffers.index(value),
                    id(keywords),
                    len(sizes),
                    *layout,
                ]
            elif value.operation >= Operation.ADD:
                words = [value.operation, *map(self._place, value.operands)]
            else:
                words = [value.operation, *value.operands]
            self._values += words
            self._places[value] = len(self._places)
        return self._places[value]


def _words(function: Function, arguments: Mapping[str, Argument]) -> tuple[list[Int], list[Int]]:
    """The fixed and the live words, with room for the device and the stream."""
    if function._is_kernel or set(arguments) != {each.name for each in function._parameters}:
        raise TypeError(f"{function!r} is not a host function of {', '.join(arguments)}")
    fixed: list[Int] = [0] * HEAD_WORDS
    live: list[Int] = [0]
    for parameter in function._parameters:
        value: Any = arguments[parameter.name]
        if not _fits(parameter, value):
            raise TypeError(f"{function!r} cannot take {value!r} as {parameter.name}")
        if parameter.kind == Kind.REAL:
            fixed += struct.unpack("q", struct.pack("d", value))
        elif not parameter.takes_tensor:
            fixed.append(value)
        else:
            live.append(value.address if value else 0)
            layout = (*value.sizes, *value.strides) if value else [0] * parameter.fixed_words
            fixed += layout[: parameter.fixed_words]
    return fixed, live


def _fits(parameter: Parameter, value: Argument) -> bool:
    if isinstance(value, View):
        return (
            parameter.takes_tensor
            and parameter.dtype in (None, value.dtype)
            and parameter.element_bytes in (0, value.dtype.itemsize)
            and (parameter.kind == Kind.POINTER or parameter.rank == len(value.sizes))
        )
    if parameter.kind == Kind.INTEGER and type(value) is int:
        return torch.iinfo(parameter.dtype).min <= value <= torch.iinfo(parameter.dtype).max
    kinds = {
        type(None): Kind.OPTIONAL_VIEW,
        bool: Kind.SWITCH,
        float: Kind.REAL,
        Live: Kind.INTEGER,
    }
    return kinds.get(type(value)) == parameter.kind
