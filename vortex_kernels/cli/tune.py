"""Time attention's tilings on your shapes. Later calls on this GPU model use the best."""

from __future__ import annotations

import argparse

import torch

from vortex_kernels.cli import shapes
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.ops.attention import tune_attention


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", metavar="SHAPE", help=shapes.ACCEPTED)
    shapes.add_arguments(parser.add_argument_group("for every shape"))


def run(options: argparse.Namespace) -> int:
    chosen = []
    for text in options.shapes:
        if (shape := shapes.parse(text, options)) is None:
            raise UnsupportedInput(f"{text!r} is not a shape; accepted: {shapes.ACCEPTED}")
        chosen.append(shape)
    target.require_gpu("tune")
    for shape in chosen:
        try:
            q, k, v = shape.tensors(dtype=getattr(torch, options.dtype))
            print(tune_attention(q, k, v, causal=shape.causal, precision=options.precision))
        except torch.OutOfMemoryError:
            raise UnsupportedInput(f"{shape.name} does not fit in the GPU's free memory") from None
    return 0
