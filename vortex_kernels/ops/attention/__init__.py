"""Attention, exact and in 8 bits."""

from vortex_kernels.ops.attention.api.dense import attention, attention_varlen, mla_attention
from vortex_kernels.ops.attention.api.flex import create_block_mask, flex_attention, flex_source
from vortex_kernels.ops.attention.api.merge import merge_attention
from vortex_kernels.ops.attention.api.paged import (
    append_to_cache,
    mla_decode,
    paged_attention,
    write_to_cache,
)
from vortex_kernels.ops.attention.api.sparse import select_keys, sparse_mla
from vortex_kernels.ops.attention.api.tune import tune_attention

__all__ = [
    "append_to_cache",
    "attention",
    "attention_varlen",
    "create_block_mask",
    "flex_attention",
    "flex_source",
    "merge_attention",
    "mla_attention",
    "mla_decode",
    "paged_attention",
    "select_keys",
    "sparse_mla",
    "tune_attention",
    "write_to_cache",
]
