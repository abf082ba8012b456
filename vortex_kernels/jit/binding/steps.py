"""The launches of a call as plain data, with sizes that are only known when it runs.

A `Step` names its arguments. Those that are tensors are `View`s of the call's inputs or of buffers,
and any size, stride or integer in them may be `Live`. So one list of steps serves every length.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.constants import Constant

# In the order of kernels_cu/launcher/program.cuh.
Operation = enum.IntEnum(
    "Operation",
    "CONSTANT ADDRESS SIZE STRIDE ADD MULTIPLY DIVIDE MINIMUM MAXIMUM ALLOCATE",
    start=0,
)


class Live:
    """An integer that the launcher works out at each call. Divide only what is not negative."""

    def __init__(self, operation: Operation, *operands: Any) -> None:
        self.operation, self.operands = operation, operands

    def __add__(self, other: Int) -> Live:
        return Live(Operation.ADD, self, other)

    def __mul__(self, other: Int) -> Live:
        return Live(Operation.MULTIPLY, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Int) -> Live:
        return self + other * -1

    def __floordiv__(self, other: Int) -> Live:
        return Live(Operation.DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Live:
        return Live(Operation.DIVIDE, other, self)

    def __bool__(self) -> bool:
        raise TypeError("a live integer has no value until the call runs")


Int = int | Live


def ceil_div(value: Any, divisor: Any) -> Any:
    return (value + divisor - 1) // divisor


def minimum(first: Int, second: Int) -> Live:
    return Live(Operation.MINIMUM, first, second)


def maximum(first: Int, second: Int) -> Live:
    return Live(Operation.MAXIMUM, first, second)


class View(NamedTuple):
    """A strided tensor. Strides count elements."""

    address: Live
    sizes: tuple[Int, ...]
    strides: tuple[Int, ...]
    dtype: torch.dtype

    @classmethod
    def of_input(cls, position: int, rank: int, dtype: torch.dtype) -> View:
        sizes, strides = (
            tuple(Live(operation, position, axis) for axis in range(rank))
            for operation in (Operation.SIZE, Operation.STRIDE)
        )
        return cls(Live(Operation.ADDRESS, position), sizes, strides, dtype)

    @classmethod
    def of_buffer(cls, sizes: Sequence[Int], dtype: torch.dtype, order: Sequence[int] = ()) -> View:
        """Allocated afresh by each call. `order` lists its axes from the outermost in memory."""
        strides = dense_strides(sizes, order)
        return cls(Live(Operation.ALLOCATE, dtype, sizes, strides), tuple(sizes), strides, dtype)

    @classmethod
    def of_shared_buffer(cls, dtype: torch.dtype, *shapes: Sequence[Any]) -> list[View]:
        """Returns dense views that lie end to end in one buffer, which saves the host time."""
        *starts, size = itertools.accumulate(map(math.prod, shapes), initial=0)
        buffer = cls.of_buffer([size], dtype)
        return [buffer.moved(at).reshaped(*shape) for at, shape in zip(starts, shapes, strict=True)]

    def axes(self, *chosen: int | None) -> View:
        """These axes in this order. None adds one of size 1, and one that is left out is at 0."""
        return self._replace(
            sizes=tuple(1 if axis is None else self.sizes[axis] for axis in chosen),
            strides=tuple(0 if axis is None else self.strides[axis] for axis in chosen),
        )

    def narrowed(self, axis: int, start: int, end: Int | None = None) -> View:
        sizes = list(self.sizes)
        sizes[axis] = (sizes[axis] if end is None else end) - start
        return self.moved(start * self.strides[axis])._replace(sizes=tuple(sizes))

    def reshaped(self, *sizes: Int) -> View:
        """Returns a dense view with these sizes, from the same address."""
        return self._replace(sizes=sizes, strides=dense_strides(sizes))

    def moved(self, elements: Int) -> View:
        return self._replace(address=self.address + elements * self.dtype.itemsize)

    def compacted(self, broadcast: Sequence[bool]) -> View:
        """With size 1 along the first axes, where they are broadcast."""
        flags = [*broadcast, *[False] * len(self.sizes)]
        return self.axes(*(None if flags[axis] else axis for axis in range(len(self.sizes))))

    def expanded(self, sizes: Sequence[Int], broadcast: Sequence[bool]) -> View:
        """The reverse of `compacted`."""
        return self.compacted(broadcast)._replace(sizes=tuple(sizes))


Argument = View | Live | float | None


class Step(NamedTuple):
    """One call of a `VORTEX_ENTRY` in a source under kernels_cu. `title` names it in messages.

    `header` is generated CUDA that goes before the source.
    """

    source: str
    entry_point: str
    constants: Mapping[str, Constant]
    arguments: Mapping[str, Argument]
    title: str
    header: str = ""


def dense_strides(sizes: Sequence[Any], order: Sequence[int] = ()) -> tuple[Any, ...]:
    strides, step = [0] * len(sizes), 1
    for axis in reversed(order or range(len(sizes))):
        strides[axis] = step
        step = step * sizes[axis]
    return tuple(strides)
