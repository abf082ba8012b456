"""Writes docs/reference.md from the docstrings: `python -m tests.docs.reference`."""

import importlib
import inspect
import re
import textwrap

from tests.support import ROOT

PATH = ROOT / "docs/reference.md"
INTEGRATIONS = "transformers", "flash_attn", "sageattention", "flash_mla"
MODULES = ["vortex_kernels", "vortex_kernels.probes"]
MODULES += [f"vortex_kernels.integrations.{name}" for name in INTEGRATIONS]
OPENING = """# Reference

These are all the public names. `vortex_kernels.__version__` is the package's version.
The page is made from the docstrings, by `python -m tests.docs.reference`."""


def signature(name, value):
    """The call without its annotations, which torch's versions spell differently."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"=([A-Z]\w+)\(.*?\)", r"=\1()", f"{name}{inspect.Signature(bare)}")
    return textwrap.fill(text, 116, subsequent_indent="    ")


def prose(docstring):
    """The docstring as Markdown, with a line for each paragraph and each argument."""
    for paragraph in docstring.split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        entries = [" ".join(x.split()) for x in re.split(r"\n(?=\S)", textwrap.dedent(rest))]
        if title == "Args:":
            yield "\n".join("- `{}`:{}".format(*entry.split(":", 1)) for entry in entries)
        elif title == "Raises:":
            yield " ".join("Raises `{}`:{}".format(*entry.split(":", 1)) for entry in entries)
        else:
            yield " ".join(paragraph.split())


def entry(names, value):
    yield "### " + ", ".join(f"`{name}`" for name in names)
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"```text\n{signature(names[0], value)}\n```"
    yield from prose(inspect.getdoc(value))
    for name, method in vars(value).items() if inspect.isclass(value) else ():
        if inspect.isroutine(method) and method.__doc__ and not name.startswith("_"):
            yield from entry([f"{names[0]}.{name}"], getattr(value, name))


def page():
    parts = [OPENING]
    for module in map(importlib.import_module, MODULES):
        names_of = {}
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)):
                names_of.setdefault(value, []).append(name)
        parts.append(f"## `{module.__name__}`")
        parts += [part for value, names in names_of.items() for part in entry(names, value)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
