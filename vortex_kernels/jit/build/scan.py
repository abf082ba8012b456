"""Reads just enough C++ to find a source's includes, identifiers and entry points.

Types are never parsed here. The compiler reports them (see vortex/bind.cuh).
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

# Each branch opens with a plain character, which lets the regex engine skip ahead to it.
_COMMENT_OR_LITERAL = re.compile(
    r"//[^\n\\]*(?:\\.[^\n\\]*)*"
    r"|/\*.*?\*/"
    r'|R"([^\s()\\]*)\(.*?\)\1"'
    r'|"(?:\\.|[^"\\\n])*"'
    r"|'(?<![0-9a-fA-F]')(?:\\.|[^'\\\n])*'",  # but not the separator in 1'000
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:\\\n|[^\n])*)", re.MULTILINE)
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_STRUCTURE = re.compile(
    r"\bnamespace\b([\w\s:]*)\{|(\bextern\s*\{)|[{};]|\b(?:__global__|VORTEX_ENTRY)\b"
)
_NOT_A_NAME = {"__attribute__", "__launch_bounds__", "__cluster_dims__", "__maxnreg__", "noexcept"}


@dataclass(frozen=True)
class Include:
    """One #include. `name` is None where a macro computes it."""

    name: str | None
    quoted: bool
    line: int


@dataclass(frozen=True)
class EntryPoint:
    """A `__global__` kernel or a `VORTEX_ENTRY` host function, as written in a template."""

    name: str
    qualified_name: str
    is_kernel: bool
    parameter_names: tuple[str, ...]
    offset: int
    conditional: bool


class Scan:
    """One file's text, with comments and literals blanked so that offsets and lines still hold."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._code = _COMMENT_OR_LITERAL.sub(_blank, text)
        self._directives = list(_DIRECTIVE.finditer(self._code))

    def identifiers(self) -> set[str]:
        return set(_IDENTIFIER.findall(self._code))

    def preprocessor_conditions(self) -> set[str]:
        """Identifiers that an #if, #ifdef or the like tests."""
        tests = (d[2] for d in self._directives if d[1].startswith(("if", "elif")))
        return set(_IDENTIFIER.findall(" ".join(tests)))

    def includes(self) -> list[Include]:
        found = []
        for directive in self._directives:
            if directive[1] != "include":
                continue
            rest = self._text[directive.start(2) : directive.end(2)].replace("\\\n", "")
            match = re.match(r'(?:\s|/\*.*?\*/)*(?:"([^"]+)"|<([^>]+)>)', rest)
            name = match[1] or match[2] if match else None
            line = self._code.count("\n", 0, directive.start()) + 1
            found.append(Include(name, quoted=bool(match and match[1]), line=line))
        return found

    def entry_points(self) -> list[EntryPoint]:
        """Definitions that one name identifies: C++ templates and overloads are left alone."""
        code = _DIRECTIVE.sub(_blank, self._code)
        scopes: list[str | None] = []  # None for a function or class, "" for an unnamed scope
        found = []
        statement_start = 0
        for token in _STRUCTURE.finditer(code):
            if token[0] in ("__global__", "VORTEX_ENTRY"):
                templated = re.search(r"\btemplate\b", code[statement_start : token.start()])
                definition = _definition(code, token.end())
                if definition and not templated and None not in scopes:
                    name, parameters = definition
                    qualified = "::".join(["", *filter(None, scopes), name])
                    is_kernel = token[0] == "__global__"
                    at = token.start()
                    found.append(
                        EntryPoint(name, qualified, is_kernel, parameters, at, self._under_if(at))
                    )
                continue
            statement_start = token.end()
            if token[0] == "}":
                del scopes[-1:]
            elif token[0] == "{":
                scopes.append(None)
            elif token[0] != ";":
                scopes.append("".join((token[1] or "").split()))
        # Branches of an #if may each define the name; only one of them reaches the compiler.
        always = Counter(entry.name for entry in found if not entry.conditional)
        return [e for e in found if always[e.name] == (0 if e.conditional else 1)]

    def _under_if(self, offset: int) -> bool:
        before = [d[1] for d in self._directives if d.start() < offset]
        return sum(word.startswith("if") for word in before) > before.count("endif")


def _blank(match: re.Match[str]) -> str:
    return "\n".join(" " * len(line) for line in match[0].split("\n"))


def _definition(code: str, start: int) -> tuple[str, tuple[str, ...]] | None:
    """The name and parameter names of the function whose body opens next, if one does."""
    depth, opened, last = 0, start, None
    for at in range(start, len(code)):
        char = code[at]
        if char == "(":
            opened = at if depth == 0 else opened
            depth += 1
        elif char == ")":
            depth -= 1
            name = re.search(r"(\w+)\s*$", code[start:opened]) if depth == 0 else None
            if name and name[1] not in _NOT_A_NAME:
                last = name[1], _parameter_names(code[opened + 1 : at])
        elif depth == 0 and char in "{;":
            return last if char == "{" else None
    return None


def _parameter_names(parameters: str) -> tuple[str, ...]:
    previous = None
    while previous != parameters:
        previous = parameters
        parameters = re.sub(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", " ", parameters)
    words = (_IDENTIFIER.findall(part.split("=")[0]) for part in parameters.split(","))
    return tuple(w[-1] if len(w) > 1 else f"#{i + 1}" for i, w in enumerate(words))
