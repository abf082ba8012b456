"""Notes the calls that a score or mask function makes, by running it on stand-ins.

The stand-ins are on the meta device, so none can be mistaken for a captured tensor. What the
function does with captured tensors alone is not noted, but done. torch.compile follows all this.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vortex_kernels import torch_private
from vortex_kernels.ops.attention.variants import translation, vectors
from vortex_kernels.ops.attention.variants.lowering import Untranslatable
from vortex_kernels.ops.attention.variants.program import DTYPES, INPUTS, INTEGERS
from vortex_kernels.ops.attention.variants.translation import Functions, TorchCall

_META, _ALL = torch.device("meta"), slice(None)
# These take a tensor wherever they take a number, so their numbers can become arguments.
_TAKE_TENSORS = frozenset(
    "add sub rsub mul div truediv floordiv floor_divide mod remainder eq ne lt le gt ge where "
    "radd rmul rdiv rtruediv rfloordiv rmod iadd isub imul clamp".split()
)
_TO_PYTHON = frozenset(["__bool__", "__int__", "__float__", "__index__", "item", "tolist"])
_ASK_FOR_SIZES = frozenset(["__get__", "__len__", "size", "dim", "numel"])


class Notes(TorchFunctionMode):
    """Records the calls that functions make, with the `tensors` and `numbers` that they use."""

    def __init__(self, like: torch.Tensor) -> None:
        """Takes the query, or any tensor on its device."""
        super().__init__()
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.did_more = False  # It also called torch on something else.
        self.read_sizes = False  # What it does depends on the size of a captured tensor.
        self._device, self._grad_enabled = like.device, torch.is_grad_enabled()
        self._calls: list[TorchCall] = []
        # Each with the place of its value. One that still has axes has a list of its elements, or
        # its captured tensor and the place of each axis's index, with None for those that are left.
        self._stand_ins: list[tuple[torch.Tensor, Any]] = []
        self._like = like
        self._score_dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        for name in INPUTS:
            self._add("input", (name, self._score_dtype if name == "score" else torch.int64))

    def result_of(self, function: Callable[..., Any], is_mask: bool) -> int:
        """Returns the place of what the function returns."""
        indices = [self._stand_in(place, _blank(torch.int64)) for place in range(1, len(INPUTS))]
        score = _blank(self._score_dtype)
        if torch.compiler.is_dynamo_compiling() and self._like.requires_grad:
            # Otherwise it would take an autograd.Function for its forward pass alone.
            score = score * self._like[:1, :1, :1, :1].sum().to(_META)
        inputs = indices if is_mask else [self._stand_in(0, score), *indices]
        with self:
            result = function(*inputs)
        if not isinstance(result, torch.Tensor):
            result = torch.full((), result, device=self._device)
            self.did_more = True
        if is_mask and result.dtype != torch.bool:
            raise Untranslatable(f"it returns {result.dtype}; accepted: torch.bool")
        return self._place(result)

    def functions(self, score: int | None, mask: int | None) -> Functions:
        tensors = tuple([(x.dtype, x.dim()) for x in self.tensors])
        return Functions(tuple(self._calls), tensors, score, mask)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place) = kwargs or {}, _describe(function)
        given = [*args, *kwargs.values()]
        flat = [x for each in given for x in (each if isinstance(each, (tuple, list)) else [each])]
        if not any([isinstance(x, torch.Tensor) and x.is_meta for x in flat]):  # noqa: C419
            self.did_more = True
            real = {key: self._real(x) for key, x in kwargs.items()}
            return function(*[self._real(x) for x in args], **real)
        if name in _ASK_FOR_SIZES:  # The first is any attribute.
            self.read_sizes = self.read_sizes or args[0].dim() > 0
            return self._real(function(*args, **kwargs))
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Untranslatable("an autograd.Function or a change of grad mode is not followed")
        if name in _TO_PYTHON:
            raise Untranslatable(
                "Python cannot branch on a value, or make a number of it; "
                "accepted: torch.where, &, | and ~, and torch's functions"
            )
        if name == "__getitem__":
            return self._index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
        in_place = in_place or kwargs.get("inplace", False)
        on_vectors = any([isinstance(x, torch.Tensor) and x.dim() > 0 for x in flat])  # noqa: C419
        changes_another = in_place and (on_vectors or not args[0].is_meta)
        if name == "__setitem__" or "out" in kwargs or changes_another:
            raise Untranslatable("it writes to a tensor; accepted: a new value, as in x = x + y")
        if name == "new_tensor" and isinstance(args[1], numbers.Real):
            return self._call(torch.Tensor.new_full, (args[0], (), args[1]), kwargs, False, False)
        if name == "new_tensor":
            self.did_more = True
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(self._device)
        if name == "stack" and not on_vectors:
            return self._vector(list(args[0]))
        if on_vectors:
            return self._on_vectors(function, name.strip("_"), args, kwargs)
        return self._call(function, args, kwargs, name.strip("_") in _TAKE_TENSORS, in_place)

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        free = _describe(function)[0].strip("_") in _TAKE_TENSORS
        return self._call(function, args, kwargs, free, False)

    def _on_vectors(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        if name == "unbind":
            return tuple(self._elements(args[0]))
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        reduces = vectors.is_reduction(name, len(tensors))
        if not reduces and not vectors.is_elementwise(name):
            raise Untranslatable(f"{name} has no translation for a vector")
        columns = [self._elements(x) if isinstance(x, torch.Tensor) else [x] for x in given]
        if reduces:
            blanks = [_blank(x.dtype, x.shape) if isinstance(x, torch.Tensor) else x for x in args]
            like = function(*blanks, **kwargs)
            if not isinstance(like, torch.Tensor):
                raise Untranslatable(f"{name} gives several tensors; accepted: amax and amin")
            order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
            result = vectors.reduced(self._apply, name, columns[: len(tensors)], order, like.dtype)
            return self._vector([result]) if like.dim() else result
        results = []
        for i in range(torch.broadcast_shapes(*[x.shape for x in tensors])[0]):
            own = [column[i % len(column)] for column in columns]
            named = dict(zip(kwargs, own[len(args) :], strict=True))
            results.append(self._apply(function, *own[: len(args)], **named))
        return self._vector(results)

    def _elements(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if tensor.dim() == 0:
            return [tensor]
        if tensor.dim() > 1 or not 0 < tensor.shape[0] <= vectors.MOST_ELEMENTS:
            raise Untranslatable(
                f"it takes a tensor of shape {list(tensor.shape)}; accepted: one element, with an "
                f"index on each axis, or a vector of up to {vectors.MOST_ELEMENTS}"
            )
        self.read_sizes = True
        return [self._index(tensor, (i,)) for i in range(tensor.shape[0])]

    def _vector(self, elements: list[torch.Tensor]) -> torch.Tensor:
        dtype = functools.reduce(torch.promote_types, [x.dtype for x in elements])
        same = [x if x.dtype == dtype else self._apply(torch.Tensor.to, x, dtype) for x in elements]
        return self._stand_in(same, _blank(dtype, [len(same)]))

    def _call(
        self, function: Any, args: Any, kwargs: dict[str, Any], free: bool, in_place: bool
    ) -> Any:
        free = free and "alpha" not in kwargs
        pairs = [self._argument(x, free) for x in (*args, *kwargs.values())]
        call, like = [
            (function, tuple(each[: len(args)]), tuple(zip(kwargs, each[len(args) :], strict=True)))
            for each in ([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        ]
        dtype = _outcome(like)
        if isinstance(dtype, str):
            raise Untranslatable(dtype)
        if dtype is None:
            return function(*args, **kwargs)
        result = args[0] if in_place else _blank(dtype)
        return self._stand_in(self._add(*call), result)

    def _argument(self, given: Any, free: bool) -> tuple[Any, Any]:
        """Returns an argument as a TorchCall holds it, and as `translation.outcome` takes it."""
        if isinstance(given, torch.Tensor):
            return self._place(given), given.dtype
        constant: tuple[Any, ...]
        if isinstance(given, torch.device) or (isinstance(given, str) and given == "cuda"):
            constant = ("cpu",)  # It is traced there.
        elif given is None or isinstance(given, (bool, str, torch.dtype)):
            constant = (given,)
        elif isinstance(given, (tuple, list)) and len(given) == 0:
            constant = ((),)
        elif isinstance(given, (int, float, torch.SymInt)) and free:
            return self._number(given), (1.0, "1.0") if isinstance(given, float) else (1, "1")
        elif isinstance(given, numbers.Real):
            number = operator.index(given) if isinstance(given, numbers.Integral) else float(given)
            constant = number, repr(number)  # As 1 == 1.0, and 0.0 == -0.0.
        else:
            raise Untranslatable(f"a {type(given).__name__} is not accepted as an argument")
        return constant, constant

    def _index(self, tensor: torch.Tensor, given: Sequence[Any]) -> torch.Tensor:
        indices: list[Any] = []
        for index in given:
            indices += [_ALL] * (tensor.dim() + 1 - len(given)) if index is Ellipsis else [index]
        if len(indices) > tensor.dim():
            raise Untranslatable(f"there are too many indices for {tensor.dim()} axes")
        if tensor.is_meta and not indices:
            return tensor
        meaning = self._meaning(tensor) if tensor.is_meta else (tensor, (None,) * tensor.dim())
        if isinstance(meaning, list):
            if not isinstance(indices[0], (int, slice)):
                raise Untranslatable("accepted as an index of a computed vector: a Python int")
            found = meaning[indices[0]]
            return self._vector(found) if isinstance(found, list) else found
        whole, places, cuts = meaning[0], list(meaning[1]), []
        if whole.dtype not in DTYPES:
            raise Untranslatable(f"{whole.dtype} is not among the accepted dtypes")
        left = [axis for axis, place in enumerate(places) if place is None]
        for axis, index in zip(left, indices, strict=False):
            if isinstance(index, torch.Tensor) and index.dtype in INTEGERS[1:]:
                places[axis] = self._place(index)
            elif isinstance(index, numbers.Integral) and not isinstance(index, bool):
                places[axis] = self._number(int(index))
            elif not isinstance(index, slice):
                raise Untranslatable("accepted as an index: one signed integer for an axis")
            elif any([x is not None for x in (index.start, index.stop, index.step)]):  # noqa: C419
                cuts.append(index)
        result = _blank(whole.dtype, [whole.shape[axis] for axis in left if places[axis] is None])
        if result.dim() == 0:
            return self._stand_in(self._add("load", (self._slot(whole), *places)), result)
        result = self._stand_in((whole, tuple(places)), result)
        return self._vector(self._elements(result)[cuts[0]]) if cuts else result

    def _place(self, tensor: torch.Tensor) -> int:
        if tensor.dim() > 0:
            raise Untranslatable(f"a tensor of {tensor.dim()} axes stands where one number must")
        return self._meaning(tensor if tensor.is_meta else self._index(tensor, ()))

    def _meaning(self, stand_in: torch.Tensor) -> Any:
        for known, meaning in reversed(self._stand_ins):
            if known is stand_in:
                return meaning
        raise Untranslatable(
            "a value comes of a call that cannot be followed. Inside torch.compile, that includes "
            "abs(x); accepted: x.abs()"
        )

    def _slot(self, tensor: torch.Tensor) -> int:
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _number(self, number: Any) -> int:
        self.numbers.append(
            float(number) if isinstance(number, float) else number
        )  # It may be NumPy's.
        return self._add("number", ())

    def _add(self, function: Any, arguments: Any, keywords: Any = ()) -> int:
        self._calls.append((function, arguments, keywords))
        return len(self._calls) - 1

    def _stand_in(self, meaning: Any, tensor: torch.Tensor) -> torch.Tensor:
        self._stand_ins.append((tensor, meaning))
        return tensor

    def _real(self, given: Any) -> Any:
        return self._device if isinstance(given, torch.device) and given == _META else given


def _blank(dtype: torch.dtype, shape: Sequence[int] = ()) -> torch.Tensor:
    """Returns a stand-in that is read-only, as torch.compile hides `torch.relu_(x)` from modes."""
    return torch_private.immutable_zeros(shape, dtype=dtype, device=_META)


@torch_private.constant_when_compiled
def _describe(function: Any) -> tuple[str, bool]:
    return function.__name__, translation.changes_in_place(function.__name__)


@torch_private.constant_when_compiled
def _outcome(call: TorchCall) -> torch.dtype | str | None:
    return translation.outcome(call)
