"""Plans attention on a cache of pages, and is its torch operator."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from vortex_kernels import tracing
from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops import checks, plans
from vortex_kernels.ops.attention import gpus, limits, planner
from vortex_kernels.ops.attention.layout import WIDEST_ON_CHIP
from vortex_kernels.ops.attention.operators import band_for_schema
from vortex_kernels.ops.attention.options import Options, parse
from vortex_kernels.ops.attention.paged import reference
from vortex_kernels.ops.attention.paged import tensors as paged
from vortex_kernels.ops.attention.paged.tensors import PagedTensors
from vortex_kernels.ops.attention.problem import Pages, Problem, packed_class
from vortex_kernels.ops.attention.selection.choice import choose
from vortex_kernels.ops.attention.tensors import Result, Sizes, check_sinks, check_slopes

_Run = Callable[[PagedTensors, Any], Result]  # Takes max_seqlen_q too.
_STARTS = "cu_seqlens_q"


def plan_for(tensors: PagedTensors, given: dict[str, Any]) -> _Run:
    """Checks the tensors and the options, and launches nothing.

    `given` has keywords of `options.parse`, the scales that are numbers, and `value_dim`.
    """
    if tracing.is_traced():
        return lambda tensors, longest: _traced(tensors, longest, **given)
    return _eager(tensors, given)


def _eager(tensors: PagedTensors, given: dict[str, Any]) -> _Run:
    key = paged.key_of(tensors, given)
    run = planner.memo.get(key) or plans.remember(planner.memo, key, _plan(tensors, **given))
    if tensors.alibi_slopes is not None:  # A plan serves any number of sequences.
        check_slopes(tensors.alibi_slopes, tensors.q, len(tensors.key_lengths))
    return run


def _plan(tensors: PagedTensors, k_scale: Any, v_scale: Any, value_dim: Any, **given: Any) -> _Run:
    paged.check(tensors, {"q": tensors.q}, _STARTS)
    sizes, device = _check_sizes(tensors, value_dim), tensors.q.device
    options = parse(sizes.head_dim, **given)
    pages = Pages(
        size=0 if tensors.page_table is None else tensors.k_cache.shape[1],
        fp8=tensors.k_cache.dtype == paged.FP8,
        latent=tensors.v_cache is None,
        offsets=tensors.starts is not None,
        k_scaling=paged.scaling("k_scale", tensors, k_scale),
        v_scaling=paged.scaling("v_scale", tensors, v_scale),
    )
    on_gpu = _on_gpu(tensors, sizes, options, pages) if device.type == "cuda" else None

    def run(tensors: PagedTensors, longest: Any) -> Result:
        tokens = tensors.q.shape[0]
        sequences = paged.check_counts(tensors, tokens, _STARTS)
        if longest is not None and not (
            isinstance(longest, numbers.Integral) and int(longest) >= 0
        ):
            raise UnsupportedInput(f"max_seqlen_q is {longest!r}; accepted: an int from 0 up")
        if on_gpu is None or not tokens or not sequences:
            return reference.attend(tensors, sizes.value_dim, options, pages)
        if not pages.offsets:
            longest = tokens // sequences
        elif longest is None:
            longest = tokens - sequences + 1
        return on_gpu(tensors, packed_class(max(1, int(longest))))

    return run


def _on_gpu(tensors: PagedTensors, sizes: Sizes, options: Options, pages: Pages) -> _Run:
    device, gpu = tensors.q.device, gpus.describe(tensors.q.device)
    limits.check_gpu(gpu)
    sink_dtype = None if tensors.sinks is None else tensors.sinks.dtype
    problem = Problem(
        gpu, tensors.q.dtype, sizes, options, None, sink_dtype, order=(0, 1, 2), pages=pages
    )
    if isinstance(slopes := tensors.alibi_slopes, torch.Tensor):
        problem = problem._replace(alibi_rank=slopes.dim())
    copied = paged.readable(tensors) is not None

    @functools.cache
    def bound(longest: int) -> Any:
        own = problem._replace(sizes=sizes._replace(query_len=longest), packed_tokens=longest)
        return planner.bind(choose(own), device)

    return lambda given, longest: bound(longest)((copied and paged.readable(given)) or given)


def _check_sizes(tensors: PagedTensors, value_dim: Any) -> Sizes:
    """The lengths are left at what stands for any."""
    checks.check_axes("q", tensors.q, "tokens", "heads", "dim")
    (_, heads, head_dim), kv_heads = tensors.q.shape, paged.kv_heads(tensors)
    if (width := tensors.k_cache.shape[-1]) != head_dim:
        raise UnsupportedInput(f"q has head dim {head_dim}, but the cache's keys have {width}")
    if not heads or heads % kv_heads:
        raise UnsupportedInput(
            f"q has {heads} heads; accepted: a multiple of the cache's {kv_heads}"
        )
    check_sinks(tensors.sinks, heads)
    if tensors.v_cache is not None:
        value_dim = tensors.v_cache.shape[-1]
    elif not isinstance(value_dim, numbers.Integral) or value_dim not in range(8, head_dim + 1, 8):
        raise UnsupportedInput(
            f"value_dim is {value_dim!r}; accepted: a multiple of 8, up to the cache's {head_dim}"
        )
    fp8 = tensors.k_cache.dtype == paged.FP8
    widest, where = (WIDEST_ON_CHIP, " in FP8") if fp8 else (limits.MAX_DIM, "")
    if (dim := max(head_dim, value_dim)) > widest or (fp8 and value_dim % 16):
        raise UnsupportedInput(
            f"the cache has head dim {dim}; accepted{where}: multiples of {8 + 8 * fp8} to {widest}"
        )
    return Sizes(1, heads, kv_heads, 1, limits.MAX_TOKENS, head_dim, int(value_dim))


def _traced(
    tensors: PagedTensors, longest: Any, k_scale: Any, v_scale: Any, value_dim: Any, **given: Any
) -> Result:
    checks.refuse_gradients(tensors._asdict())
    if not torch.compiler.is_compiling():  # The schema's own errors would not say what is accepted.
        parse(1, **given)
    named = band_for_schema(given) | {
        "k_scale": k_scale,
        "v_scale": v_scale,
        "value_dim": value_dim,
        "alibi_slopes": tensors.alibi_slopes,
    }
    return _operator(*tensors[:_TENSORS], longest, *[named[name] for name in _OPTIONS])


def _run_operator(*arguments: Any) -> Result:
    longest, *options = arguments[_TENSORS:]
    given = dict(zip(_OPTIONS, options, strict=True))
    given["window"] = given.pop("left"), given.pop("right")
    given |= {"causal": given["causal"] or False, "return_lse": True}
    tensors = PagedTensors(*arguments[:_TENSORS])._replace(alibi_slopes=given.pop("alibi_slopes"))
    return _eager(tensors, given)(tensors, longest)


def _fake(*arguments: Any) -> Result:
    tensors = PagedTensors(*arguments[:_TENSORS])
    q, given = tensors.q, dict(zip(_OPTIONS, arguments[_TENSORS + 1 :], strict=True))
    width = given["value_dim"] if tensors.v_cache is None else tensors.v_cache.shape[-1]
    return q.new_empty(*q.shape[:2], width), q.new_empty(q.shape[:2], dtype=torch.float32)


_TENSORS = PagedTensors._fields.index("q") + 1
# Exported programs hold the schema, so only append to this, and give what is new a default.
_OPTIONS = {
    "k_scale": "float?",
    "v_scale": "float?",
    "value_dim": "SymInt?",
    "causal": "str?",
    "scale": "float?",
    "left": "SymInt?",
    "right": "SymInt?",
    "softcap": "float?",
    "kernel": "str?",
    "alibi_slopes": "Tensor?",
}
_operator = tracing.operator(
    "paged_attention",
    "(Tensor k_cache, Tensor? v_cache, Tensor? k_scales, Tensor? v_scales, Tensor? sinks, "
    "Tensor? page_table, Tensor key_lengths, Tensor? cu_seqlens_q, Tensor q, SymInt? max_seqlen_q, "
    f"{', '.join(f'{kind} {name}' for name, kind in _OPTIONS.items())}) -> (Tensor, Tensor)",
    _run_operator,
    _fake,
)
