"""Attention on a cache of shuffled pages. Each case checks its result before it is timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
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
    with_flops,
)
from vortex_kernels.bench.shapes import AttentionShape, random_bf16
from vortex_kernels.ops.attention import attention, mla_decode, paged_attention

_Work = Callable[..., torch.Tensor]

_USUAL, _WIDE = (32, 8, 128), (32, 4, 512)  # The heads of q and of K, and the head dim.
_PROMPT, _OWN, _PREFILL = 16_384, 256, 8192
_MLA_BATCH, _MLA_KEYS = 128, 8192
_EVEN = [4096] * 64
_RAGGED = [100_000, *(100 + 80 * i for i in range(61))]


def _table(lengths: Sequence[int], page: int) -> tuple[int, torch.Tensor, torch.Tensor]:
    """The number of pages, the table and the lengths."""
    counts = [math.ceil(length / page) for length in lengths]
    rows = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    return sum(counts), table, torch.tensor(lengths, dtype=torch.int32, device="cuda")


def _cache(lengths: Sequence[int], page: int, heads: Sequence[int] = _USUAL) -> list[torch.Tensor]:
    pages, *indices = _table(lengths, page)
    return [*random_bf16(2, pages, page, *heads[1:]), *indices]


def _first_sequence(q: torch.Tensor, cache: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Its q, k and v with a batch, and without pages."""
    *caches, table, lengths = cache
    k, v = (x[table[0]].flatten(0, 1)[: int(lengths[0])].to(q.dtype) for x in caches)
    return [x.transpose(0, 1)[None].contiguous() for x in (q[: len(q) // len(lengths)], k, v)]


def _decoding(name: str, cache: Sequence[Any], **options: Any) -> _Work:
    q = random_bf16(len(cache[-1]), _USUAL[0], cache[0].shape[-1])
    work = functools.partial(paged_attention, q, *cache, **options)
    first: list[Any] = _first_sequence(q, cache)
    check_close(name, work()[0], baselines.sdpa(*first)[0, :, 0])
    return work


def _decode(
    lengths: Sequence[int], page: int, heads: Sequence[int], name: str, ceilings: Ceilings
) -> Result:
    work = _decoding(name, _cache(lengths, page, heads))
    return against_a_copy(name, work, 4 * sum(lengths) * math.prod(heads[1:]))


def _decode_fp8(lengths: Sequence[int], heads: Sequence[int], name: str, _: Ceilings) -> Result:
    cache, one = _cache(lengths, 16, heads), torch.ones((), device="cuda")
    cache[:2] = (x.to(torch.float8_e4m3fn) for x in cache[:2])
    work = _decoding(name, cache, k_scale=one, v_scale=one)
    return against_a_copy(name, work, 2 * cache[0].nbytes)


def _shared(group: int, name: str, ceilings: Ceilings) -> Result:
    k, v, table, lengths = _cache([_PROMPT + _OWN] * 64, 16)
    shared, pages = table.clone(), _PROMPT // 16
    shared[:, :pages] = table[::group, :pages].repeat_interleave(group, 0)
    ours, apart = (_decoding(name, [k, v, each, lengths]) for each in (shared, table))
    return timed(name, "ours, with nothing shared", timing.compare(ours, apart))


def _prefilling(name: str, heads: Sequence[int]) -> tuple[_Work, timing.Work]:
    """Returns a prompt's attention in pages, and without them."""
    q, cache = random_bf16(_PREFILL, heads[0], heads[2]), _cache([_PREFILL], 16, heads)
    ours = functools.partial(paged_attention, q, *cache)
    unpaged = functools.partial(attention, *_first_sequence(q, cache), causal=True)
    check_close(name, ours(), unpaged()[0].transpose(0, 1))
    return ours, unpaged


def _prefill(heads: Sequence[int], name: str, ceilings: Ceilings) -> Result:
    shape = AttentionShape(name, 1, heads[0], heads[1], _PREFILL, heads[2], causal=True)
    result = timed(name, "ours, without pages", timing.compare(*_prefilling(name, heads)))
    return with_flops(result, shape.flops, ceilings)


def _mla_decoding(name: str, heads: int, queries: int) -> _Work:
    pages, *indices = _table([_MLA_KEYS] * _MLA_BATCH, 64)
    q, rows = random_bf16(_MLA_BATCH * queries, heads, 576), random_bf16(pages, 64, 576)
    ours = functools.partial(mla_decode, q, rows, *indices, scale=576**-0.5)
    first_q, k, v = _first_sequence(q, [rows[:, :, None], rows[:, :, None, :512], *indices])
    expected = baselines.sdpa(first_q[:, None, :, -1], k, v)
    check_close(name, ours()[queries - 1], expected[0, 0])
    return ours


def _mla(heads: int, queries: int, name: str, ceilings: Ceilings) -> Result:
    ours = _mla_decoding(name, heads, queries)
    if queries == 1:
        return against_a_copy(name, ours, _MLA_BATCH * _MLA_KEYS * 576 * 2)
    sizes = _MLA_BATCH, heads, 1, _MLA_KEYS, 576
    shape = AttentionShape(name, *sizes, value_dim=512, query_len=queries)
    return against_a_gemm(name, ours, shape.flops, ceilings)


def _invariant(make: Callable[[str], _Work], name: str, ceilings: Ceilings) -> Result:
    usual = make(name)
    ours = functools.partial(usual, batch_invariant=True)
    check_close(name, ours(), usual())
    return timed(name, "ours, by default", timing.compare(ours, usual))


_INVARIANT: dict[str, Callable[[str], _Work]] = {
    "16": lambda name: _decoding(name, _cache(_EVEN, 16)),
    "ragged": lambda name: _decoding(name, _cache(_RAGGED, 16)),
    "alone": lambda name: _decoding(name, _cache([8192], 16)),
    "prefill": lambda name: _prefilling(name, _USUAL)[0],
    "mla-16": lambda name: _mla_decoding(name, 16, 1),
    "mla-128": lambda name: _mla_decoding(name, 128, 2),
}
CASES: dict[str, Case] = {
    **{f"paged-{page}": functools.partial(_decode, _EVEN, page, _USUAL) for page in (1, 16, 256)},
    "paged-ragged": functools.partial(_decode, _RAGGED, 16, _USUAL),
    "paged-fp8": functools.partial(_decode_fp8, _EVEN, _USUAL),
    "paged-prefill": functools.partial(_prefill, _USUAL),
    **{f"paged-shared-{group}": functools.partial(_shared, group) for group in (64, 8)},
    "paged-d512": functools.partial(_decode, _EVEN, 16, _WIDE),
    "paged-d512-fp8": functools.partial(_decode_fp8, _EVEN, _WIDE),
    "paged-d512-prefill": functools.partial(_prefill, _WIDE),
    "mla-decode-16": functools.partial(_mla, 16, 1),
    "mla-decode-128": functools.partial(_mla, 128, 2),
    **{f"invariant-{x}": functools.partial(_invariant, make) for x, make in _INVARIANT.items()},
}
