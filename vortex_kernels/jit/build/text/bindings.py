"""The lines that export a template's entry points, and the table that Python calls them by.

Bindings must be written before the compiler runs, so the first are a guess from the plain text. The
compiler's own preprocessed text then shows the true entry points, and a wrong guess is built again.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TypedDict

from vortex_kernels.jit.build.text.directives import Edit
from vortex_kernels.jit.build.text.preprocessed import Preprocessed
from vortex_kernels.jit.build.text.scan import Definition, Scan

# The names of custom operators hold an index, so instances must not move those of other entries.
_FIRST_INSTANCE = 100_000


class EntryPoint(TypedDict):
    """`index` is the N of its `vortex_call_N`."""

    index: int
    is_kernel: bool
    parameter_names: list[str]


class Exports(TypedDict):
    """As a cache entry's manifest holds it. `left_out` says why a name is no entry point."""

    entry_points: dict[str, EntryPoint]
    left_out: dict[str, str]


def guess(scan: Scan) -> tuple[list[Edit], str]:
    """The bindings, and the marks in the template that tell them which branches were taken."""
    marks, lines = [], []
    for index, entry in enumerate(scan.likely_entry_points()):
        line = _binding(index, entry, entry.qualified_name)
        if scan.is_conditional(entry.offset):
            mark = f"\n#define VORTEX_DEFINED_{index}\n#line {scan.line_at(entry.offset)}\n"
            marks.append((entry.offset, entry.offset, mark))
            line = f"#ifdef VORTEX_DEFINED_{index}\n{line}#endif\n"
        lines.append(line)
    return marks, "".join(lines)


def guess_instances(scan: Scan, constants: Collection[str]) -> str:
    """The same for the kernels that are C++ templates."""
    found = [x for x in instances(scan, constants) if not scan.is_conditional(x.offset)]
    return exact(dict(enumerate(found, _FIRST_INSTANCE)))


def instances(scan: Scan, constants: Collection[str]) -> list[Definition]:
    """The template kernels whose parameters are constants, or else have defaults at the end.

    A kernel that a host entry point may launch is left to it, as it may choose other arguments.
    """
    if not constants or "template" not in scan.code:
        return []
    definitions, found = list(scan.definitions()), []
    has_host_entry = not all(each.is_kernel for each in definitions)
    counts = Counter(each.qualified_name for each in definitions if each.template_parameters)
    for each in definitions:
        parameters = each.template_parameters
        given = list(itertools.takewhile(constants.__contains__, parameters))
        rest = list(parameters)[len(given) :]
        fits = given and all(parameters[name] and name not in constants for name in rest)
        is_launched = has_host_entry and len(re.findall(rf"\b{each.name}\b", scan.code)) > 1
        if fits and not is_launched and counts[each.qualified_name] == 1:
            arguments = f"<{', '.join(given)}>"
            found.append(dataclasses.replace(each, obstacle=None, template_arguments=arguments))
    return found


def find(
    source: Preprocessed, template: Scan, constants: Collection[str]
) -> tuple[dict[int, Definition], dict[str, str]]:
    """The true entry points, under the index that each was guessed with; and what is left out."""
    guessed = template.likely_entry_points()
    indices = {_identity(guessed[i]): i for i in source.bound if i < len(guessed)}
    unused = itertools.count(len(guessed))
    definitions = list(source.scan.definitions())
    callable_ = [d for d in definitions if not d.obstacle and source.is_in_template(d.offset)]
    counts = Counter(each.qualified_name for each in callable_)
    found, left_out = {}, {}
    for each in definitions:
        if each not in callable_:
            left_out[each.name] = each.obstacle or "is defined in a header"
        elif counts[each.qualified_name] > 1:
            left_out[each.name] = "is overloaded"
        else:
            found[indices[_identity(each)] if _identity(each) in indices else next(unused)] = each
    filled = (x for x in instances(source.scan, constants) if source.is_in_template(x.offset))
    return found | dict(enumerate(filled, _FIRST_INSTANCE)), left_out


def exact(found: Mapping[int, Definition]) -> str:
    """Bindings that pick each function by its signature, so that a kernel may be named `exp`."""
    lines = []
    for index, entry in found.items():
        like, pointer = f"vortex_like_{index}", f"vortex_entry_{index}"
        if entry.template_arguments:
            lines.append(
                f"constexpr auto {pointer} = &{entry.qualified_name}{entry.template_arguments};\n"
            )
            lines.append(_binding(index, entry, pointer))
            continue
        lines += [f"namespace {name} {{\n" for name in entry.namespaces]
        result = "__global__ void" if entry.is_kernel else "cudaError_t"
        lines.append(f"{result} {like}({entry.parameters});\n")
        lines.append(f"constexpr decltype(&{like}) {pointer} = &{entry.name};\n")
        lines += ["}\n"] * len(entry.namespaces)
        lines.append(_binding(index, entry, entry.qualified_name[: -len(entry.name)] + pointer))
    return "".join(lines)


def exports(found: Mapping[int, Definition], left_out: Mapping[str, str]) -> Exports:
    """A name that several namespaces share is exported with its namespace, as in `a::scale`."""
    table: Exports = {"entry_points": {}, "left_out": dict(left_out)}
    for index, entry in found.items():
        namesakes = [other for other in found.values() if other.name == entry.name]
        name = entry.name if len(namesakes) == 1 else entry.qualified_name.removeprefix("::")
        table["entry_points"][name] = {
            "index": index,
            "is_kernel": entry.is_kernel,
            "parameter_names": entry.parameter_names,
        }
        if name != entry.name:
            table["left_out"][entry.name] = _ambiguous(namesakes)
    return table


def _ambiguous(namesakes: Sequence[Definition]) -> str:
    choices = (f"getattr(module, {each.qualified_name[2:]!r})" for each in namesakes)
    return f"is defined in several namespaces; use {' or '.join(choices)}"


def _identity(entry: Definition) -> tuple[str, bool]:
    return entry.qualified_name, entry.is_kernel


def _binding(index: int, entry: Definition, function: str) -> str:
    return f"VORTEX_BIND_{'KERNEL' if entry.is_kernel else 'HOST'}({index}, {function})\n"
