"""Attention's backward pass, alone and after its forward pass. Each checks its gradients first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from vortex_kernels import timing
from vortex_kernels.bench import baselines
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, on_our_kernels, timed, with_flops
from vortex_kernels.bench.shapes import ATTENTION, AttentionShape, document_lengths, random_bf16
from vortex_kernels.integrations.sdpa import sdpa
from vortex_kernels.ops.attention import attention, attention_varlen

_Attend = Callable[..., Any]

_SHAPES = {
    **{name: ATTENTION[name] for name in ("1k", "4k", "4k-causal", "16k", "llama", "gpt2")},
    "d64": AttentionShape("d64", 4, 32, 32, 4096, 64),
    **{name: ATTENTION[name] for name in ("d256", "mla")},
}
_GQA = AttentionShape("", 2, 32, 8, 4096, 128, causal=True)
_BERT = AttentionShape("", 32, 12, 12, 512, 64)
_WIDE = AttentionShape("", 1, 8, 8, 8192, 512, causal=True)
_PACKED_TOKENS = 32_768


def _leaves(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.requires_grad_() for x in tensors]


def check_gradients(name: str, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    for own, other in zip(ours, theirs, strict=False):
        check_close(name, own, other)


def _backward(
    shape: AttentionShape, name: str, ceilings: Ceilings, tokens_first: bool = False, **options: Any
) -> Result:
    qkv, portable = shape.tensors(), "kernel" in options
    qkv = _leaves(
        [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv] if tokens_first else qkv
    )
    q, k, v = qkv
    baseline: _Attend = baselines.flash_attention_2 if portable else baselines.sdpa
    outs = attention(q, k, v, causal=shape.causal, **options), baseline(q, k, v, shape.causal)
    seed = torch.randn_like(outs[0])
    ours, theirs = (
        functools.partial(torch.autograd.grad, out, qkv, seed, retain_graph=True) for out in outs
    )
    check_gradients(name, ours(), theirs())
    label = "SDPA's FlashAttention 2" if portable else "SDPA"
    return with_flops(timed(name, label, compare(ours, theirs)), 2.5 * shape.flops, ceilings)


def both_passes(attend: _Attend, leaves: Sequence[torch.Tensor], seed: torch.Tensor) -> Any:
    return torch.autograd.grad(attend(*leaves), leaves, seed)


def compare(ours: timing.Work, theirs: timing.Work) -> timing.Comparison:
    # Waking autograd's thread can take longer than a short pass, and would be timed as the GPU's.
    with torch.autograd.set_multithreading_enabled(False):
        return timing.compare(ours, theirs)


def through_sdpa(name: str, ceilings: Ceilings) -> Result:
    """With autograd as models use it, so that a short step waits for the host."""
    shape = ATTENTION[name.removeprefix("train-")]
    qkv = _leaves(shape.tensors())
    seed = torch.randn_like(qkv[0])
    ours, theirs = (
        functools.partial(both_passes, functools.partial(each, is_causal=shape.causal), qkv, seed)
        for each in (sdpa, F.scaled_dot_product_attention)
    )
    check_gradients(name, on_our_kernels(name, ours, "exact"), theirs())
    return timed(name, "SDPA", timing.compare(ours, theirs))


def _wide(name: str, ceilings: Ceilings) -> Result:
    qkv = _leaves(_WIDE.tensors())
    seed = torch.randn_like(qkv[0])
    ours, theirs = (
        functools.partial(both_passes, functools.partial(each, causal=True), qkv, seed)
        for each in (attention, baselines.sdpa)
    )
    check_gradients(name, ours(), theirs())
    return with_flops(timed(name, "SDPA", compare(ours, theirs)), 3.5 * _WIDE.flops, ceilings)


def _with_option(name: str, ceilings: Ceilings, sinks: bool = False, **options: Any) -> Result:
    """Against SDPA without the option. It is checked against the PyTorch formula, in fp32."""
    leaves = _leaves([*_GQA.tensors(), *[torch.randn(_GQA.heads, device="cuda")] * sinks])
    seed = torch.randn_like(leaves[0])

    def attend(q: Any, k: Any, v: Any, sinks: Any = None) -> torch.Tensor:
        return attention(q, k, v, causal=True, sinks=sinks, **options)

    ours = functools.partial(both_passes, attend, leaves, seed)
    first = _leaves([x.detach()[:1].float() if x.dim() > 1 else x for x in leaves])
    check_gradients(name, [x[:1] for x in ours()[:3]], both_passes(attend, first, seed[:1].float()))
    plain = functools.partial(baselines.sdpa, causal=True)
    theirs = functools.partial(both_passes, plain, leaves[:3], seed)
    return timed(name, "SDPA with no option", compare(ours, theirs))


def _with_dropout(name: str, ceilings: Ceilings) -> Result:
    """The two draw other masks, so it is checked without."""
    qkv, length = _leaves(_BERT.tensors()), _BERT.length
    seed, places = torch.randn_like(qkv[0]), torch.arange(length, device="cuda")
    ends = torch.linspace(length / 2, length, _BERT.batch, device="cuda")
    mask = places < ends[:, None, None, None]

    def works(dropout_p: float) -> list[Any]:
        ours = functools.partial(attention, mask=mask, dropout_p=dropout_p)
        theirs = functools.partial(
            F.scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout_p
        )
        return [functools.partial(both_passes, each, qkv, seed) for each in (ours, theirs)]

    check_gradients(name, *(work() for work in works(0)))
    return timed(name, "SDPA", compare(*works(0.1)))


def _packed(batches: int, name: str, ceilings: Ceilings) -> Result:
    """Each call takes the next of `batches` sets of lengths."""
    from torch.nn.attention.varlen import varlen_attn

    qkv = _leaves([random_bf16(_PACKED_TOKENS, heads, 128) for heads in (32, 8, 8)])
    seed, sets = torch.randn_like(qkv[0]), []
    for index in range(batches):
        lengths = document_lengths(_PACKED_TOKENS, index)
        starts = torch.tensor([0, *itertools.accumulate(lengths)], device="cuda").int()
        sets.append((starts, starts, max(lengths), max(lengths)))

    def work(attend: _Attend, **options: Any) -> Any:
        lengths = itertools.cycle(sets)
        return lambda: both_passes(lambda *x: attend(*x, *next(lengths), **options), qkv, seed)

    # Later versions of torch must be told of GQA.
    gqa = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__code__.co_varnames else {}
    ours, theirs = (
        work(attention_varlen, causal=True),
        work(varlen_attn, window_size=(-1, 0), **gqa),
    )
    check_gradients(name, ours(), theirs())
    return timed(name, "torch's FlashAttention 2", compare(ours, theirs))


_MODES: dict[str, dict[str, Any]] = {
    "deterministic": {"deterministic": True},
    "portable": {"kernel": "portable"},
}
CASES: dict[str, Case] = {
    **{f"backward-{name}": functools.partial(_backward, shape) for name, shape in _SHAPES.items()},
    **{
        f"backward-{mode}-{name}": functools.partial(_backward, _SHAPES[name], **options)
        for mode, options in _MODES.items()
        for name in ("4k", "llama")
    },
    "backward-16k-bshd": functools.partial(_backward, _SHAPES["16k"], tokens_first=True),
    "train-d512": _wide,
    "train-softcap": functools.partial(_with_option, softcap=50.0),
    "train-window": functools.partial(_with_option, window=(1023, 0)),
    "train-sinks": functools.partial(_with_option, sinks=True),
    "train-dropout": _with_dropout,
    "train-packed": functools.partial(_packed, 1),
    "train-packed-new": functools.partial(_packed, 500),
}
