"""Has selective checkpointing save our attention wherever its policy would save torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from vortex_kernels import torch_private

_SAVES = True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE


def save_as_torchs(operator: torch.library.CustomOpDef, seed_at: int | None = None) -> None:
    """Registers the rule for an operator. Its arguments are q, k and v first, and any seed."""
    for mode in torch_private.SELECTIVE_MODES:
        operator.register_torch_dispatch(mode, functools.partial(_dispatch, seed_at))


def _dispatch(seed_at: Any, mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    policy = getattr(mode, "policy_fn", None)
    # With `preserve_rng_state=False`, an eager second run draws another seed than the saved one's.
    seeded = seed_at is not None and len(args) > seed_at and args[seed_at] is not None
    if policy is None or (seeded and not torch_private.has_tracing_context()):
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    mode.policy_fn = functools.partial(_either, policy)
    try:
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    finally:
        mode.policy_fn = policy


def _either(policy: Callable[..., Any], context: Any, ours: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the policy's first answer that saves, or else its answer for our operator."""
    if (own := policy(context, ours, *args, **kwargs)) in _SAVES:
        return own
    theirs = (policy(context, each, *args[:3]) for each in torch_private.FUSED_ATTENTION)
    return next((answer for answer in theirs if answer in _SAVES), own)
