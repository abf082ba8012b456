"""The `%%cuda` cell of IPython and Jupyter."""

from __future__ import annotations

import functools
import keyword
import shlex
from pathlib import Path
from typing import Any

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.jit import Module, Template
from vortex_kernels.jit.constants import Constant, from_text

_USAGE = "%%cuda NAME [CONSTANT=VALUE ...] [-I FOLDER] [nvcc flags]"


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
    def cuda(line: str, cell: str) -> Module:
        """%%cuda NAME [CONSTANT=VALUE ...] [-I FOLDER] [nvcc flags]

        Compiles the cell, and assigns the module to NAME. NAME.template gives other constants.
        A VALUE is a number, true, false, a dtype such as bfloat16, or one of your variables.
        """
        try:
            return _run_cell(line, cell, shell.user_ns)
        except CompileError as error:
            raise CellCompileError(str(error), error.log) from None
        except UnsupportedInput as error:
            raise CellInputError(str(error)) from None

    shell.register_magic_function(cuda, "cell")


def _run_cell(line: str, cell: str, namespace: dict[str, Any]) -> Module:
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
    template = _template(source, label, tuple(folders), tuple(flags), Path.cwd())
    namespace[name] = module = template.specialize(device=None, **constants)
    return module


@functools.lru_cache(maxsize=256)
def _template(
    source: str, name: str, folders: tuple[str, ...], flags: tuple[str, ...], cwd: Path
) -> Template:
    """`cwd` only keys the memo: includes are looked up from there."""
    return Template(source, name, include_dirs=folders, flags=flags)
