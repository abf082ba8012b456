"""Sparse MLA, with 2,048 random keys of 32,768. Each case checks its result before it is timed."""

from __future__ import annotations

import functools
from typing import Any

import torch

from vortex_kernels.bench import baselines
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, against_a_copy, against_a_gemm, check_close
from vortex_kernels.bench.shapes import random_bf16
from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.attention import select_keys, sparse_mla
from vortex_kernels.ops.attention.call.keys import rows

_KEYS, _CHOSEN, _PREFILL, _PAGE = 32_768, 2048, 4096, 64
_WIDTH, _VALUES, _INDEX_HEADS, _INDEX_WIDTH = 576, 512, 64, 128
_SCALE = _WIDTH**-0.5


def _indices(tokens: int) -> torch.Tensor:
    return torch.rand(tokens, _KEYS, device="cuda").argsort()[:, :_CHOSEN].int().contiguous()


def _fp8_pages(sequences: int, size: int) -> torch.Tensor:
    """Returns a cache in which each sequence has its own copy of some random rows."""
    one = torch.empty(_KEYS // _PAGE, _PAGE, size, dtype=torch.uint8, device="cuda")
    every = rows.places(one, torch.arange(_KEYS, device="cuda"))
    rows.write(one, every, torch.randn(_KEYS, rows.width(one), device="cuda"))
    return one.repeat(sequences, 1, 1)


def _last_by_sdpa(q: torch.Tensor, cache: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    k = rows.read(cache, rows.places(cache, indices[-1].long())).to(q.dtype)[None, None]
    return baselines.sdpa(q[None, -1:], k, k[..., :_VALUES])[0, 0]


def _checked(name: str, *inputs: torch.Tensor) -> Any:
    work = functools.partial(sparse_mla, *inputs, scale=_SCALE)
    check_close(name, work()[-1], _last_by_sdpa(*inputs))
    return work


def _flops(q: torch.Tensor, columns: int = _WIDTH + _VALUES) -> float:
    return 2 * q.shape[0] * q.shape[1] * _CHOSEN * columns


def _prefill(heads: int, name: str, ceilings: Ceilings) -> Result:
    q, cache = random_bf16(_PREFILL, heads, _WIDTH), random_bf16(_KEYS, _WIDTH)
    return against_a_gemm(name, _checked(name, q, cache, _indices(_PREFILL)), _flops(q), ceilings)


def _decode(sequences: int, queries: int, heads: int, name: str, ceilings: Ceilings) -> Result:
    tokens, size = sequences * queries, rows.V32.size
    firsts = torch.arange(tokens, dtype=torch.int32, device="cuda") // queries * _KEYS
    q, indices = random_bf16(tokens, heads, _WIDTH), _indices(tokens) + firsts[:, None]
    work = _checked(name, q, _fp8_pages(sequences, size), indices)
    if queries == 1:
        return against_a_copy(name, work, indices.numel() * size)
    return against_a_gemm(name, work, _flops(q), ceilings)


def _backward(name: str, ceilings: Ceilings) -> Result:
    inputs = [random_bf16(*x, _WIDTH).requires_grad_() for x in ((_PREFILL, 64), (_KEYS,))]
    q, cache, indices = *inputs, _indices(_PREFILL)
    out = sparse_mla(q, cache, indices, scale=_SCALE)
    upstream = torch.zeros_like(out)
    upstream[-1].normal_()
    work = functools.partial(torch.autograd.grad, out, inputs, upstream, retain_graph=True)
    expected = torch.autograd.grad(_last_by_sdpa(q, cache, indices), inputs, upstream[-1])
    for ours, theirs in zip(work(), expected, strict=True):
        check_close(name, ours, theirs)
    upstream.normal_()
    return against_a_gemm(name, work, _flops(q, 3 * _WIDTH + 2 * _VALUES), ceilings)


def _select(tokens: int, paged: bool, name: str, ceilings: Ceilings) -> Result:
    """The queries are the last of one sequence, or paged, each the last of its own."""
    q = random_bf16(tokens, _INDEX_HEADS, _INDEX_WIDTH).to(rows.FP8)
    weights = torch.randn(tokens, _INDEX_HEADS, device="cuda")
    k = _fp8_pages(tokens if paged else 1, rows.INDEXER.size)
    table = torch.randperm(len(k), dtype=torch.int32, device="cuda").view(-1, _KEYS // _PAGE)
    ends = torch.arange(_KEYS - tokens + 1, _KEYS + 1, dtype=torch.int32, device="cuda")
    options: Any = {"page_table": table} if paged else {"ends": ends}
    work = functools.partial(select_keys, q, k, weights, _CHOSEN, **options)
    keys = rows.read(k, (table[-1] if paged else table[0].sort().values,)).flatten(0, 1)
    logits = weights[-1] @ (q[-1].float() @ keys.T).relu()
    found, best = logits[work()[-1].unique()].sort().values, logits.topk(_CHOSEN).values.flip(0)
    if found.shape != best.shape or (found - best).abs().max() > 1e-3 * logits.std():
        raise WrongResult(f"{name}: the keys are not those of torch's top-k")
    if paged:
        return against_a_copy(name, work, k.nbytes)
    return against_a_gemm(name, work, 2 * _INDEX_HEADS * _INDEX_WIDTH * int(ends.sum()), ceilings)


CASES: dict[str, Case] = {
    **{f"sparse-{heads}": functools.partial(_prefill, heads) for heads in (128, 64, 16)},
    "sparse-decode-128": functools.partial(_decode, 128, 2, 128),
    "sparse-decode-16": functools.partial(_decode, 64, 1, 16),
    "sparse-backward": _backward,
    "select-prefill": functools.partial(_select, _PREFILL, False),
    "select-decode": functools.partial(_select, 64, True),
}
