"""Lets the preprocessor see a template's constants, and keeps it from changing them.

A constant is a C++ declaration, and also a macro that stands for its own name. So `#ifndef` sees
it, and a system header that uses the name for a parameter is not disturbed. Its value is written
into the conditions that read it, and into the macros that those use. No edit moves a line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build.source import File
from vortex_kernels.jit.build.text.scan import IDENTIFIER, Directive
from vortex_kernels.jit.constants import Constant, spelling

_DEFINED = re.compile(r"\bdefined\s*\(?\s*(\w+)")
_MACRO = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?")

Edit = tuple[int, int, str]  # Replaces the text between two offsets.


def opening(constants: Mapping[str, Constant]) -> str:
    """Stands before the constants' declarations."""
    return "".join(
        f"#ifdef {name}\n#error constant {name} is already a macro, of the flags or of the "
        f"toolkit\n#endif\n#define {name} {name}\n"
        for name in sorted(constants)
    )


def closing(constants: Mapping[str, Constant]) -> str:
    """Stands last, for the headers that are not edited here, such as the toolkit's."""
    checks = (f'VORTEX_CHECK_UNCHANGED({name}, "{name}")\n' for name in sorted(constants))
    return f'#line 1 "constants"\n{"".join(checks)}'


def edits(files: Sequence[File], constants: Mapping[str, Constant]) -> list[list[Edit]]:
    """For each file."""
    evaluated = _evaluated_names(files)
    return [
        [edit for each in file.scan.directives for edit in _edits(file, each, evaluated, constants)]
        for file in files
    ]


def _edits(
    file: File, directive: Directive, evaluated: set[str], constants: Mapping[str, Constant]
) -> Iterator[Edit]:
    macro = _MACRO.match(directive.rest)
    name = macro[1] if macro else ""
    if macro and directive.word in ("define", "undef") and name in constants:
        if directive.rest[macro.end() :].strip() == spelling(constants[name]):
            text = ""
        else:
            text = (
                f"#error constant {name} was given as {constants[name]}, and this line would "
                f"change it. Put a default under #ifndef {name}"
            )
        yield directive.start, directive.end, text
    elif directive.word.startswith(("if", "elif")) or name in evaluated:
        _refuse_existence_tests(file, directive, constants)
        for read in _reads(directive):
            if read[0] not in constants:
                continue
            if not isinstance(value := constants[read[0]], int):
                raise UnsupportedInput(
                    f"{file.place(directive.start)}: the preprocessor reads constant {read[0]}, "
                    f"which is {value}; accepted there: an int or a bool. Use `if constexpr`."
                )
            start = directive.end - len(directive.rest)
            yield start + read.start(), start + read.end(), f"({spelling(value)})"


def _reads(directive: Directive) -> list[re.Match[str]]:
    """The names whose values a condition or a macro's body reads."""
    start, parameters = 0, []
    if directive.word == "define" and (macro := _MACRO.match(directive.rest)):
        start, parameters = macro.end(), IDENTIFIER.findall(macro[2] or "")
    elif directive.word not in ("if", "elif"):
        return []
    text = _DEFINED.sub(lambda test: " " * len(test[0]), directive.rest)
    return [name for name in IDENTIFIER.finditer(text, start) if name[0] not in parameters]


def _evaluated_names(files: Sequence[File]) -> set[str]:
    """The names that conditions read, directly or through macros."""
    bodies: dict[str, set[str]] = {}  # The names in each macro, and under "" in all conditions.
    for file in files:
        for directive in file.scan.directives:
            macro = _MACRO.match(directive.rest) if directive.word == "define" else None
            names = bodies.setdefault(macro[1] if macro else "", set())
            names.update(read[0] for read in _reads(directive))
    found: set[str] = set()
    new = bodies.get("", set())
    while new:
        found |= new
        new = {name for macro in new for name in bodies.get(macro, ())} - found
    return found


def _refuse_existence_tests(
    file: File, directive: Directive, constants: Mapping[str, Constant]
) -> None:
    """`#ifdef FAST` would take `FAST=False` for true. A default's `#ifndef` is let through."""
    by_word = directive.word.endswith("def") and directive.word != "undef"
    tested = set((IDENTIFIER if by_word else _DEFINED).findall(directive.rest))
    for name in tested - {read[0] for read in _reads(directive)}:
        if constants.get(name) is not False:
            continue
        negated = directive.word.endswith("ndef") or "!" in directive.rest
        next_line = file.scan.code[directive.end :].lstrip().partition("\n")[0]
        if not (negated and (name in IDENTIFIER.findall(next_line) or "#error" in next_line)):
            raise UnsupportedInput(
                f"{file.place(directive.start)}: this asks whether {name} is defined, and a "
                f"constant is, even when it is False. Write `#if {name}`."
            )


def edited(text: str, edits: Iterable[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        old = text[start:end]
        # A comment that starts in a directive may end on a later line.
        opened = " /*" if old.rfind("/*") > old.rfind("*/") else ""
        text = text[:start] + new + "\n" * old.count("\n") + opened + text[end:]
    return text
