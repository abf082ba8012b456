"""Reads the flags of an extension, which torch would paste into a shell command."""

from __future__ import annotations

import hashlib
import re
import shlex
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.build import libraries, toolchain

# nvcc passes its arguments through a shell of its own, so no quoting keeps others whole.
_PLAIN = re.compile(r"[\w@%+=:,./\[\]-]+", re.ASCII)
_ARCH = re.compile(rf"{toolchain.TARGET_OPTION}(=|$)")
_VALUED = re.compile(
    r"(-I|-isystem|--include-path|-include|--pre-include|-D|-L|-l(?!ineinfo))=?(.*)", re.DOTALL
)
# These read a file that would not be watched for edits.
_UNWATCHED = re.compile(r"(^|[=,])(--?(include|imacros|pre-include|options-file|optf)($|[=,])|@)")


@dataclass
class CompileFlags:
    """`words` are ready for the shell. `opening` is source text, for macros and includes."""

    words: list[str] = field(default_factory=list)
    opening: str = ""
    include_dirs: list[Path] = field(default_factory=list)

    @property
    def names_an_arch(self) -> bool:
        return any(map(_ARCH.match, self.words))


@dataclass
class LinkFlags:
    """`digests` are those of the object files and archives, whose code ends up in the binary."""

    words: list[str] = field(default_factory=list)
    nvidia: set[str] = field(default_factory=set)
    digests: list[str] = field(default_factory=list)


def strings(argument: str, given: object) -> list[str]:
    if given is None:
        return []
    if not isinstance(given, list | tuple) or not all(isinstance(x, str | Path) for x in given):
        raise UnsupportedInput(f"{argument} is {given!r}; accepted: a list of strings")
    return list(map(str, given))


def for_compiler(argument: str, given: object, start: Path) -> CompileFlags:
    """Returns a compiler's flags. Relative paths begin at `start`."""
    flags = CompileFlags()
    for option, value in _options(argument, given):
        word = option + value
        if option in ("-I", "-isystem", "--include-path"):
            flags.include_dirs.append(start / value)
        elif option in ("-include", "--pre-include") and '"' not in value:
            flags.opening += f'#include "{value}"\n'
        elif option == "-D" and (not _PLAIN.fullmatch(value) or "," in value):
            name, has_text, text = value.partition("=")
            flags.opening += f"#define {name} {text if has_text else 1}\n"
        elif _UNWATCHED.search(word):
            raise UnsupportedInput(
                f"{argument} holds {word!r}, which reads a file whose edits would go unnoticed; "
                "write an #include in the source, or the flags in the list"
            )
        elif argument == "extra_cuda_cflags":
            flags.words.append(_for_nvcc(word))
        else:
            flags.words.append(_quoted(word))
    return flags


def for_linker(given: object, start: Path) -> LinkFlags:
    flags, folders, files = LinkFlags(), [], []
    options = list(_options("extra_ldflags", given))
    for option, value in options:
        if option == "-L":
            value = str(start / value)
            folders.append(Path(value))
        elif not option and not value.startswith("-") and (start / value).is_file():
            value = str(start / value)
            files += [Path(value)] if value.endswith((".o", ".a")) else []
        elif option == "-l" and value in libraries.NAMES:
            flags.nvidia.add(value)
        flags.words.append(_quoted(option + value))
    names = [value for option, value in options if option == "-l"]
    files += [folder / f"lib{name}.a" for name in names for folder in folders]
    flags.digests = [hashlib.sha256(x.read_bytes()).hexdigest() for x in files if x.is_file()]
    return flags


def watched(folders: Sequence[Path]) -> tuple[Path, ...]:
    """Returns the user's folders of headers, and pip's CUTLASS unless they have their own.

    A build brings torch's, Python's and the toolkit's, in its own versions.
    """
    if not any((folder / "cutlass/cutlass.h").exists() for folder in folders):
        folders = [*folders, *libraries.cutlass_folders()]
    brought = (Path(torch.__file__).parent, Path(sysconfig.get_path("include")))
    return tuple(
        folder
        for folder in dict.fromkeys(folder.resolve() for folder in folders)
        if folder.is_dir()
        and not (folder / "cuda_runtime.h").exists()
        and not (folder / "stdlib.h").exists()
        and not any(folder.is_relative_to(each.resolve()) for each in brought)
    )


def _options(argument: str, given: object) -> Iterator[tuple[str, str]]:
    """Each option with its value, or else "" with the word."""
    line = " ".join(strings(argument, given))
    try:
        words = iter(shlex.split(line))
    except ValueError as error:
        raise UnsupportedInput(f"{argument} is {given!r}: {str(error).lower()}") from None
    for word in filter(None, words):
        if re.search(r"[\n\r\0]", word):
            raise UnsupportedInput(f"{argument} holds {word!r}; accepted: one line of text")
        match = _VALUED.fullmatch(word)
        yield (match[1], match[2] or next(words, "")) if match else ("", word)


def _for_nvcc(word: str) -> str:
    # A list such as that of `-Xcompiler "-O3 -fPIC"` may as well have commas.
    if not _PLAIN.fullmatch(joined := ",".join(word.split())):
        raise UnsupportedInput(
            f"extra_cuda_cflags holds {word!r}; accepted: letters, digits and the characters "
            "_@%+=:,./[]- in all but -D and -I"
        )
    return _quoted(joined)


def _quoted(word: str) -> str:
    return shlex.quote(word).replace("$", "$$")  # for the shell, and then for ninja
