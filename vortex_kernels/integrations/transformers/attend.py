"""The attention function that transformers calls."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations import sdpa
from vortex_kernels.integrations.sdpa import SdpaCall, observers, routes, scopes
from vortex_kernels.integrations.transformers import conventions, packing
from vortex_kernels.integrations.transformers.documents import Documents
from vortex_kernels.integrations.transformers.masks import EagerMask
from vortex_kernels.ops.attention.api import backend
from vortex_kernels.ops.attention.api.backend import BATCHED, Call, Packed, Request, Result, Tensors

# Models pass these where they expect the implementation to weigh heads, pick blocks or page keys.
_REFUSED = ("head_mask", "block_indices", "cache")


def attend(
    settings: scopes.Settings,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """A mask, where there is one, holds all of causality, the window and the padding."""
    _check_others(module, others)
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    config, sinks = getattr(module, "config", None), s_aux if sinks is None else sinks
    mask, causal, window, in_mask = attention_mask, False, None, None
    takes_offsets = position_bias is None and indices is None and (sinks is None or sinks.dim() < 4)
    if isinstance(mask, EagerMask):
        if (
            mask.packed
            and mask.built is None
            and mask.shape == (len(query), 1, queries, keys)
            and takes_offsets
            and packing.is_quick(query, module)
        ):
            (in_mask, window), mask = mask.packed, None
        else:
            mask.unpack()
            mask = mask.visible if mask.built is None else mask.built
        causal = mask is None
    elif mask is None and conventions.follows_sdpa(type(config)):  # Eager ignores the flags.
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        if sliding_window is not None and keys > sliding_window:
            window = sliding_window - 1, sliding_window - 1

    # The rest of a static cache is empty. In one packed row, the offsets say where that begins.
    packed_row = query.shape[0] == 1 and others.get("cu_seq_lens_k") is not None
    if causal and keys > queries > 1 and not packed_row:
        key, value, keys = key[:, :, :queries], value[:, :, :queries], queries
    in_decoder = causal or getattr(module, "is_causal", False)
    documents = Documents.of(others, module, query, key, in_decoder)
    documents = in_mask.parted_by(documents) if in_mask else documents
    if indices is not None:  # In some versions the mask holds the same choice, and in some not.
        mask = _joined(_chosen_keys(indices, query, keys), mask, query.dtype)
        if documents and indices.shape[-1] < keys:
            documents.check_choice(mask, query, key)
    if documents:
        if mask is None and takes_offsets and (in_mask or query.shape[0] == 1):
            call = SdpaCall(query, key, value, None, dropout, causal, scaling)
            request = Request(window=window, softcap=softcap)
            return _packed(call, documents, settings, sinks, request), None
        mask = _joined(documents.mask(query, key, causal, window), mask, query.dtype)
        causal, window = False, None
    if queries == 1:
        causal = False
    if position_bias is not None:
        mask = _joined(mask, position_bias.to(query.dtype), query.dtype)
    if mask is not None and mask.shape[-1] > keys:
        mask = mask[..., :keys]
    if sinks is not None and mask is not None and mask.is_floating_point():
        # Beside a sink, eager's fill has no weight even in a row of nothing else. Blocks of -inf
        # are skipped.
        mask = torch.threshold(mask, torch.finfo(mask.dtype).min, -math.inf)

    call = SdpaCall(query, key, value, mask, dropout, causal, scaling, bool(heads != kv_heads))
    is_sdpa = softcap is None and sinks is None and window is None
    if observers.under_context_parallel():
        if not is_sdpa or mask is not None:
            _refuse_context_parallel()
    elif not is_sdpa or not (query.is_cuda or dropout or observers.reason_for_torch(call)):
        out = _batched(call, settings, sinks, Request(window=window, softcap=softcap))
        return out.transpose(1, 2).contiguous(), None
    if causal and mask is not None:  # Some of torch's kernels refuse the two together.
        seen = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
        call = call._replace(attn_mask=_joined(seen, mask, query.dtype), is_causal=False)
    decoder = getattr(module, "is_causal", True)  # Its prompts seldom have the same length.
    out = sdpa.route(call, *settings, host_bound=True, may_bake=not decoder)
    return out.transpose(1, 2).contiguous(), None


def _batched(
    call: SdpaCall, settings: scopes.Settings, sinks: torch.Tensor | None, request: Request
) -> torch.Tensor:
    """Returns the result of a call that SDPA cannot express, or that is on the CPU."""
    tensors = call.after_autocast().on_four_axes()
    request = call.with_options(request)
    if sinks is None or sinks.dim() != 4:
        return _counted(Call(tensors._replace(sinks=sinks), request, BATCHED), settings)[0]
    # Each query has its own sinks.
    out, lse = _counted(Call(tensors, request._replace(return_lse=True), BATCHED), settings)
    return (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)


def _packed(
    call: SdpaCall,
    documents: Documents,
    settings: scopes.Settings,
    sinks: torch.Tensor | None,
    request: Request,
) -> torch.Tensor:
    """Returns the result for rows of documents, with no mask to build."""
    if observers.under_context_parallel():
        _refuse_context_parallel()
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in call.after_autocast().tensors[:3])
    starts = documents.query_starts.to(q.device), documents.key_starts.to(q.device)
    keys = Packed(int(documents.most_queries or len(q)), int(documents.most_keys or len(k)))
    tensors = Tensors(q, k, v, sinks=sinks, query_starts=starts[0], key_starts=starts[1])
    request = call.with_options(request)._replace(causal=call.is_causal)
    out = _counted(Call(tensors, request, keys), settings)[0]
    return out.unflatten(0, (len(call.query), -1)).contiguous()


def _counted(call: Call, settings: scopes.Settings) -> Result:
    """Returns a call's results, and counts it in the open reports."""
    training = call.request.dropout_p or tracing.needs_gradient(call.tensors)
    precision = "exact" if training else settings.precision
    call = call.with_options(precision=precision, wait=settings.wait, host_bound=True, counted=True)
    if tracing.is_traced():
        return backend.record(call)
    run, kernel, _ = backend.plan_for(call)
    routes.count(kernel)
    return run(call.tensors)


def _check_others(module: torch.nn.Module, others: dict[str, Any]) -> None:
    """Refuses what would change the result. Models also pass on much that means nothing here."""
    meaningful = conventions.eager_parameters(type(module))
    for name, value in others.items():
        if value is None:
            continue
        if name == "output_attentions":
            if value:
                warnings.warn(
                    "vortex attention returns no weights; attn_implementation='eager' does",
                    stacklevel=3,
                )
        elif name in meaningful or name in _REFUSED:
            raise UnsupportedInput(
                f"this model passes {name}, which vortex attention cannot honour; "
                "use attn_implementation='sdpa' or 'eager'"
            )


def _refuse_context_parallel() -> None:
    raise UnsupportedInput(
        "torch's context_parallel is on, and cannot share out a mask, a softcap, sinks, a window "
        "or packed documents; accepted there: plain or causal attention"
    )


def _chosen_keys(indices: torch.Tensor, query: torch.Tensor, keys: int) -> torch.Tensor:
    """The mask of sparse attention, from `[B, Sq, chosen]`. An index out of range chooses none."""
    if indices.dim() != 3 or indices.shape[:2] != (query.shape[0], query.shape[2]):
        raise UnsupportedInput(
            f"indices has shape {list(indices.shape)}; accepted: [batch, queries, chosen keys]"
        )
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    mask = places.new_zeros(*places.shape[:2], keys + 1, dtype=torch.bool)
    return mask.scatter(2, places, True)[:, None, :, :keys]


def _joined(first: Any, second: Any, dtype: torch.dtype) -> torch.Tensor:
    """Two masks as one. Either may be None, and may run on over keys that the other lacks."""
    if first is None or second is None:
        return second if first is None else first
    keys = min(first.shape[-1], second.shape[-1])
    if keys > 1:
        first, second = first[..., :keys], second[..., :keys]
    if second.dtype == torch.bool:
        first, second = second, first
    if first.dtype != torch.bool:
        return (first + second).to(dtype)
    return first & second if second.dtype == torch.bool else second.where(first, -math.inf)
