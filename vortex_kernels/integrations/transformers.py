"""`attn_implementation="vortex"` for Hugging Face transformers."""

from __future__ import annotations

import functools
import math
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.sdpa import Call, attend
from vortex_kernels.ops import tracing
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.attention.options import check_precision

__all__ = ["register"]

# Models pass these where they expect the implementation to choose the keys, or to page them.
_REFUSED = ("indices", "block_indices", "head_mask", "cache")
_NEEDING_A_LOOK = frozenset((*_REFUSED, "output_attentions"))


def register(name: str = "vortex", precision: str = "exact") -> None:
    """Lets a model be made or loaded with `attn_implementation=name`.

    Register each precision that you want under a name of its own.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ImportError(
            "this needs transformers 5 or later: pip install 'vortex-kernels[transformers]'"
        ) from error
    check_precision(precision)
    if not isinstance(name, str) or not re.fullmatch(
        r"(?!.*(flash|sdpa|flex|eager|paged))\w+", name
    ):
        raise UnsupportedInput(
            f"name is {name!r}; accepted: letters, digits and '_', without the words flash, sdpa, "
            "flex, eager or paged, to which transformers gives a meaning"
        )
    AttentionInterface.register(name, functools.partial(_attend, precision))
    # Without one, padding is silently dropped.
    AttentionMaskInterface.register(name, functools.partial(_make_mask, sdpa_mask))


def _make_mask(make: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """transformers lets any model take the name. One with its own attention would misread this."""
    config_class = type(keywords.get("config"))
    if _has_its_own_attention(config_class.__module__):
        raise UnsupportedInput(
            f"the model of {config_class.__name__} does not use transformers' attention interface; "
            "load it with its default attn_implementation"
        )
    return make(*arguments, **keywords)


@tracing.constant_when_compiled
def _has_its_own_attention(config_module: str) -> bool:
    name = config_module.replace("configuration_", "modeling_")
    defined = vars(sys.modules[name]) if name != config_module and name in sys.modules else {}
    return "ALL_ATTENTION_FUNCTIONS" not in defined and any(
        "Attention" in key
        and isinstance(value, type)
        and issubclass(value, torch.nn.Module)
        and value.__module__ == name
        for key, value in defined.items()
    )


def _attend(
    precision: str,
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
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """A mask, where there is one, holds all of causality, the window and the padding."""
    if not _NEEDING_A_LOOK.isdisjoint(others):
        _check_others(others)
    (_, heads, queries, _), (_, kv_heads, keys, _) = query.shape, key.shape
    mask, causal, window = attention_mask, False, None
    if mask is None:
        if queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            causal = True
            if keys > queries:  # The rest of a static cache is empty.
                key, value, keys = key[:, :, :queries], value[:, :, :queries], queries
        if sliding_window is not None and keys > sliding_window:
            window = sliding_window - 1, sliding_window - 1
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., :keys], query.dtype)
    if mask is not None and mask.shape[-1] > keys:
        mask = mask[..., :keys]
    sinks = s_aux if sinks is None else sinks

    call = Call(query, key, value, mask, dropout, causal, scaling, heads != kv_heads)
    if softcap is None and sinks is None and window is None and (query.is_cuda or dropout):
        if causal and mask is not None:  # Some of torch's kernels refuse the two together.
            seen = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
            call = call._replace(attn_mask=_with_bias(seen, mask, query.dtype), is_causal=False)
        out = attend(call, precision, host_bound=True)
    elif dropout:
        raise UnsupportedInput(
            f"dropout is {dropout}; accepted with a softcap, sinks or a bare window: 0"
        )
    else:
        inputs = call.after_autocast().inputs()
        per_query = sinks is not None and sinks.dim() == 4
        out, lse = attention(
            *inputs[:3],
            mask=inputs.mask,
            causal="top_left" if causal else False,
            scale=scaling,
            window=window,
            softcap=softcap,
            sinks=None if per_query else sinks,
            return_lse=True,
            precision="exact" if tracing.needs_gradient((*inputs, sinks)) else precision,
        )
        if sinks is not None and per_query:
            out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _check_others(others: dict[str, Any]) -> None:
    for name in _REFUSED:
        if others.get(name) is not None:
            raise UnsupportedInput(
                f"this model passes {name}, which vortex attention cannot honour; "
                "use attn_implementation='sdpa' or 'eager'"
            )
    if others.get("output_attentions"):
        warnings.warn(
            "vortex attention returns no weights; for those, use attn_implementation='eager'",
            stacklevel=3,
        )


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    return bias.to(dtype)
