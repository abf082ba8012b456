"""Registers the operators in an extension's `TORCH_LIBRARY` blocks.

torch ends the process when C++ defines an operator twice. Here an edited lean extension gives its
operators their new code, and any other clash is an exception.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private
from vortex_kernels.errors import CompileError
from vortex_kernels.jit.extension.function import Native, Parameters

_CATCH_ALL = "CompositeImplicitAutograd"
# A kernel for any other key would be given tensors with no memory, or need the dispatcher's state.
_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd", _CATCH_ALL)
_ADVICE = "Restart Python, or give the library another name."


class Block(NamedTuple):
    """One use of a macro in lean/bindings.cuh."""

    kind: str
    name: str
    key: str
    records: list[Any]


class NeedsTorchsHeaders(Exception):
    """Names what a lean binary asks for, but only torch's own headers would get right."""


_libraries: dict[tuple[str, str], torch.library.Library] = {}  # Under extension and namespace.
_schemas: dict[tuple[str, str], str] = {}  # Under extension and operator.
_kernels: dict[tuple[str, str, str], Callable[..., Any] | None] = {}  # The same, and the key.
_fragments: set[tuple[str, str]] = set()  # Those that extensions with torch's headers have had.


def register(extension: str, blocks: Sequence[Block]) -> None:
    """Registers all that a lean extension defines, after checking all of it."""
    schemas, kernels = {}, {}
    for block in blocks:
        for verb, text, kernel, key in block.records:
            native = kernel and Native(*kernel)
            name = f"{block.name}::{text.partition('(')[0].strip().rpartition('::')[2]}"
            if verb == "def":
                schemas[name] = _schema(name, text, native)
            if native:
                kernels[name, key or block.key or _CATCH_ALL] = native
    for (name, key), native in kernels.items():
        if key not in _KEYS or "~" in native.types or name not in schemas:
            raise NeedsTorchsHeaders(f"the {key} kernel of {name}")
        if _types_in(schemas[name]) != _types_in(_schema(name, name, native)):
            raise NeedsTorchsHeaders(f"the types of {name}")
    for name, schema in schemas.items():
        if _schemas.get((extension, name), schema) != schema:
            raise CompileError(f"{name} was loaded with another schema before. {_ADVICE}")
    try:
        for block in sorted(blocks, key=lambda block: block.kind):  # "DEF" comes first.
            if (extension, block.name) not in _libraries:
                kind = "DEF" if block.kind == "DEF" else "FRAGMENT"
                _libraries[extension, block.name] = torch.library.Library(block.name, kind)
        for name, schema in schemas.items():
            if (extension, name) not in _schemas:
                _library_of(extension, name).define(schema)
                _schemas[extension, name] = schema
    except RuntimeError as error:
        raise CompileError(f"could not load {extension}. {_ADVICE} torch says: {error}") from None
    _kernels.update({each: None for each in _kernels if each[0] == extension})
    for (name, key), native in kernels.items():
        if (place := (extension, name, key)) not in _kernels:
            _library_of(extension, name).impl(name, _kernel(place, schemas[name]), key)
        _kernels[place] = native.call


def refuse_a_clash(extension: str, library: Path) -> None:
    """Raises if loading a binary with torch's own macros would end the process."""
    symbols = re.findall(rb"TORCH_LIBRARY(_FRAGMENT)?_init_(\w+?)RN5torch7L", library.read_bytes())
    for is_fragment, found in set(symbols):
        space = found.decode().rpartition("_")[0] if is_fragment else found.decode()
        is_taken = (extension, space) in _fragments or (extension, space) in _libraries
        try:
            torch.library.Library(space, "FRAGMENT" if is_fragment else "DEF")
        except RuntimeError:
            is_taken = True
        if is_taken:
            raise CompileError(f"the operators of {space} have been loaded before. {_ADVICE}")
    _fragments.update((extension, x.decode().rpartition("_")[0]) for is_one, x in symbols if is_one)


def _library_of(extension: str, operator: str) -> torch.library.Library:
    return _libraries[extension, operator.partition("::")[0]]


def _schema(name: str, text: str, native: Native | None) -> str:
    """Returns the schema in the text, or else the one that torch infers from a function."""
    if "(" in text or not native:
        return text
    taken, _, results = native.types.replace("~", "").partition(" -> ")
    kinds = re.findall(r"[^(), ]+", taken), re.findall(r"[^(), ]+", results)
    named = (", ".join(f"{kind} _{at}" for at, kind in enumerate(each)) for each in kinds)
    return "{}({}) -> ({})".format(name, *named)


def _types_in(schema: str) -> list[list[str]]:
    parsed = torch_private.parse_schema(schema)
    return [[str(x.type) for x in each] for each in (parsed.arguments, parsed.returns)]


def _kernel(place: tuple[str, str, str], schema: str) -> Callable[..., Any]:
    """Returns what the dispatcher calls. That leaves out arguments which have their defaults."""
    declared = torch_private.parse_schema(schema).arguments
    defaults = {x.name: x.default_value for x in declared if x.has_default_value()}
    parameters, count = Parameters([x.name for x in declared], defaults), len(declared)

    def kernel(*arguments: Any, **named: Any) -> Any:
        if not (call := _kernels[place]):
            raise NotImplementedError(f"{place[1]} has no {place[2]} kernel since its last edit")
        is_whole = len(arguments) == count
        return call(*arguments if is_whole else parameters.bind(place[1], arguments, named))

    return kernel
