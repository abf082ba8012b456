"""Attention variants, against torch's compiled FlexAttention. Each checks its result first."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines, training
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, timed, with_flops
from vortex_kernels.bench.shapes import ATTENTION, AttentionShape
from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.attention import attention, create_block_mask, flex_attention

_SHAPE = ATTENTION["16k"]
_TOKENS, _BLOCK, _BLOCK_MASK_TOKENS = _SHAPE.length, 128, 2**17
_VIDEO = AttentionShape("", 1, 12, 12, 32_768, 128)
_TABLED = AttentionShape("", 2, 12, 12, 4096, 64)
_INDICES = {  # Each takes a query and a key to one of 65 entries.
    "strided": lambda i, j: (i + 3 * j) % 65,
    "relative": lambda i, j: (i - j).clamp(-32, 32) + 32,
    "scattered": lambda i, j: (i * j + i // 8) % 65,
    "two": lambda i, j: j % 2,
}
_BASELINE = "compiled FlexAttention"


class _Variant(NamedTuple):
    mask_mod: Callable[..., Any]
    score_mod: Callable[..., Any] | None = None

    def block_mask(self) -> Any:
        return create_block_mask(self.mask_mod, None, None, _TOKENS, _TOKENS)


def _documents(tokens: int = _TOKENS) -> _Variant:
    """Causal, and cut at random places into documents of 2,048 tokens on average."""
    cuts = sorted(random.Random(0).sample(range(1, tokens), tokens // 2048 - 1))
    lengths = [end - start for start, end in itertools.pairwise([0, *cuts, tokens])]
    ids = torch.repeat_interleave(torch.tensor(lengths, device="cuda"))
    return _Variant(lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k))


def _neighbours() -> _Variant:
    """The nearest 13 x 13 on a grid of 128 x 128."""

    def near(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (query.clamp(6, 121) - key).abs() <= 6

    return _Variant(lambda b, h, q, k: near(q // 128, k // 128) & near(q % 128, k % 128))


def _blocks() -> _Variant:
    """A random fifth of the blocks, and those on the diagonal."""
    side = _TOKENS // _BLOCK
    draws = torch.rand(side, side, generator=torch.Generator().manual_seed(0))
    kept = (draws < 0.2).fill_diagonal_(True).cuda()
    return _Variant(lambda b, h, q, k: kept[q // _BLOCK, k // _BLOCK])


def _alibi() -> _Variant:
    heads = _SHAPE.heads
    return _Variant(
        lambda b, h, q, k: q >= k,
        lambda score, b, h, q, k: score + (k - q) * torch.exp2(-8.0 * (h + 1) / heads),
    )


_VARIANTS = {"documents": _documents, "neighbours": _neighbours, "blocks": _blocks, "alibi": _alibi}


def _ours_and_torchs(ours: Callable[..., Any]) -> tuple[Any, Any]:
    from torch.nn.attention import flex_attention as torchs

    torch.compiler.reset()  # Or the cases together would pass its limit on recompiles.
    return ours, torch.compile(getattr(torchs, ours.__name__), dynamic=False, fullgraph=True)


def _forward(make: Callable[[], _Variant], name: str, ceilings: Ceilings) -> Result:
    variant, qkv = make(), _SHAPE.tensors()
    block_mask = variant.block_mask()
    ours, theirs = (
        functools.partial(each, *qkv, variant.score_mod, block_mask)
        for each in _ours_and_torchs(flex_attention)
    )
    check_close(name, ours(), theirs())
    result = timed(name, _BASELINE, timing.compare(ours, theirs))
    return with_flops(result, _SHAPE.flops * (1 - block_mask.sparsity() / 100), ceilings)


def _both_passes(make: Callable[[], _Variant], name: str, ceilings: Ceilings) -> Result:
    variant, qkv = make(), [x.requires_grad_() for x in _SHAPE.tensors()]
    given = {"score_mod": variant.score_mod, "block_mask": variant.block_mask()}
    seed = torch.randn_like(qkv[0])
    ours, theirs = (
        functools.partial(training.both_passes, functools.partial(each, **given), qkv, seed)
        for each in _ours_and_torchs(flex_attention)
    )
    training.check_gradients(name, ours(), theirs())
    return timed(name, _BASELINE, training.compare(ours, theirs))


def _as_a_tensor(name: str, ceilings: Ceilings) -> Result:
    variant, (q, k, v) = _blocks(), _SHAPE.tensors()
    places = torch.arange(_TOKENS, device="cuda")
    mask = variant.mask_mod(0, 0, places[:, None], places)
    unmasked = functools.partial(attention, q, k, v)
    ours = functools.partial(unmasked, mask=mask)
    check_close(name, ours(), baselines.sdpa(q, k, v, mask=mask))
    return timed(name, "ours, with no mask", timing.compare(ours, unmasked))


def _in_8_bits(name: str, ceilings: Ceilings) -> Result:
    q, k, v = _SHAPE.tensors()
    exact = functools.partial(flex_attention, q, k, v, block_mask=_blocks().block_mask())
    ours, theirs = functools.partial(exact, precision="int8"), lambda: baselines.sdpa(q, k, v)
    check_close(name, ours(), exact(), "int8")
    return timed(name, "SDPA with no mask", timing.compare(ours, theirs))


def _blocks_of_64(precision: Any, trains: bool, name: str, ceilings: Ceilings) -> Result:
    """Each row of blocks has its own random 16% of them, in order, as in a video model."""
    from torch.nn.attention.flex_attention import BlockMask

    qkv, side = [x.requires_grad_(trains) for x in _VIDEO.tensors()], _VIDEO.length // 64
    lists = torch.rand(1, _VIDEO.heads, side, side, device="cuda").argsort().int()
    count = round(0.16 * side)
    lists[..., :count] = lists[..., :count].sort().values
    counts = lists.new_full(lists.shape[:3], count)
    block_mask = BlockMask.from_kv_blocks(counts, lists, BLOCK_SIZE=64)
    attend: Any = functools.partial(flex_attention, block_mask=block_mask, precision=precision)
    kept = block_mask.to_dense()[0, 0].bool()
    mask = kept.repeat_interleave(64, 0).repeat_interleave(64, 1)
    first_head = [x[:, :1] for x in qkv]
    masked: Any = functools.partial(baselines.sdpa, mask=mask)
    dense: Any = baselines.sdpa
    if trains:
        seed = torch.randn_like(qkv[0])
        ours, theirs = (
            functools.partial(training.both_passes, each, qkv, seed) for each in (attend, dense)
        )
        expected = training.both_passes(masked, first_head, seed[:, :1])
        training.check_gradients(name, [x[:, :1] for x in ours()], expected)
    else:
        ours, theirs = (functools.partial(each, *qkv) for each in (attend, dense))
        check_close(name, ours()[:, :1], masked(*first_head), precision)
    return timed(name, "SDPA with no mask", training.compare(ours, theirs))


def _learned_table(index: Callable[..., Any], name: str, ceilings: Ceilings) -> Result:
    """The gradient is checked against SDPA's with the same bias as a tensor, on fewer tokens."""
    qkv, fixed = [x.requires_grad_() for x in _TABLED.tensors()], torch.randn(12, 65).cuda()
    learned, seed = fixed.clone().requires_grad_(), torch.randn_like(qkv[0])

    def with_table(table: torch.Tensor) -> Callable[..., Any]:
        return lambda q, k, v, *_: flex_attention(
            q, k, v, lambda score, b, h, i, j: score + table[h, index(i, j)]
        )

    def with_bias(q: Any, k: Any, v: Any, table: Any) -> torch.Tensor:
        places = torch.arange(q.shape[2], device="cuda")
        bias = table[:, index(*torch.meshgrid(places, places, indexing="ij"))]
        return baselines.sdpa(q.float(), k.float(), v.float(), mask=bias[None])

    few = [x[:, :, :512] for x in qkv] + [learned], seed[:, :, :512]
    training.check_gradients(
        name, *(training.both_passes(each, *few) for each in (with_table(learned), with_bias))
    )
    ours = functools.partial(training.both_passes, with_table(learned), [*qkv, learned], seed)
    theirs = functools.partial(training.both_passes, with_table(fixed), qkv, seed)
    return timed(name, "ours, with a fixed table", training.compare(ours, theirs))


def _block_mask(name: str, ceilings: Ceilings) -> Result:
    given = _documents(_BLOCK_MASK_TOKENS).mask_mod, None, None, *[_BLOCK_MASK_TOKENS] * 2
    ours, theirs = (functools.partial(each, *given) for each in _ours_and_torchs(create_block_mask))
    if not torch.equal(ours().kv_indices, theirs().kv_indices):
        raise WrongResult(f"{name}: the lists differ from torch's")
    return timed(name, "torch's, compiled", timing.compare(ours, theirs))


CASES: dict[str, Case] = {
    **{f"flex-{name}": functools.partial(_forward, make) for name, make in _VARIANTS.items()},
    **{f"train-{name}": functools.partial(_both_passes, make) for name, make in _VARIANTS.items()},
    "blocks-as-tensor": _as_a_tensor,
    "blocks-int8": _in_8_bits,
    "blocks-64": functools.partial(_blocks_of_64, "exact", False),
    "blocks-64-int8": functools.partial(_blocks_of_64, "int8", False),
    "train-blocks-64": functools.partial(_blocks_of_64, "exact", True),
    **{f"table-{name}": functools.partial(_learned_table, f) for name, f in _INDICES.items()},
    "block-mask-128k": _block_mask,
}
