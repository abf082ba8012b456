"""Where `precision="auto"` takes the 8-bit kernel.

Its time over the exact kernel's is fitted to 74 shapes that were measured on an H100.
"""

from __future__ import annotations

from vortex_kernels.ops.attention.call.problem import Problem

# Quantising a key costs as much as its exact scores with this many queries, and likewise a query.
_QUERIES_TO_PAY_FOR_A_KEY = 320
_KEYS_TO_PAY_FOR_A_QUERY = 210
# The pre-pass's launches take as long as this many of the exact kernel's multiply-adds.
_LAUNCH_PRODUCTS = 4.5e9
_MARGIN = 0.95


def int8_is_faster(problem: Problem) -> bool:
    sizes, mask = problem.sizes, problem.mask
    # Packed sequences are taken to be equally long, which is the worst case for the 8-bit kernel.
    queries = (
        sizes.query_len if problem.packed_tokens is None else problem.packed_tokens / sizes.batch
    )
    if min(queries, sizes.query_len, problem.band_keys) == 0:
        return False
    shrink = min(1, queries / sizes.query_len)
    keys_per_query = problem.band_keys * shrink
    if problem.is_triangular:
        keys_per_query -= min(queries, keys_per_query) / 2
    scores = sizes.heads * queries * keys_per_query
    queries_per_key = scores / (sizes.kv_heads * sizes.key_len * shrink)

    ratio = 0.8 if 128 < sizes.value_dim < 256 else 0.7  # This holds for long sequences.
    per_score = mask is not None and (mask.is_bias or mask.per_query)
    if per_score or problem.options.softcap is not None:
        ratio += 0.25 if sizes.value_dim < 128 else 0.15
    ratio += _QUERIES_TO_PAY_FOR_A_KEY / queries_per_key + _KEYS_TO_PAY_FOR_A_QUERY / keys_per_query
    ratio += _LAUNCH_PRODUCTS / (sizes.batch * scores * (sizes.head_dim + sizes.value_dim))
    return ratio < _MARGIN
