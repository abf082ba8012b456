"""Registers an extension's function as a torch operator, with a schema made from its signature."""

from __future__ import annotations

import ast
import re
import uuid
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build.job import digest
from vortex_kernels.torch_private import pytree

_Function = Callable[..., Any]
_PLAIN = {"Tensor": "Tensor", "bool": "bool", "str": "str", "None": "()"}
_PLAIN |= {"int": "int", "SupportsInt": "int", "float": "float", "SupportsFloat": "float"}

_defined: dict[str, Any] = {}


class CustomOp:
    """Called as the function is, with all its arguments by position. `op` is the operator."""

    def __init__(
        self,
        function: Any,
        types: str,
        fake: _Function | None,
        backward: _Function | None,
        mutates: tuple[int, ...],
    ) -> None:
        self._made_from = function, types, fake, backward, mutates
        schema = _schema(function.__name__, types, mutates)
        returns = not schema.endswith("-> ()")
        if not callable(fake) and (returns or fake is not None):
            raise UnsupportedInput(
                f"fake is {fake!r}; accepted: a function that takes the arguments of "
                f"{function.__name__}, and returns empty tensors like its results"
            )
        if backward is not None and (mutates or not callable(backward)):
            raise UnsupportedInput(
                f"backward is {backward!r}; accepted: a function, if nothing is mutated. "
                "Otherwise call the operator from a torch.autograd.Function."
            )
        # torch.compile's caches know an operator by its name, and would keep an old `backward`.
        identity = (
            uuid.uuid4().hex if backward else digest(function.key, function.__name__, mutates)
        )
        name = re.sub(r"\W+", "_", f"run_{function.__name__}_{identity[:16]}")
        if name not in _defined:
            _defined[name] = torch.library.custom_op(
                f"vortex_kernels::{name}",
                lambda *arguments: function(*arguments),
                mutates_args=[f"arg{at}" for at in mutates],
                schema=schema,
                tags=[torch.Tag.needs_exact_strides],
            )
        _defined[name].register_fake(fake or (lambda *arguments: None))
        if backward:
            _defined[name].register_autograd(_differentiate(backward), setup_context=_save)
        self.op = getattr(torch.ops.vortex_kernels, name).default

    def __call__(self, /, *arguments: Any) -> Any:
        return self.op(*arguments)

    def __repr__(self) -> str:
        return f"<custom op {self.op}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CustomOp, self._made_from

    def __deepcopy__(self, memo: object) -> CustomOp:
        return self


def types_in(name: str, docstring: str) -> str:
    """Returns the types in the signature that starts one of pybind11's docstrings."""

    def written(node: Any) -> str:
        if isinstance(node, ast.BinOp):  # A union, as in `Tensor | None`.
            return written(node.left) + "?" * (ast.unparse(node.right) == "None")
        if not isinstance(node, ast.Subscript):
            return _PLAIN[ast.unparse(node).rpartition(".")[2]]
        kind = ast.unparse(node.value).rpartition(".")[2].lower()
        if kind == "tuple":
            return f"({', '.join(map(written, getattr(node.slice, 'elts', [node.slice])))})"
        return written(node.slice) + {"optional": "?", "list": "[]", "sequence": "[]"}[kind]

    signature = docstring.partition("\n")[0].removeprefix(name)
    try:
        tree: Any = ast.parse(f"def f{signature}: pass").body[0]
        parameters = ", ".join(written(each.annotation) for each in tree.args.args)
        return f"({parameters}) -> {written(tree.returns)}"
    except (SyntaxError, KeyError, AttributeError):
        raise _no_schema(name, signature) from None


def _schema(name: str, types: str, mutates: tuple[int, ...]) -> str:
    taken, _, results = types.partition(" -> ")
    kinds = re.findall(r"[^(), ]+", taken)
    if "(" in taken[1:] or not re.fullmatch(r"\(?(Tensor(\[\])?(, )?)*\)?", results):
        raise _no_schema(name, types)
    tensors = [at for at, kind in enumerate(kinds) if kind.startswith("Tensor")]
    if not set(mutates) <= set(tensors) or (results == "()" and not mutates):
        raise UnsupportedInput(
            f"mutates is {list(mutates)}; accepted: those of the positions {tensors} that {name} "
            "writes. torch.compile removes a call that neither writes nor returns a tensor."
        )
    declared = (
        f"{kind.replace('Tensor', f'Tensor(a{at}!)') if at in mutates else kind} arg{at}"
        for at, kind in enumerate(kinds)
    )
    schema = f"({', '.join(declared)}) -> {results}".replace("int", "SymInt")
    return str(torch_private.parse_schema(f"f{schema}"))[1:]


def _no_schema(name: str, signature: str) -> UnsupportedInput:
    return UnsupportedInput(
        f"{name} has the signature {signature}; accepted for an operator: tensors, numbers, "
        "strings, and optionals and vectors of them, with results that are tensors"
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    leaves, ctx.layout = pytree.tree_flatten((output, *inputs))
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in leaves))
    ctx.others = [None if isinstance(x, torch.Tensor) else x for x in leaves]


def _differentiate(backward: _Function) -> _Function:
    def differentiate(ctx: Any, *grads: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = pytree.tree_unflatten([y if x is None else x for x, y in pairs], ctx.layout)
        found = backward(grads if isinstance(saved[0], tuple) else grads[0], *saved)
        return tuple(found) if isinstance(found, list) else found

    return differentiate
