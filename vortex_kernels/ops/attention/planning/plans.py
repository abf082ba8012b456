"""The key that a call's plan is filed under, and all the plans of this process."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from vortex_kernels.jit.binding import launcher
from vortex_kernels.ops.attention.call.gradients import Upstream
from vortex_kernels.ops.attention.call.keys.base import Keys
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.problem import broad_class
from vortex_kernels.ops.attention.call.tensors import SINGLE, Tensors

Memo = dict[Hashable, Any]
Fields = tuple[Tensors, Request, Keys]  # A `Call`, or a plain tuple of its fields.


def keeps_lengths(tensors: Tensors, request: Request) -> bool:
    """Returns whether a call's kernels rest on its exact lengths, so that no other can share them.

    They are baked in, or are the strides of a mask on packed sequences.
    """
    return request.static is True or not (tensors.mask is None or tensors.query_starts is None)


class Plans:
    """Owns the memos, and the pairs of query and key lengths that have plans of their own."""

    def __init__(self) -> None:
        self.forward: Memo = {}
        self.backward: Memo = {}
        self.writes: Memo = {}  # The plans of writes to a cache.
        self.routes: Memo = {}  # Whether `sdpa` takes our kernel or torch's.
        self.launches: Memo = {}  # Compiled launches, which plans for other lengths share.
        self.tuned: set[tuple[int, ...]] = set()
        self.baked: set[tuple[int, ...]] = set()

    def look_up(
        self, memo: Memo, call: Fields, others: tuple[Any, ...] = (), numbers: tuple[Any, ...] = ()
    ) -> tuple[Hashable, Any]:
        """Returns a call's key, and what the memo has under it. Either may be None.

        `others` and `numbers` are further tensors and options that the plan depends on.
        """
        tensors, request, keys = call
        axes = None if keeps_lengths(tensors, request) else keys.live_axes
        found, lengths = launcher.signature(tensors[:SINGLE] + others, axes, request, numbers)
        if found is None:
            return None, None
        if type(others) is Upstream:  # In the backward pass, lengths only share out the work.
            lengths = tuple(map(broad_class, lengths))
        own = (lengths in self.tuned or lengths in self.baked) and lengths
        try:
            key = found, type(keys), keys.classes(tensors, lengths), own
            return key, memo.get(key)
        except Exception:  # The call is malformed, and planning it will name the cause.
            return None, None

    def forget(self) -> None:
        """Drops every plan, as tuning may have changed the best."""
        for memo in (self.forward, self.backward, self.writes, self.routes, self.launches):
            memo.clear()


PLANS = Plans()
