"""FlashAttention's options as ours."""

from __future__ import annotations

from typing import Any

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.integrations.adapting import number, switch, window_of

# Its names for the arguments that our errors mention.
NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "page_table": "block_table",
    "key_lengths": "cache_seqlens",
    "first_positions": "cache_seqlens",
}
# What attention on a cache must be told, and FlashAttention has no argument for.
UNSCALED = {"k_scale": None, "v_scale": None, "value_dim": None, "kernel": None}


def score_options(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> dict[str, Any]:
    """Those that all its functions have, as keywords of `attention`."""
    softcap = number(softcap)
    return {
        "scale": number(softmax_scale),
        "causal": switch("causal", causal),
        "window": window_of(window_size),
        "softcap": None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
    }


def training_options(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    return_lse = switch("return_attn_probs", return_attn_probs)
    if return_lse and dropout_p:
        raise UnsupportedInput(
            "return_attn_probs is True with dropout, and our kernels never store the weights; "
            "accepted: one of the two"
        )
    return {
        "dropout_p": number(dropout_p),
        "deterministic": switch("deterministic", deterministic) or None,
        "return_lse": return_lse,
    }
