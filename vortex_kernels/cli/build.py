"""Compile kernels into the cache ahead of their use. No GPU is needed."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
from collections.abc import Iterator

import torch

from vortex_kernels.bench.shapes import AttentionShape, concat_tensors
from vortex_kernels.cli import shapes
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import Template, batch, target
from vortex_kernels.jit.constants import Constant, from_text
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout, limits
from vortex_kernels.ops.attention.call.call import Call
from vortex_kernels.ops.attention.call.gradients import Backward, Wanted
from vortex_kernels.ops.attention.call.keys.dense import BATCHED
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.planning import gradients
from vortex_kernels.ops.attention.planning.selection.choice import choose
from vortex_kernels.ops.mla.concat import CONCAT_SOURCE, concat_constants

_ACCEPTED = f"a .cu file, concat, {shapes.ACCEPTED}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help=_ACCEPTED)
    add("--arch", action="append", help="such as sm_90a; may be repeated (default: this GPU's)")

    add = parser.add_argument_group("for .cu files; each may be repeated").add_argument
    values = "a number, true, false or a dtype; each of a list is built"
    add("-D", dest="constants", action="append", default=[], metavar="NAME=VALUE,...", help=values)
    add("-I", dest="include_dirs", action="append", default=[], metavar="FOLDER", help="of headers")
    add(
        "--flag", dest="flags", action="append", default=[], help="for nvcc, as in --flag=-lineinfo"
    )

    group = parser.add_argument_group("for attention shapes")
    shapes.add_arguments(group)
    add = group.add_argument
    add("--static", action="store_true", help="also build for static=True")
    add(
        "--sms",
        type=int,
        default=gpus.H100.multiprocessors,
        help="of the GPU (default: %(default)s)",
    )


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
        request
        for name in options.targets
        for arch in arches
        for request in _requests(name, arch, options)
    ]
    print(*dict.fromkeys(batch.build_all(wanted)), sep="\n")
    return 0


def _requests(name: str, arch: str, options: argparse.Namespace) -> Iterator[batch.Request]:
    if name.endswith(".cu"):
        template = Template.from_file(name, include_dirs=options.include_dirs, flags=options.flags)
        space = _parse_constants(options.constants)
        for values in itertools.product(*space.values()):
            yield batch.Request(template, arch, dict(zip(space, values, strict=True)))
    elif name == "concat":
        constants = concat_constants(*concat_tensors(2, "cpu"))
        yield batch.Request(shipped.shipped_template(CONCAT_SOURCE), arch, constants)
    elif (shape := shapes.parse(name, options)) is None:
        raise UnsupportedInput(f"no target is named {name!r}; accepted: {_ACCEPTED}")
    else:
        yield from _attention(shape, gpus.Gpu(arch, options.sms), options)


def _attention(
    shape: AttentionShape, gpu: gpus.Gpu, options: argparse.Namespace
) -> Iterator[batch.Request]:
    """Forward, with the table's tiles and those that the cache holds as tuned; and backward."""
    element = torch.empty((), dtype=getattr(torch, options.dtype))
    q, k, v = (element.expand(size) for size in shape.sizes)
    sizes = BATCHED.check(tensors := Tensors(q, k, v))
    limits.check_supported(tensors, sizes, options.precision, gpu)
    call, padded = (
        Call(layout.readable(tensors, options.precision), Request(), BATCHED),
        layout.widened(sizes),
    )
    for static in {False, options.static}:
        training = Request(shape.causal, static=static).check(sizes.head_dim)
        inference = dataclasses.replace(training, precision=options.precision)
        for model in None, *records.known_gpus():
            problem = call.describe(padded, inference, gpu, exact=static or model is not None)
            yield from shipped.requests(choose(problem, model).steps(), gpu.arch)
        trains = options.precision != "int8" and sizes.query_len > 1
        if trains and gradients.has_kernel(element.dtype, Wanted()):
            backward = Backward(call.describe(padded, training, gpu, static))
            yield from shipped.requests(gradients.steps_of(backward)[0], gpu.arch)


def _parse_constants(definitions: list[str]) -> dict[str, list[Constant]]:
    space = {}
    for definition in definitions:
        name, _, values = definition.partition("=")
        if name in space:
            raise UnsupportedInput(f"-D gives {name} twice; list its values with commas")
        space[name] = [from_text(name, text) for text in values.split(",")]
    return space
