"""All that a plain function can read, as a key. While that is the same, so is what it does.

Its code says which variables it reads, and which of their attributes, as in `self.window`. A
function that gets hold of anything else, such as a list or a whole object, has no key.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import types
from typing import Any

import torch

from vortex_kernels import torch_private

_CONSTANTS = frozenset([int, bool, str, type(None), torch.dtype, torch.device])
# What these functions do depends on their arguments alone, or is seen when they run on stand-ins.
_LIBRARIES = ("math", "torch", "torch.nn.functional", *torch_private.NATIVE_MODULES)
_SETTINGS = ("is_", "are_", "get_")  # But these read one of torch's, such as the grad mode.
_BUILTINS = frozenset(map(id, [abs, bool, enumerate, float, int, len, max, min, range, sum, zip]))
_SIDE_EFFECTS = ("IMPORT_", "STORE_GLOBAL", "STORE_ATTR")

Read = tuple[bool, str, tuple[str, ...]]  # Whether a variable is global, its name, its attributes.


class Unknown(Exception):
    """The function can read something that has no key."""


class Closure:
    """All that some functions can read. Its `key` leaves out the `tensors`' values and sizes."""

    def __init__(self, *functions: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.slots: dict[int, int] = {}  # The place of each tensor, by its id.
        self._under_way: list[Any] = []
        self.key = self._key_of(functions)

    @property
    def shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in self.tensors]

    def _key_of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _CONSTANTS:
            return kind, value
        if kind is float:
            return value.hex()
        if (kind is torch.Tensor or kind is torch.nn.Parameter) and not vars(value):
            if (slot := self.slots.setdefault(id(value), len(self.slots))) == len(self.tensors):
                self.tensors.append(value)
            return slot, value.dtype, value.dim()
        if kind is tuple:
            return kind, *map(self._key_of, value)
        is_function = kind is types.FunctionType or kind is types.BuiltinFunctionType
        if id(value) in _BUILTINS or (is_function and value.__module__ in _LIBRARIES):
            if value.__name__.startswith(_SETTINGS):
                raise Unknown
            return value
        if kind is types.FunctionType or kind is types.MethodType:
            return self._of_function(value)
        raise Unknown

    def _of_function(self, given: Any) -> Any:
        function = given.__func__ if isinstance(given, types.MethodType) else given
        if type(function) is not types.FunctionType or vars(function) or given in self._under_way:
            raise Unknown
        self._under_way.append(given)
        code, cells = function.__code__, function.__closure__ or ()
        defaults = function.__defaults__, *(function.__kwdefaults__ or {}).values()
        key = [code, function is given, self._key_of(defaults)]
        try:
            own = {name: x.cell_contents for name, x in zip(code.co_freevars, cells, strict=True)}
            if function is not given:
                own[code.co_varnames[: code.co_argcount][0]] = given.__self__
            for is_global, name, attributes in _reads(code):
                if is_global:
                    value = function.__globals__.get(name, vars(builtins).get(name, Unknown))
                elif name in own:
                    value = own[name]
                else:
                    continue
                key.append(self._key_of(_followed(value, attributes)))
        except (ValueError, IndexError, AttributeError):  # Running the function will say more.
            raise Unknown from None
        self._under_way.pop()
        return tuple(key)


def _followed(value: Any, attributes: tuple[str, ...]) -> Any:
    """Follows attributes as far as a tensor, whose own are seen when the function runs."""
    for name in attributes:
        if isinstance(value, torch.Tensor):
            break
        value = getattr(value, name)
    return value


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[Read, ...]:
    reads: list[Read] = []
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        writes_outside = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if writes_outside or step.opname.startswith(_SIDE_EFFECTS):
            raise Unknown
        if isinstance(step.argval, types.CodeType):
            reads += _reads(step.argval)
        elif any(load in step.opname for load in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            # From Python 3.13, one step may load two variables.
            *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            following = itertools.takewhile(_loads_attribute, steps[at + 1 :])
            reads += [(False, other, ()) for other in others]
            reads.append((step.opname == "LOAD_GLOBAL", name, tuple(x.argval for x in following)))
    return tuple(dict.fromkeys(reads))


def _loads_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")
