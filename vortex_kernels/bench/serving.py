"""Attention on a cache of shuffled pages. Each case checks its result before it is timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import (
    Case,
    against_a_copy,
    against_a_gemm,
    check_close,
    timed,
    with_bytes,
    with_flops,
)
from vortex_kernels.bench.shapes import AttentionShape, random_bf16
from vortex_kernels.ops.attention import attention, mla_decode, paged_attention

_HEADS, _KV_HEADS, _DIM = 32, 8, 128
_EVEN = [4096] * 64
_RAGGED = [100_000, *(100 + 80 * i for i in range(61))]


def _table(lengths: Sequence[int], page: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The number of pages, the table and the lengths."""
    counts = [math.ceil(length / page) for length in lengths]
    rows = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return sum(counts), table, torch.tensor(lengths, dtype=torch.int32, device="cuda")


def _cache(lengths: Sequence[int], page: int) -> list[torch.Tensor]:
    pages, *indices = _table(lengths, page)
    return [*random_bf16(2, pages, page, _KV_HEADS, _DIM), *indices]


def _first_sequence(q: torch.Tensor, cache: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Its q, k and v with a batch, and without pages."""
    *caches, table, lengths = cache
    k, v = (x[table[0]].flatten(0, 1)[: int(lengths[0])].to(q.dtype) for x in caches)
    return [x.transpose(0, 1)[None].contiguous() for x in (q[: len(q) // len(lengths)], k, v)]


def _checked_decoding(name: str, cache: Sequence[Any], **scales: Any) -> timing.Work:
    q = random_bf16(len(cache[-1]), _HEADS, _DIM)
    work = functools.partial(paged_attention, q, *cache, **scales)
    first: list[Any] = _first_sequence(q, cache)
    check_close(name, work()[0], baselines.sdpa(*first)[0, :, 0])
    return work


def _decode(lengths: Sequence[int], page: int, name: str, ceilings: Ceilings) -> Result:
    work = _checked_decoding(name, _cache(lengths, page))
    return against_a_copy(name, work, 4 * sum(lengths) * _KV_HEADS * _DIM)


def _decode_fp8(name: str, ceilings: Ceilings) -> Result:
    wide = _cache(_EVEN, 16)
    narrow = [*(x.to(torch.float8_e4m3fn) for x in wide[:2]), *wide[2:]]
    one = torch.ones((), device="cuda")
    works = _checked_decoding(name, narrow, k_scale=one, v_scale=one), _checked_decoding(name, wide)
    result = timed(name, "ours, with a bf16 cache", timing.compare(*works))
    return with_bytes(result, 2 * narrow[0].nbytes, ceilings.copy_gbps)


def _prefill(name: str, ceilings: Ceilings) -> Result:
    shape = AttentionShape(name, 1, _HEADS, _KV_HEADS, 8192, _DIM, causal=True)
    q, cache = random_bf16(shape.length, _HEADS, _DIM), _cache([shape.length], 16)
    ours = functools.partial(paged_attention, q, *cache)
    unpaged = functools.partial(attention, *_first_sequence(q, cache), causal=True)
    check_close(name, ours(), unpaged()[0].transpose(0, 1))
    result = timed(name, "ours, without pages", timing.compare(ours, unpaged))
    return with_flops(result, shape.flops, ceilings)


def _mla(heads: int, queries: int, name: str, ceilings: Ceilings) -> Result:
    shape = AttentionShape(name, 128, heads, 1, 8192, 576, value_dim=512, query_len=queries)
    pages, *indices = _table([shape.length] * shape.batch, 64)
    q, rows = random_bf16(shape.batch * queries, heads, 576), random_bf16(pages, 64, 576)
    ours = functools.partial(mla_decode, q, rows, *indices, scale=576**-0.5)
    first_q, k, v = _first_sequence(q, [rows[:, :, None], rows[:, :, None, :512], *indices])
    expected = baselines.sdpa(first_q[:, None, :, -1], k, v)
    check_close(name, ours()[queries - 1], expected[0, 0])
    if queries == 1:
        return against_a_copy(name, ours, rows.nbytes)
    return against_a_gemm(name, ours, shape.flops, ceilings)


CASES: dict[str, Case] = {
    **{f"paged-{page}": functools.partial(_decode, _EVEN, page) for page in (1, 16, 256)},
    "paged-ragged": functools.partial(_decode, _RAGGED, 16),
    "paged-fp8": _decode_fp8,
    "paged-prefill": _prefill,
    "mla-decode-16": functools.partial(_mla, 16, 1),
    "mla-decode-128": functools.partial(_mla, 128, 2),
}
