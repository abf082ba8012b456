"""Attention shapes as `build` and `tune` take them."""

from __future__ import annotations

import argparse
import dataclasses
import re

from vortex_kernels.bench.shapes import ATTENTION, DECODE, WIDE, AttentionShape
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call.limits import MAX_DIM

_NAMED = ATTENTION | DECODE | WIDE
_FLAGS = ("causal", "kv_heads", "query_len", "value_dim")
ACCEPTED = f"B,H,S,D such as 2,32,8192,128, or one of {', '.join(_NAMED)}"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--precision", choices=("exact", "int8", "auto"), default="exact")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--causal", action="store_true", default=None)
    add("--kv-heads", type=int, metavar="N", help="default: H")
    add("--query-len", type=int, metavar="N", help="default: S")
    add("--value-dim", type=int, metavar="N", help="default: D")


def parse(text: str, options: argparse.Namespace) -> AttentionShape | None:
    """None if `text` is not a shape. The flags take the place of a named shape's own values."""
    if re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8}){3}", text):
        batch, heads, length, head_dim = map(int, text.split(","))
        shape = AttentionShape(text, batch, heads, heads, length, head_dim)
    elif text in _NAMED:
        shape = _NAMED[text]
    else:
        return None
    given = {name: value for name in _FLAGS if (value := getattr(options, name)) is not None}
    for name, value in given.items():
        if value < 1:
            raise UnsupportedInput(f"--{name.replace('_', '-')} is {value}; accepted: from 1 up")
    shape = dataclasses.replace(shape, **given)
    if shape.heads % shape.kv_heads:
        raise UnsupportedInput(f"{shape.kv_heads} K/V heads do not divide the heads of {text}")
    if (widest := max(shape.head_dim, shape.value_dim or 0)) > MAX_DIM:
        raise UnsupportedInput(f"{text} has head dim {widest}; accepted: up to {MAX_DIM}")
    return shape
