"""The `%%cuda` cell of IPython and Jupyter."""

from __future__ import annotations

import functools
import keyword
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import Module, Template
from vortex_kernels.jit.build.job import FOR_THE_LINKER
from vortex_kernels.jit.build.text.scan import Scan
from vortex_kernels.jit.constants import Constant, from_text
from vortex_kernels.jit.extension import load_inline

_USAGE = "%%cuda NAME [CONSTANT=VALUE ...] [-I FOLDER] [nvcc flags]"
_USES_TORCH = re.compile(r"\b(torch|at)::Tensor\b|<torch/")
_NOT_EXPORTED = re.compile(r"\b(__global__|__device__|static|inline|template|operator)\b")


class _Brief(Exception):
    """IPython shows these lines in place of a traceback, which would only lead into the loader."""

    def _render_traceback_(self) -> list[str]:
        return f"{type(self).__bases__[-1].__name__}: {self}".splitlines()


class CellCompileError(_Brief, CompileError):
    pass


class CellInputError(_Brief, UnsupportedInput):
    pass


def register(shell: Any) -> None:
    from IPython.core.magic import no_var_expand

    @no_var_expand
    def cuda(line: str, cell: str) -> Module | ModuleType:
        """%%cuda NAME [CONSTANT=VALUE ...] [-I FOLDER] [nvcc flags]

        Compiles the cell, and assigns the module to NAME. NAME.template gives other constants.
        A VALUE is a number, true, false, a dtype such as bfloat16, or one of your variables.
        A cell with functions of torch::Tensor goes to load_inline, and takes no constants.
        """
        try:
            return _run_cell(line, cell, shell.user_ns)
        except CompileError as error:
            raise CellCompileError(str(error), error.log) from None
        except UnsupportedInput as error:
            raise CellInputError(str(error)) from None

    shell.register_magic_function(cuda, "cell")


def _run_cell(line: str, cell: str, namespace: dict[str, Any]) -> Module | ModuleType:
    try:
        name, *rest = shlex.split(line)
    except ValueError:
        raise UnsupportedInput(f"the first line is {line!r}; accepted: {_USAGE}") from None
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UnsupportedInput(f"{name!r} cannot name a variable; accepted: {_USAGE}")
    constants: dict[str, Constant] = {}
    folders, flags = [], []
    words = iter(rest)
    for word in words:
        constant, _, text = word.partition("=")
        if word.startswith("-I"):
            folders.append(word[2:] or next(words, "-I"))
        elif word.startswith("-"):
            flags.append(word)
        elif not constant.isupper() or not text or constant in constants:
            raise UnsupportedInput(
                f"the first line holds {word!r}; accepted: {_USAGE}, with each constant once and "
                "in UPPER_CASE"
            )
        else:
            constants[constant] = (
                namespace[text] if text in namespace else from_text(constant, text)
            )
    # The empty line stands for the first, so that the compiler counts as the editor does.
    source, label = f"\n{cell}", name[:64] if name.isascii() else "cell"
    if not _USES_TORCH.search((scan := Scan(source)).code):
        template = _template(source, label, tuple(folders), tuple(flags), Path.cwd())
        namespace[name] = template.specialize(device=None, **constants)
    elif constants:
        raise UnsupportedInput(
            f"a cell of torch::Tensor functions takes no constants; write -D{min(constants)}=VALUE"
        )
    else:
        namespace[name] = _extension(scan, label, folders, flags)
    return namespace[name]


def _extension(scan: Scan, name: str, folders: Sequence[str], flags: Sequence[str]) -> ModuleType:
    has_bindings = "PYBIND11_MODULE" in scan.code
    declarations = {} if has_bindings else dict(_tensor_functions(scan))
    if not declarations and not has_bindings:
        raise UnsupportedInput(
            "the cell has no function to call; accepted: one that takes or returns a Tensor, is "
            "in no namespace, and is not static, inline or a template"
        )
    return load_inline(
        name,
        "".join(f"{each};\n" for each in ["using torch::Tensor", *declarations.values()]),
        scan.text,
        functions=list(declarations) or None,
        extra_cuda_cflags=[shlex.quote(x) for x in flags if not FOR_THE_LINKER.match(x)],
        extra_ldflags=[shlex.quote(flag) for flag in flags if FOR_THE_LINKER.match(flag)],
        extra_include_paths=folders,
    )


def _tensor_functions(scan: Scan) -> Iterator[tuple[str, str]]:
    """The name and the declaration of each host function that Python should see."""
    code, depth, start = scan.statements(), 0, 0
    for mark in re.finditer(r"[(){};]", code):
        head = code[start : mark.start()]
        if mark[0] == "{" and depth == 0 and "Tensor" in head and not _NOT_EXPORTED.search(head):
            name = re.search(r"(?<![\w:])(\w+)\s*\(", head)
            if name:
                yield name[1], scan.text[mark.start() - len(head.lstrip()) : mark.start()]
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if depth == 0 and mark[0] in "};":
            start = mark.end()


@functools.lru_cache(maxsize=256)
def _template(
    source: str, name: str, folders: tuple[str, ...], flags: tuple[str, ...], cwd: Path
) -> Template:
    """`cwd` only keys the memo: includes are looked up from there."""
    return Template(source, name, include_dirs=folders, flags=flags)
