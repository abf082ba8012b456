"""Which axes of a call's tensors have the lengths that a plan is free of."""

from __future__ import annotations

from vortex_kernels.jit.binding.launcher import LiveAxes, pack_live_axes
from vortex_kernels.ops.attention.tensors import Tensors

_QUERIES, _KEYS, _OFFSETS = 1, 2, 3


def _of_rows(length: int, tokens_first: bool) -> LiveAxes:
    return LiveAxes(8, third_last=length) if tokens_first else LiveAxes(8, second_last=length)


def of_tensors(tokens_first: bool) -> bytes:
    by_name = {
        "q": _of_rows(_QUERIES, tokens_first),
        "mask": LiveAxes(2, _KEYS, _QUERIES),
        "sinks": LiveAxes(),
        "seed": LiveAxes(),
        "alibi_slopes": LiveAxes(),
        "query_starts": LiveAxes(last=_OFFSETS),
        "key_starts": LiveAxes(last=_OFFSETS),
    }
    keys = _of_rows(_KEYS, tokens_first)
    return pack_live_axes(*(by_name.get(name, keys) for name in Tensors._fields))


def of_results(tokens_first: bool) -> bytes:
    """Of the output and the LSE, or of their gradients."""
    lse = LiveAxes(second_last=_QUERIES) if tokens_first else LiveAxes(last=_QUERIES)
    return pack_live_axes(_of_rows(_QUERIES, tokens_first), lse)
