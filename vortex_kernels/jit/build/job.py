"""One compile: the text that the compiler gets, its flags, and the keys that stand for them."""

from __future__ import annotations

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build import bindings, directives, toolchain
from vortex_kernels.jit.build.directives import Edit
from vortex_kernels.jit.build.source import TEMPLATE_ALIAS, Snapshot
from vortex_kernels.jit.constants import Constant, label, prelude

_NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "-Xptxas=-v",
    # Function-local statics would otherwise be shared between loaded specialisations.
    "-Xcompiler=-fvisibility=hidden,-fno-gnu-unique",
    # torch turns these operators off.
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_HALF2_OPERATORS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
)
# nvcc adds these to every command.
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Job:
    """Everything that decides what a binary holds."""

    name: str
    snapshot: Snapshot
    constants: Mapping[str, Constant]
    arch: str
    user_flags: tuple[str, ...]
    title: str | None = None  # for messages, in place of the name and the constants

    def __post_init__(self) -> None:
        prelude(self.constants)  # Refuses a bad name or value.
        for name in self.constants:
            if name not in self.snapshot.mentioned:
                raise UnsupportedInput(f"constant {name} was given, but the template never uses it")

    def __str__(self) -> str:
        return f"{self.title or f'{self.name}({label(self.constants)})'} for {self.arch}"

    @property
    def flags(self) -> list[str]:
        target = f"-gencode=arch={self.arch.replace('sm', 'compute')},code={self.arch}"
        return [target, *_NVCC_FLAGS, *self.user_flags]

    def unit(self, exact_bindings: str | None = None) -> str:
        """The translation unit: constants, the template, and a binding for each entry point."""
        marks, guessed = self._guess
        text = self._around(
            [*marks, *self._edits[0]], guessed if exact_bindings is None else exact_bindings
        )
        return directives.opening(self.constants) + text + directives.closing(self.constants)

    def headers(self) -> dict[str, str]:
        """The text of each, under the path that the compiler looks for."""
        pairs = zip(self.snapshot.headers.items(), self._edits[1:], strict=True)
        return {path: _edited(file.scan.text, edits) for (path, file), edits in pairs}

    def key(self) -> str:
        """Of the cache entry."""
        return _hash(self.code_key(), self.snapshot.prelude_digest, self.unit(), platform.machine())

    def code_key(self) -> str:
        """Of the user's code alone, whatever the loader's version and the CPU.

        The names of custom operators hold it, and exported programs hold those: it must not change.
        """
        added_flags = [os.environ.get(name, "") for name in _NVCC_VARIABLES]
        text, major = self._around(*self._guess), toolchain.cuda_major()
        return _hash(1, text, self.snapshot.digest, self.flags, added_flags, major)

    @cached_property
    def _guess(self) -> tuple[list[Edit], str]:
        return bindings.guess(self.snapshot.template.scan)

    @cached_property
    def _edits(self) -> list[list[Edit]]:
        """For the template, and then for each header."""
        files = [self.snapshot.template, *self.snapshot.headers.values()]
        pairs = zip(files, directives.edits(files, self.constants), strict=True)
        return [file.redirections + edits for file, edits in pairs]

    def _around(self, edits: Iterable[Edit], bound: str) -> str:
        body = _edited(self.snapshot.template.scan.text, edits)
        head = prelude(self.constants)
        return f'{head}#line 1 "{TEMPLATE_ALIAS}"\n{body}\n\n#line 1 "bindings"\n{bound}'


def _edited(text: str, edits: Iterable[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        old = text[start:end]
        # A comment that starts in a directive may end on a later line.
        opened = " /*" if old.rfind("/*") > old.rfind("*/") else ""
        text = text[:start] + new + "\n" * old.count("\n") + opened + text[end:]
    return text


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
