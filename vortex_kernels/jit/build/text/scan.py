"""Reads just enough C++ to find a file's directives, identifiers and function definitions.

Types are never parsed here. The compiler reports them (see vortex/bind.cuh).
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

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
_NAMED_INCLUDE = re.compile(r'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')
IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_STRUCTURE = re.compile(
    r"\bnamespace\b([\w\s:]*)\{|\bextern\s*\{|[{};]|\b(?:__global__|VORTEX_ENTRY)\b"
)
_NOT_A_NAME = {
    *("__attribute__", "__launch_bounds__", "__cluster_dims__", "__maxnreg__"),
    *("noexcept", "throw"),
}


@dataclass(frozen=True)
class Directive:
    """`#word rest`. `start` and `end` are the offsets of all of it, and `rest` ends at `end`."""

    word: str
    rest: str
    start: int
    end: int


@dataclass(frozen=True)
class Include:
    """One #include. `name` is None where a macro computes it."""

    name: str | None
    quoted: bool
    directive: Directive


@dataclass(frozen=True)
class Definition:
    """A `__global__` kernel or a `VORTEX_ENTRY` host function, with its body."""

    name: str
    namespaces: tuple[str, ...]  # outermost first, with "" for an unnamed one
    is_kernel: bool
    parameters: str  # as written
    offset: int
    obstacle: str | None  # why Python cannot call it
    template_head: str = ""  # from after `template <`, for a kernel outside any class
    template_arguments: str = ""  # such as `<T, N>`, for an instance of a template

    @property
    def qualified_name(self) -> str:
        return "::".join(["", *filter(None, self.namespaces), self.name])

    @property
    def parameter_names(self) -> list[str]:
        words = (
            IDENTIFIER.findall(part.split("=")[0]) for part in _flat(self.parameters).split(",")
        )
        return [w[-1] if len(w) > 1 else f"#{i + 1}" for i, w in enumerate(words)]

    @property
    def template_parameters(self) -> dict[str, bool]:
        """Whether each has a default."""
        parts = (each.partition("=") for each in _flat(self.template_head).split(">")[0].split(","))
        return {IDENTIFIER.findall(x)[-1]: bool(has) for x, has, _ in parts if IDENTIFIER.search(x)}


class Scan:
    """One file. `code` is its text with comments and literals blanked, so offsets still hold."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def code(self) -> str:
        return _COMMENT_OR_LITERAL.sub(_blank, self.text)

    @cached_property
    def directives(self) -> list[Directive]:
        return [Directive(x[1], x[2], *x.span()) for x in _DIRECTIVE.finditer(self.code)]

    @cached_property
    def identifiers(self) -> set[str]:
        return set(IDENTIFIER.findall(self.code))

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.text.encode("utf-8", "replace")).digest()

    def line_at(self, offset: int) -> int:
        return self.code.count("\n", 0, offset) + 1

    def statements(self) -> str:
        """`code`, with the directives blanked too."""
        return _DIRECTIVE.sub(_blank, self.code)

    def includes(self) -> Iterator[Include]:
        for directive in self.directives:
            if directive.word == "include":
                rest = self.text[directive.end - len(directive.rest) : directive.end]
                pattern = r'(?:\s|/\*.*?\*/)*(?:"([^"]+)"|<([^>]+)>)'
                match = re.match(pattern, rest.replace("\\\n", ""))
                name = match[1] or match[2] if match else None
                yield Include(name, bool(match and match[1]), directive)

    def likely_includes(self) -> Iterator[Include]:
        """Yields those that name their header, and any in comments. It is many times as quick."""
        end = self.text.find("\n", self.text.rfind("include")) % (len(self.text) + 1)
        for match in _NAMED_INCLUDE.finditer(self.text, 0, end):
            yield Include(match[2], match[1] == '"', Directive("include", "", *match.span()))

    def definitions(self) -> Iterator[Definition]:
        code = self.statements()
        scopes: list[re.Match[str]] = []  # what opened each brace
        statement_start = 0
        for token in _STRUCTURE.finditer(code):
            if token[0] not in ("__global__", "VORTEX_ENTRY"):
                statement_start = token.end()
                if token[0] == "}":
                    del scopes[-1:]
                elif token[0] != ";":
                    scopes.append(token)
            elif signature := _signature(code, token.end()):
                *owners, name = "".join(signature[0].split()).split("::")
                opened = ["".join(scope[1].split()) for scope in scopes if scope[1] is not None]
                head = re.search(
                    r"(?s)\btemplate\b\s*<?(.*)", code[statement_start : token.start()]
                )
                obstacle = None
                if any(scope[0] == "{" for scope in scopes):
                    head, obstacle = None, "is defined inside a class"
                elif head:
                    obstacle = (
                        "is a C++ template; give a constant for each of a kernel's template "
                        "parameters, or launch it from a VORTEX_ENTRY function"
                    )
                yield Definition(
                    name,
                    (*opened, *owners),
                    token[0] == "__global__",
                    self.text[signature[1]],
                    token.start(),
                    obstacle,
                    head[1] if head and token[0] == "__global__" else "",
                )

    def likely_entry_points(self) -> list[Definition]:
        """A guess, for text that has not been preprocessed.

        Branches of an #if may each define a name, as only one of them reaches the compiler.
        """
        found = [definition for definition in self.definitions() if not definition.obstacle]
        always = Counter(each.name for each in found if not self.is_conditional(each.offset))
        return [d for d in found if always[d.name] == (0 if self.is_conditional(d.offset) else 1)]

    def is_conditional(self, offset: int) -> bool:
        before = [directive.word for directive in self.directives if directive.start < offset]
        return sum(word.startswith("if") for word in before) > before.count("endif")


def _flat(text: str) -> str:
    """Without whatever stands in brackets."""
    previous = None
    while previous != text:
        previous, text = text, re.sub(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}", " ", text)
    return text


def _blank(match: re.Match[str]) -> str:
    return "\n".join(" " * len(line) for line in match[0].split("\n"))


def _signature(code: str, start: int) -> tuple[str, slice] | None:
    """The name and the parameters of the function whose body opens next, if one does."""
    depth, opened, last = 0, start, None
    for at in range(start, len(code)):
        char = code[at]
        if char == "(":
            opened = at if depth == 0 else opened
            depth += 1
        elif char == ")":
            depth -= 1
            name = depth == 0 and re.search(r"((?:\w+::)*\w+)(?:\s*<.*>)?\s*$", code[start:opened])
            if name and name[1] not in _NOT_A_NAME:
                last = name[1], slice(opened + 1, at)
        elif depth == 0 and char in "{;":
            return last if char == "{" else None
    return None
