"""Compile kernels into the cache ahead of their use. No GPU is needed."""

from __future__ import annotations

import argparse
import contextlib
import itertools
from collections.abc import Iterator

import torch

from vortex_kernels.bench.shapes import ATTENTION, DECODE, concat_tensors
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import Template, batch, target
from vortex_kernels.jit.constants import Constant
from vortex_kernels.jit.dtypes import C_TYPES
from vortex_kernels.ops.attention.inputs import Inputs, check
from vortex_kernels.ops.attention.merge import MERGE_SOURCE, merge_constants
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.specialisation import H100_MULTIPROCESSORS, plan_launches
from vortex_kernels.ops.mla.concat import CONCAT_SOURCE, concat_constants
from vortex_kernels.ops.plans import shipped_template

_SHAPES = ATTENTION | DECODE
_WORDS: dict[str, Constant] = {
    "true": True,
    "false": False,
    **{str(dtype).removeprefix("torch."): dtype for dtype in C_TYPES},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help=f"a .cu file, concat, {', '.join(_SHAPES)}")
    add("--arch", action="append", help="such as sm_90a; may be repeated (default: this GPU's)")

    add = parser.add_argument_group("for .cu files; each may be repeated").add_argument
    values = "a number, true, false or a dtype; each of a list is built"
    add("-D", dest="constants", action="append", default=[], metavar="NAME=VALUE,...", help=values)
    add("-I", dest="include_dirs", action="append", default=[], metavar="FOLDER", help="of headers")
    add(
        "--flag", dest="flags", action="append", default=[], help="for nvcc, as in --flag=-lineinfo"
    )

    add = parser.add_argument_group("for attention shapes").add_argument
    add("--precision", choices=("exact", "int8", "auto"), default="exact")
    add("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    add("--static", action="store_true", help="bake the lengths in, as ModelNew does")
    add("--sms", type=int, default=H100_MULTIPROCESSORS, help="of the GPU (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    arches = [
        target.checked_arch(arch, "--arch") for arch in options.arch or [target.current_arch()]
    ]
    if options.sms < 1:
        raise UnsupportedInput(f"--sms is {options.sms}; accepted: from 1 up")
    has_file = any(name.endswith(".cu") for name in options.targets)
    if not has_file and (options.constants or options.include_dirs or options.flags):
        raise UnsupportedInput("-D, -I and --flag are for .cu files, and no target is one")
    wanted = [
        batch.Request(template, arch, constants)
        for name in options.targets
        for arch in arches
        for template, constants in _kernels(name, arch, options)
    ]
    print(*dict.fromkeys(batch.build_all(wanted)), sep="\n")
    return 0


def _kernels(
    name: str, arch: str, options: argparse.Namespace
) -> Iterator[tuple[Template, dict[str, Constant]]]:
    if name.endswith(".cu"):
        template = Template.from_file(name, include_dirs=options.include_dirs, flags=options.flags)
        space = _parse_constants(options.constants)
        for values in itertools.product(*space.values()):
            yield template, dict(zip(space, values, strict=True))
    elif name == "concat":
        yield shipped_template(CONCAT_SOURCE), concat_constants(*concat_tensors(2, "cpu"))
    elif name not in _SHAPES:
        raise UnsupportedInput(
            f"no target is named {name!r}; accepted: a .cu file, concat, {', '.join(_SHAPES)}"
        )
    elif arch != "sm_90a":
        raise UnsupportedInput(f"--arch is {arch}; accepted for attention ({name}): sm_90a")
    else:
        shape, dtype = _SHAPES[name], getattr(torch, options.dtype)
        inputs = Inputs(*(torch.empty((), dtype=dtype).expand(size) for size in shape.sizes))
        right = 0 if shape.causal else None
        chosen = Options(1.0, right=right, static=options.static, precision=options.precision)
        for _, kernel in plan_launches(inputs, check(inputs, None), chosen, options.sms):
            yield shipped_template(kernel.source), kernel.constants
            if kernel.splits > 1:
                yield (
                    shipped_template(MERGE_SOURCE),
                    merge_constants(dtype, torch.float32, True, True),
                )


def _parse_constants(definitions: list[str]) -> dict[str, list[Constant]]:
    space = {}
    for definition in definitions:
        name, _, values = definition.partition("=")
        if name in space:
            raise UnsupportedInput(f"-D gives {name} twice; list its values with commas")
        space[name] = [_parse_value(name, text) for text in values.split(",")]
    return space


def _parse_value(name: str, text: str) -> Constant:
    if (word := _WORDS.get(text.lower().removeprefix("torch."))) is not None:
        return word
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    raise UnsupportedInput(
        f"-D gives {name} the value {text!r}; accepted: a number, true, false, or a dtype such as "
        "bfloat16"
    )
