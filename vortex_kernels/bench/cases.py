"""The attention cases, and the list of all cases. Each checks its result before it is timed."""

from __future__ import annotations

import functools

import torch

from vortex_kernels import timing
from vortex_kernels.bench import (
    baselines,
    host,
    mla,
    models,
    serving,
    short,
    sparse,
    startup,
    training,
    variants,
)
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, timed, with_bytes, with_flops
from vortex_kernels.bench.shapes import (
    ATTENTION,
    DECODE,
    LENGTHS,
    WIDE,
    AttentionShape,
)
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.attention.call.options import KernelName, Precision


def _against_sdpa(
    shape: AttentionShape,
    precision: Precision,
    name: str,
    ceilings: Ceilings,
    dtype: torch.dtype = torch.bfloat16,
    kernel: KernelName = None,
) -> Result:
    """The portable kernel is set against the back end that uses the same instructions."""
    q, k, v = shape.tensors(dtype=dtype)
    ours = functools.partial(
        attention, q, k, v, causal=shape.causal, precision=precision, kernel=kernel
    )
    baseline = baselines.flash_attention_2 if kernel else baselines.sdpa
    theirs = functools.partial(baseline, q, k, v, shape.causal)
    check_close(name, ours(), theirs(), "fp32" if dtype == torch.float32 else precision)
    label = "SDPA's FlashAttention 2" if kernel else "SDPA"
    result = timed(name, label, timing.compare(ours, theirs))
    if name in DECODE:
        return with_bytes(result, k.nbytes + v.nbytes, ceilings.copy_gbps)
    return with_flops(result, shape.flops, ceilings)


def _masked(additive: bool, name: str, ceilings: Ceilings) -> Result:
    shape = ATTENTION["4k"]
    q, k, v = shape.tensors()
    if additive:
        seen, mask = 1.0, torch.randn(1, shape.heads, shape.length, shape.length).to(q)
    else:
        seen = 0.75
        visible = torch.arange(shape.length, device=q.device) < seen * shape.length
        mask = visible.repeat(shape.batch, 1, 1, 1)
    ours = functools.partial(attention, q, k, v, mask=mask)
    theirs = functools.partial(baselines.sdpa, q, k, v, mask=mask)
    check_close(name, ours(), theirs())
    result = timed(name, "SDPA with the mask", timing.compare(ours, theirs))
    return with_flops(result, seen * shape.flops, ceilings)


def _window(name: str, ceilings: Ceilings) -> Result:
    shape, keys = ATTENTION["llama"], 1024
    q, k, v = shape.tensors()
    full = functools.partial(attention, q, k, v, causal=True)
    ours = functools.partial(full, window=(keys - 1, 0))
    band = torch.ones(shape.length, shape.length, dtype=torch.bool, device=q.device)
    band = band.tril().triu(1 - keys)
    check_close(name, ours()[:, :1], baselines.sdpa(q[:, :1], k[:, :1], v[:, :1], mask=band))
    result = timed(name, "ours, full causal", timing.compare(ours, full))
    return with_flops(result, 2 * shape.flops * band.float().mean().item(), ceilings)


def _static(shape: AttentionShape, name: str, ceilings: Ceilings) -> Result:
    q, k, v = shape.tensors()
    dynamic = functools.partial(attention, q, k, v, causal=shape.causal)
    ours = functools.partial(dynamic, static=True)
    check_close(name, ours(), baselines.sdpa(q, k, v, shape.causal))
    result = timed(name, "ours, run-time lengths", timing.compare(ours, dynamic))
    return with_flops(result, shape.flops, ceilings)


_PRECISIONS: tuple[Precision, ...] = ("exact", "int8")
_INT8: dict[str, Case] = {
    f"int8-{name}": functools.partial(_against_sdpa, s, "int8") for name, s in ATTENTION.items()
}
_INT8_HEADLINE = [f"int8-{name}" for name in ("4k", "16k", "llama", "flux", "wan", "cogvideo")]

DEFAULT: dict[str, Case] = {
    **{
        name: functools.partial(_against_sdpa, s, "exact")
        for name, s in (ATTENTION | DECODE).items()
    },
    **{name: _INT8[name] for name in _INT8_HEADLINE},
    "4k-padded": functools.partial(_masked, False),
    "4k-bias": functools.partial(_masked, True),
    "llama-window": _window,
    **{name: mla.CASES[name] for name in ("mla-4k", "concat-8k", "concat-32k")},
    "host-attention": host.CASES["host-attention"],
    "host-concat": mla.host_concat,
}
# These compile a good deal, so they run only when named.
GROUPS: dict[str, dict[str, Case]] = {
    "int8": _INT8,
    "mla-all": mla.CASES,
    "portable": {
        f"{prefix}-{name}": functools.partial(
            _against_sdpa, ATTENTION[name], precision, kernel="portable"
        )
        for prefix, precision in zip(("portable", "portable-int8"), _PRECISIONS, strict=True)
        for name in ("4k", "llama", "cogvideo")
    },
    "wide": {
        **{name: functools.partial(_against_sdpa, s, "exact") for name, s in WIDE.items()},
        **{
            f"fp32-{name}": functools.partial(
                _against_sdpa, (ATTENTION | WIDE)[name], "exact", dtype=torch.float32
            )
            for name in ("4k", "gpt2", "d32", *WIDE)
        },
    },
    "lengths": {
        f"{precision}-len-{length}": functools.partial(_against_sdpa, shape, precision)
        for length, shape in LENGTHS.items()
        for precision in _PRECISIONS
    },
    "static": {f"static-{name}": functools.partial(_static, s) for name, s in ATTENTION.items()},
    "short": short.CASES,
    "host": host.CASES | {"host-concat": mla.host_concat},
    "training": training.CASES,
    "variants": variants.CASES,
    "serving": serving.CASES,
    "sparse": sparse.CASES,
    "models": models.CASES,
    "startup": {
        "cold-concat": startup.cold_concat,
        "warm-concat": functools.partial(startup.warm_load, "concat"),
        "warm-attention": functools.partial(startup.warm_load, "attention"),
        "warm-variant": functools.partial(startup.warm_load, "variant"),
    },
    "toolkit": {
        **{
            f"{stage}-{peer}": functools.partial(startup.against_peer, "ours", stage, peer)
            for peer in startup.PEERS
            for stage in ("cold", "warm", "call")
        },
        **{
            f"{stage}-load-inline": functools.partial(startup.against_peer, "lean", stage, "torch")
            for stage in ("cold", "warm", "call")
        },
        "autotune-16": startup.sixteen_candidates,
    },
}
