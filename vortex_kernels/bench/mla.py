"""The cases of multi-head latent attention. Each checks its result before it is timed."""

from __future__ import annotations

import functools

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines
from vortex_kernels.bench.results import Ceilings, Result
from vortex_kernels.bench.rows import Case, check_close, timed, with_bytes, with_flops
from vortex_kernels.bench.shapes import AttentionShape, concat_tensors, random_bf16
from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.attention import mla_attention
from vortex_kernels.ops.mla import concat_mla_absorb_q, concat_mla_k


def _prefill(tokens: int, precision: str, name: str, ceilings: Ceilings) -> Result:
    q, kv, k_rope = (random_bf16(tokens, *shape) for shape in ((128, 192), (128, 256), (1, 64)))
    k, (k_nope, v) = torch.empty_like(q), kv.split(128, -1)
    batched = [x.transpose(0, 1)[None] for x in (q, k, v)]

    def theirs() -> torch.Tensor:
        concat_mla_k(k, k_nope, k_rope)
        return baselines.sdpa(batched[0], batched[1], batched[2], causal=True)

    ours = functools.partial(mla_attention, q, k_nope, k_rope, v, precision=precision)
    check_close(name, ours(), theirs()[0].transpose(0, 1), precision)
    result = timed(name, "our concat, then SDPA", timing.compare(ours, theirs))
    shape = AttentionShape(name, 1, 128, 128, tokens, 192, causal=True, value_dim=128)
    return with_flops(result, shape.flops, ceilings)


def _concat(tokens: int, name: str, ceilings: Ceilings) -> Result:
    k, k_nope, k_rope = tensors = concat_tensors(tokens)
    ours = functools.partial(concat_mla_k, *tensors)
    theirs = functools.partial(baselines.concat, k_nope, k_rope)
    ours()
    _check_equal(name, k, theirs())
    return _as_copy(name, "torch.cat", ours, theirs, sum(x.nbytes for x in tensors))


def _concat_fp8(name: str, ceilings: Ceilings) -> Result:
    wide, k_nope, k_rope = concat_tensors(8192)
    k = torch.empty_like(wide, dtype=torch.float8_e4m3fn)
    scale = torch.tensor([0.03], device=k.device)

    def theirs() -> torch.Tensor:
        return (baselines.concat(k_nope, k_rope) / scale).clamp(-448, 448).to(k.dtype)

    ours = functools.partial(concat_mla_k, k, k_nope, k_rope, scale)
    ours()
    _check_equal(name, k, theirs())
    moved = k.nbytes + k_nope.nbytes + k_rope.nbytes
    return _as_copy(name, "torch.cat, divide, clamp, cast", ours, theirs, moved)


def _absorb(name: str, ceilings: Ceilings) -> Result:
    parts = random_bf16(8192, 128, 512), random_bf16(8192, 128, 192)[..., 128:]
    ours = functools.partial(concat_mla_absorb_q, *parts)
    theirs = functools.partial(torch.cat, parts, -1)
    _check_equal(name, ours(), theirs())
    return _as_copy(name, "torch.cat", ours, theirs, 2 * sum(x.nbytes for x in parts))


def _short_concat(tokens: int, on_host: bool, name: str, ceilings: Ceilings) -> Result:
    k, k_nope, k_rope = concat_tensors(tokens)
    assigned = torch.empty_like(k)

    def theirs() -> None:
        assigned[..., :128] = k_nope
        assigned[..., 128:] = k_rope

    ours = functools.partial(concat_mla_k, k, k_nope, k_rope)
    ours()
    theirs()
    _check_equal(name, k, assigned)
    compare = timing.compare_host if on_host else timing.compare
    return timed(name, "two slice assignments", compare(ours, theirs))


def host_concat(name: str, ceilings: Ceilings) -> Result:
    k, k_nope, k_rope = concat_tensors(4)
    x = torch.randn(1024, device="cuda")
    times = timing.compare_host(lambda: concat_mla_k(k, k_nope, k_rope), lambda: x.add_(1))
    return timed(name, "x.add_(1)", times)


def _check_equal(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
        raise WrongResult(f"{name}: the result differs from torch's")


def _as_copy(
    name: str, baseline: str, ours: timing.Work, theirs: timing.Work, moved: int
) -> Result:
    result = timed(name, baseline, timing.compare(ours, theirs))
    # A share this near to 1 needs its own interleaved copy.
    copy_ms = result.ours_ms * timing.compare(ours, baselines.copy()).speedup
    return with_bytes(result, moved, 2 * baselines.COPY_BYTES / copy_ms / 1e6)


CASES: dict[str, Case] = {
    **{
        f"{prefix}mla-{size}k": functools.partial(_prefill, 1024 * size, precision)
        for prefix, precision in (("", "exact"), ("int8-", "int8"))
        for size in (4, 16)
    },
    **{f"concat-{size}k": functools.partial(_concat, 1024 * size) for size in (8, 32)},
    "concat-fp8-8k": _concat_fp8,
    "absorb-q-8k": _absorb,
    **{f"concat-{n}": functools.partial(_short_concat, n, False) for n in (16, 64, 256)},
    "host-concat-16": functools.partial(_short_concat, 16, True),
}
