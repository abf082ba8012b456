"""A function of an extension, which can be pickled and can become a torch operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private
from vortex_kernels.jit.extension import custom_op
from vortex_kernels.jit.extension.runtime import incompatible

_NOT_IN_A_GRAPH = (
    "torch.compile cannot see into an extension's function. Make an operator of it in __init__, "
    "with function.custom_op(fake), and call that."
)


class Native(NamedTuple):
    """A function of a lean extension, which takes exactly `count` arguments by position."""

    call: Callable[..., Any]
    count: int  # type: ignore[assignment]
    types: str  # As in "(Tensor, ~int) -> Tensor", where no schema can hold a type with a `~`.


class Parameters(NamedTuple):
    names: Sequence[str]
    defaults: Mapping[str, Any]

    def bind(self, function: str, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """Returns all the arguments of a call, in order."""
        rest, known = self.names[len(arguments) :], {**self.defaults, **named}
        if len(arguments) > len(self.names) or not named.keys() <= set(rest) <= known.keys():
            given = f"was given {len(arguments)}" + "".join(f", {name}=" for name in named)
            raise incompatible(function, f"It takes ({', '.join(self.names)}), and {given}.")
        return [*arguments, *(known[name] for name in rest)]


class Function:
    """Calls a C++ function. With torch's headers, `native` is pybind11's, with no `parameters`."""

    # `loading` sets these: a key for the code, and what makes the module in another process.
    key: str
    remake: tuple[Callable[..., Any], tuple[Any, ...]]

    def __init__(
        self, name: str, native: Any, doc: str | None, parameters: Parameters | None = None
    ) -> None:
        self.__name__ = self.__qualname__ = name
        self.__doc__, self._parameters = doc, parameters
        own: Native = native if parameters else Native(native, 0, "")
        self._call, self._count, self._types = own.call, own.count, own.types

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch_private.graph_break(_NOT_IN_A_GRAPH)
            return torch.compiler.disable(self.__call__)(*arguments, **named)
        if self._parameters is None:
            return self._call(*arguments, **named)
        if named or len(arguments) != self._count:
            return self._call(*self._parameters.bind(self.__name__, arguments, named))
        return self._call(*arguments)

    def custom_op(
        self,
        fake: Callable[..., Any] | None = None,
        *,
        backward: Callable[..., Any] | None = None,
        mutates: Sequence[int] = (),
    ) -> custom_op.CustomOp:
        """Returns the function as a torch operator, which `torch.compile` can keep in one graph.

        Args:
            fake: Takes the same arguments, and returns empty tensors like the results. A function
                that returns nothing needs none.
            backward: `backward(grad, output, *inputs)` returns a gradient or None for each input.
            mutates: The positions of the tensors that the function writes.
        """
        types = self._types or custom_op.types_in(self.__name__, self.__doc__ or "")
        return custom_op.CustomOp(self, types.replace("~", ""), fake, backward, tuple(mutates))

    def __repr__(self) -> str:
        return f"<extension function {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        make, arguments = self.remake
        return make, (*arguments, self.__name__)

    def __deepcopy__(self, memo: object) -> Function:
        return self
