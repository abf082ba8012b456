"""The parameters, buffers and tensor attributes of a model, and ways to change them for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

Named = dict[str, torch.Tensor]


def of(model: object) -> Named:
    """Returns the parameters and the buffers of a module or of its method. A function has none."""
    if not isinstance(module := getattr(model, "__self__", model), torch.nn.Module):
        return {}
    found: Named = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: x for name, x in found.items() if not torch.nn.parameter.is_lazy(x)}


def counterparts(theirs: Named, ours: Named) -> Named:
    """Returns for each of their names our tensor: that of the same name, or else an equal one."""
    found = {name: ours[name] for name, x in theirs.items() if _fits(ours.get(name), x)}
    spare = {name: x for name, x in ours.items() if name not in found}
    for name in [name for name in theirs if name not in found]:
        equal = [other for other, x in spare.items() if _equal(x, theirs[name])]
        # Of several, "ln_weight" is the likeliest to stand for "ln.weight".
        likeliest = max(equal, key=lambda x: x.endswith(name.rpartition(".")[2]), default=None)
        if likeliest is not None:
            found[name] = spare.pop(likeliest)
    return found


def differences(theirs: Named, ours: Named) -> list[str]:
    """Returns the names of their weights that we have in the same shape, with other values."""
    matched = counterparts(theirs, ours)
    spare = [x for x in ours.values() if not any(x is other for other in matched.values())]
    return [
        name
        for name, x in theirs.items()
        if (not _equal(matched[name], x) if name in matched else any(_fits(y, x) for y in spare))
    ]


class State:
    """The tensors that a model changes at each call, such as running means, as they were at first.

    The other modules' tensors of the same names count too. A cache that is filled once does not.
    """

    def __init__(self, model: object = None, *others: object) -> None:
        self.model = model
        self._held = [each for module in (model, *others) for each in _held_by(module)]
        self.names: set[str] = set()  # They are known after `watching`.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the model changes in the block, which must not be its first call."""
        before = _held_by(self.model)
        yield
        for module, name, _, values in before:
            now = getattr(module, name)
            if (
                isinstance(now, torch.Tensor)
                and _fits(now, values)
                and not now.equal(values.to(now))
            ):
                self.names.add(name)
        self._held = [each for each in self._held if each[1] in self.names]

    def may_change(self) -> bool:
        return bool(self._held)

    def restore(self) -> None:
        for module, name, tensor, values in self._held if self.names else ():
            setattr(module, name, tensor)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(values)


def _held_by(model: object) -> list[tuple[torch.nn.Module, str, torch.Tensor, torch.Tensor]]:
    """Returns each buffer and tensor attribute, after its module and name, and before a copy."""
    owner = getattr(model, "__self__", model)
    return [
        (module, name, x, x.detach().clone())
        for module in (owner.modules() if isinstance(owner, torch.nn.Module) else ())
        for name, x in (vars(module) | dict(module.named_buffers(recurse=False))).items()
        if type(x) is torch.Tensor and x.layout == torch.strided and 0 not in x.stride()
    ]


@contextlib.contextmanager
def holding(values: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """Gives each tensor other values, in its own memory, until the block ends."""
    with contextlib.ExitStack() as undo, torch.no_grad():
        for tensor, new in values:
            undo.callback(tensor.data.copy_, tensor.detach().clone())
            tensor.data.copy_(new)
        yield


@contextlib.contextmanager
def in_float64(weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Widens the weights until the block ends, and any other float that meets a wide one."""
    with contextlib.ExitStack() as undo:
        for x in weights.values():
            undo.callback(setattr, x, "data", x.data)
            x.data = widened(x.data)
        undo.enter_context(_Widening())
        yield


def widened(value: Any) -> Any:
    """Returns a tensor of 16 or 32-bit floats in float64. Any other value passes."""
    narrow = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
    return value.double() if narrow else value


class _Widening(torch.overrides.TorchFunctionMode):
    """Reaches the weights that a function closes over, and what a model makes as it runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name.startswith(("__i", "__set")) or name.rstrip("_") + "_" == name
        if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in args):
            args = (*args[:writes], *map(widened, args[writes:]))
            kwargs = {key: x if key == "out" else widened(x) for key, x in kwargs.items()}
        return func(*args, **kwargs)


def _fits(ours: torch.Tensor | None, theirs: torch.Tensor) -> bool:
    return ours is not None and ours.shape == theirs.shape


def _equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Returns whether they are equal, but for the rounding of a narrower dtype."""
    return _fits(ours, theirs) and ours.equal(theirs.to(ours))
