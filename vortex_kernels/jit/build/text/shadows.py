"""Finds declarations that would stand in the place of a given constant.

One that brings a value of its own is an error. A parameter or a field gets its value from other
code, as in `template <typename T>`, so it is an error only if nothing is left to use the constant.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

import torch

from vortex_kernels.jit.build.text.preprocessed import Preprocessed
from vortex_kernels.jit.constants import Constant, spelling

_TOKEN = re.compile(r"[\w.]*\d[\w.']*[eEpP][+-]\d\w*|\d[\w.']*|\w+|::|->|[=!<>]=|&&|\S")
# After one of these words, a name is being used. After any other, it is being declared.
_BEFORE_A_USE = {
    *("return", "case", "else", "do", "sizeof", "throw", "new", "operator", "using", "typedef"),
    *("and", "or", "not", "xor", "bitand", "bitor", "compl", "not_eq", "requires"),
}
_BUILT_IN_TYPE = re.compile(r"bool|char|short|int|long|(un)?signed|float|double|auto|void|\w+_t")


def errors(
    source: Preprocessed, constants: Mapping[str, Constant], filled: Collection[str]
) -> Iterator[str]:
    """One line for each, in the compiler's form. `filled` are used as template arguments."""
    code = source.scan.statements()
    tokens = [*_TOKEN.findall(code), *";;;;"]  # The padding serves both ends.
    mentions = [at for at, token in enumerate(tokens) if token in constants]
    for name, value in constants.items():
        if (at := _hiding(tokens, mentions, name, value, name in filled)) is not None:
            offset = list(_TOKEN.finditer(code))[at].start()
            yield (
                f"{source.place(offset)}: error: constant {name} was given as "
                f"{value}, and this declaration would hide it. Rename one of them, or put a "
                f"default under #ifndef {name}"
            )


def _hiding(
    tokens: list[str], mentions: list[int], name: str, value: Constant, is_filled: bool
) -> int | None:
    """The position of a declaration that is an error."""
    is_type = isinstance(value, torch.dtype)
    parameter, hidden_until, used = None, -1, is_filled
    for at in (at for at in mentions if tokens[at] == name):
        before, after = tokens[at - 1], tokens[at + 1]
        if before in (".", "->") or (before == "::" and _is_owner(tokens[at - 2])):
            continue
        if is_filled and _is_in_a_kernels_head(tokens, at):
            continue
        if after == "=" and before != "::":
            given = "".join(tokens[at + 2 : at + 5])
            if not re.match(rf"({re.escape(spelling(value))}|::{name})[;,>)]", given):
                return at
            used = True
        elif _is_own_declaration(tokens, at, is_type):
            return at
        elif _follows_a_type(tokens, at, is_type):
            parameter = at if parameter is None else parameter
            hidden_until = max(hidden_until, _end_of_scope(tokens, at))
        else:
            used = used or at > hidden_until or before == "::"
    return None if used else parameter


def _is_in_a_kernels_head(tokens: list[str], at: int) -> bool:
    ends = (tokens[i] for i in range(at, len(tokens)) if tokens[i] in ("__global__", "{", ";"))
    return "template" in _statement_before(tokens, at) and next(ends) == "__global__"


def _is_owner(token: str) -> bool:
    return (token.isidentifier() and token not in _BEFORE_A_USE) or token == ">"


def _is_own_declaration(tokens: list[str], at: int, is_type: bool) -> bool:
    """A type, an enumerator, a structured binding, or a variable that is given a value."""
    before, after = tokens[at - 1], tokens[at + 1]
    if before in ("struct", "class", "union", "enum", "namespace") and after in "{:;":
        return True
    if after == ";" and "typedef" in _statement_before(tokens, at):
        return True
    if after in "{([" and _follows_a_type(tokens, at, is_type):
        return True
    if before not in "{[," or after not in "}],":
        return False
    opened = _enclosing(tokens, at)
    if tokens[opened] == "[":
        return "auto" in tokens[opened - 2 : opened] and not tokens[opened - 1][0].isupper()
    head = _statement_before(tokens, opened)
    return tokens[opened] == "{" and "enum" in head and not {"class", "struct"} & set(head)


def _follows_a_type(tokens: list[str], at: int, is_type: bool) -> bool:
    while tokens[at - 1] in ("*", "&", "&&", "const", "__restrict__"):
        at, is_type = at - 1, True  # Only a built-in type tells `int* N` from `rows * N`.
    before = tokens[at - 1]
    if is_type:
        return before in ("typename", "class") or (
            bool(_BUILT_IN_TYPE.fullmatch(before)) and not before.endswith("_t")
        )
    return before.isidentifier() and before not in _BEFORE_A_USE


def _statement_before(tokens: list[str], at: int) -> list[str]:
    start = at
    while tokens[start - 1] not in ";{}":
        start -= 1
    return tokens[start:at]


def _enclosing(tokens: list[str], at: int) -> int:
    """The position of the innermost bracket that is open there."""
    depth = 0
    while depth >= 0 and at > 0:
        at -= 1
        depth += (tokens[at] in ")]}") - (tokens[at] in "([{")
    return at


def _end_of_scope(tokens: list[str], at: int) -> int:
    """A field lasts to the end of its class, and a parameter to the end of its declaration."""
    is_field, depth = tokens[at + 1] == ";", 0
    for end in range(at, len(tokens)):
        depth += (tokens[end] == "{") - (tokens[end] == "}")
        if depth < 0 or (depth == 0 and tokens[end] in ";}" and not is_field):
            break
    return end
