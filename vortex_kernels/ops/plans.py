"""Memos that keep a warm call down to one lookup and one crossing into native code.

A plan is the outcome of checking a call and choosing its kernels. It is filed under the call's
options and its tensors' signature, which between them must decide everything in it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

_Plan = TypeVar("_Plan")
_MAX_PLANS = 4096


def remember(plans: dict[Hashable, _Plan], key: Hashable, plan: _Plan) -> _Plan:
    """A key of None stands for a call that has no signature, and is planned each time."""
    if key is not None:
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[key] = plan
    return plan
