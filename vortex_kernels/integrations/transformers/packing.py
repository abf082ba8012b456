"""Finds packed documents before transformers turns them into a square mask, or into many calls."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from vortex_kernels import torch_private, tracing
from vortex_kernels.integrations.transformers.documents import OFFSETS, Documents

_ASKS = "is_flash_attention_requested"


class Packing(NamedTuple):
    """A causal mask within documents, with any sliding window."""

    documents: Documents
    window: tuple[int, int] | None


def in_mask(keywords: dict[str, Any]) -> Packing | None:
    """Returns what a mask function describes, if its parts are those of packing and no others."""
    length, size = keywords["q_length"], keywords.get("local_size")
    if keywords.get("attention_mask") is not None or torch.compiler.is_compiling():
        return None
    # Offsets may still come as keywords, so in training a window alone is not built either.
    has_window = size and size < length and torch.is_grad_enabled() and not tracing.is_traced()
    if length != keywords["kv_length"] or (keywords.get("allow_is_causal_skip") and not has_window):
        return None
    found = list(_parts(keywords.get("mask_function")))
    parts = dict(found)
    size = parts.pop("sliding_window_overlay", {}).get("sliding_window")
    numbers = parts.pop("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    if list(parts) != ["causal_mask_function"] or len(found) != len(dict(found)):
        return None
    if numbers is not None:  # Each token has its document's.
        if numbers.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        is_first = numbers.diff(prepend=numbers[:, :1] - 1).flatten() != 0
        starts = torch.nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0].int()
        longest = int(starts.diff().max())
    elif has_window and _begins_at_zero(keywords):
        rows = torch.arange(keywords["batch_size"] + 1, device=keywords.get("device"))
        starts, longest = (rows * length).int(), length
    else:
        return None
    window = (size - 1, size - 1) if size and size < longest else None
    return Packing(Documents(starts, starts, longest, longest), window)


def _begins_at_zero(keywords: dict[str, Any]) -> bool:
    """A static cache gives its offsets as tensors, which are not read."""
    offsets = keywords.get("q_offset"), keywords.get("kv_offset")
    return all(isinstance(each, int) and each == 0 for each in offsets)


def _parts(function: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and the closed-over values of each of the masks that must all hold."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        yield "unknown", {}
        return
    name, values = function.__qualname__.partition(".")[0], inspect.getclosurevars(function)[0]
    if name == "and_masks":
        for each in values["mask_functions"]:
            yield from _parts(each)
    elif name == "remap_positions_for_packed_sequence":  # A document's own distances stay.
        yield from _parts(values["mask_function"])
    else:
        yield name, values


def is_quick(x: torch.Tensor, layer: Any) -> bool:
    """Returns whether a layer's packed attention on such a tensor has a kernel for each pass."""
    if not x.is_cuda:
        return True
    is_narrow = x.element_size() == 2 or torch_private.is_any_autocast_on()
    # A reentrant checkpoint's first run has no gradient, and must draw the second's dropout mask.
    trains = torch.is_grad_enabled() or getattr(layer, "training", False)
    return torch.cuda.get_device_capability(x.device)[0] >= 8 and (is_narrow or not trains)


def pack_towers(module: types.ModuleType, our_names: Collection[str]) -> None:
    """Lets a modeling file's vision layers pass their offsets to us, as they do to flash_attn.

    For any other attention they make one call for each window of each image.
    """
    for layer in list(vars(module).values()) if _ASKS in vars(module) else ():
        forward = vars(layer).get("forward") if isinstance(layer, type) else None
        if (
            inspect.isfunction(forward)
            and forward.__globals__ is vars(module)
            and layer.__name__.endswith("Attention")
            and list(taken := inspect.signature(forward).parameters)[1:2] == ["hidden_states"]
            and "cu_seqlens" in taken
        ):
            layer.forward, layer.gives_own_offsets = _packing(forward, our_names), True


def _packing(forward: Any, our_names: Collection[str]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def packing(layer: Any, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        function = forward
        if getattr(getattr(layer, "config", None), "_attn_implementation", None) in our_names:
            # Any offsets among the keywords are the text's.
            keywords = {name: x for name, x in keywords.items() if name not in OFFSETS}
            if not torch.compiler.is_compiling() and is_quick(hidden_states, layer):
                names = forward.__globals__ | {_ASKS: lambda *_, **__: True}
                function = types.FunctionType(
                    forward.__code__, names, None, forward.__defaults__, forward.__closure__
                )
                function.__kwdefaults__ = forward.__kwdefaults__
        return function(layer, hidden_states, *arguments, **keywords)

    return packing
