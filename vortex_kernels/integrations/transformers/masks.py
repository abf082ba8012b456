"""The masks that a model gets from transformers under our name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.transformers import conventions, packing

_ATTRIBUTES = "shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "is_nested"
_METHODS = "size", "dim", "numel", "is_floating_point", "get_device"
# What wrappers of layers ask of any tensor. None of it depends on the values.
_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    torch.is_floating_point,
}


class EagerMask(torch.Tensor):
    """Eager's additive mask, which is only built if the model reads or changes it.

    Most models pass it straight on. The kernel then gets `visible`, whose hidden blocks it skips,
    or where that is None, no mask but causality within any `packed` documents. Any torch function
    gets the `built` tensor. A packed one is boolean in a model whose other masks are.
    """

    visible: torch.Tensor | None
    packed: packing.Packing | None
    built: torch.Tensor | None

    def unpack(self) -> None:
        """Sets `visible` from any packed documents, once for all the layers that need it."""
        if self.packed and self.visible is None:
            rows = torch.empty((), device=self.device).expand(self.shape)
            self.visible = self.packed.documents.mask(rows, rows, True, self.packed.window)

    def build(self) -> torch.Tensor:
        if self.built is None:
            self.unpack()
            visible, (queries, keys) = self.visible, self.shape[2:]
            if visible is None:
                visible = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
                visible = (visible.tril() if queries > 1 else visible).expand(self.shape)
            self.built = visible if self.dtype == torch.bool else _additive(visible, self.dtype)
        return self.built

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS or tracing.is_run_by_dynamo():
            with torch_private.without_subclasses():
                return func(*args, **kwargs or {})
        if args and isinstance(mask := args[0], EagerMask) and mask.built is None:
            # `generate` and wrappers of layers do these to all that they pass on.
            if func is torch.Tensor.contiguous or func is torch.Tensor.detach:
                return mask
            if func is torch.Tensor.to:
                like = torch.empty(0, dtype=mask.dtype, device=mask.device)
                like = like.to(*args[1:], **kwargs or {})
                if like.dtype == mask.dtype or (
                    like.is_floating_point() and mask.is_floating_point()
                ):
                    return _unbuilt(mask.visible, mask.shape, like.dtype, like.device, mask.packed)
        return func(*_built(args), **{name: _built(x) for name, x in (kwargs or {}).items()})


def make_mask(sdpa_mask: Callable[..., Any], **keywords: Any) -> torch.Tensor | None:
    """Takes what transformers gives any mask function. `sdpa_mask` is its own."""
    config = keywords.get("config")
    if conventions.has_its_own_attention(type(config)):
        raise UnsupportedInput(
            f"the model of {type(config).__name__} does not use transformers' attention interface; "
            "load it with its default attn_implementation"
        )
    queries, keys = keywords["q_length"], keywords["kv_length"]
    dtype, device = keywords.get("dtype", torch.float32), keywords.get("device", "cpu")
    is_boolean = all(map(conventions.takes_boolean_masks, _config_classes(config)))
    if packed := packing.in_mask(keywords):
        dtype = torch.bool if is_boolean else dtype  # A model may join it to its other masks.
        return _unbuilt(None, (keywords["batch_size"], 1, queries, keys), dtype, device, packed)
    may_be_causal = keywords.get("allow_is_causal_skip", False)
    may_be_causal = may_be_causal and not keywords.get("allow_is_bidirectional_skip")
    visible = sdpa_mask(**keywords | {"allow_is_causal_skip": may_be_causal})
    if visible is None and not may_be_causal:  # Eager too has no mask where all keys are seen.
        return None
    # Causality is never left to a layer's flag: in several models that is wrong, or not heeded.
    needs_no_flag = visible is not None or queries == 1
    if needs_no_flag and is_boolean:
        return visible
    if visible is not None and tracing.is_exporting():
        return _additive(visible, dtype)
    shape = (keywords["batch_size"], 1, queries, keys) if visible is None else visible.shape
    return _unbuilt(visible, shape, dtype, device)


def _config_classes(config: Any) -> list[type]:
    """Its own and its parts'. A model may make one mask for several parts."""
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    return [type(config), *(each for x in parts if x is not None for each in _config_classes(x))]


def _unbuilt(
    visible: torch.Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: Any,
    packed: packing.Packing | None = None,
) -> EagerMask:
    # Should native code ever read the memory behind it, the result is NaN and not a wrong number.
    mask = torch.full((), math.nan, dtype=dtype, device=device).expand(shape).as_subclass(EagerMask)
    mask.visible, mask.built = None if visible is None else visible.to(device), None
    mask.packed = packed
    return mask


def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _built(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_built(each) for each in value])
    return value.build() if isinstance(value, EagerMask) else value
