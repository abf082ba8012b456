"""FlashAttention's options as ours."""

from __future__ import annotations

from typing import Any

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import number, switch, window_of
from vortex_kernels.ops.attention.api.backend import Request

# Its names for the arguments that our errors mention.
NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "page_table": "block_table",
    "key_lengths": "cache_seqlens",
    "first_positions": "cache_seqlens",
}


def request_of(
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    return_lse: bool,
    dropout_p: Any = 0.0,
    deterministic: Any = False,
) -> Request:
    if return_lse and dropout_p:
        raise UnsupportedInput(
            "return_attn_probs is True with dropout, and our kernels never store the weights; "
            "accepted: one of the two"
        )
    softcap = number(softcap)
    softcap = None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap
    causal, scale, window = switch("causal", causal), number(softmax_scale), window_of(window_size)
    chance, ordered = number(dropout_p), switch("deterministic", deterministic) or None
    return Request(
        causal, scale, window, softcap, "exact", return_lse, False, None, chance, ordered
    )
