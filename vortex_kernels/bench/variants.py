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
from vortex_kernels.bench.shapes import ATTENTION
from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.attention import attention, create_block_mask, flex_attention

_SHAPE = ATTENTION["16k"]
_TOKENS, _BLOCK, _BLOCK_MASK_TOKENS = _SHAPE.length, 128, 2**17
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
    "block-mask-128k": _block_mask,
}
