"""Compile, reuse, check and time the MLA concat, load_inline, attention and its gradients."""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from vortex_kernels import timing
from vortex_kernels.bench import baselines, loaders
from vortex_kernels.bench.shapes import ATTENTION, AttentionShape, concat_tensors
from vortex_kernels.errors import WrongResult
from vortex_kernels.jit import report, target
from vortex_kernels.jit.cache import entries, lookup
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.options import Request
from vortex_kernels.ops.attention.call.problem import Problem
from vortex_kernels.ops.attention.call.tensors import Sizes
from vortex_kernels.ops.attention.kernels.needs import needs_of
from vortex_kernels.ops.attention.planning.selection.choice import choose
from vortex_kernels.ops.mla.concat import CONCAT_SOURCE, concat_constants, concat_mla_k
from vortex_kernels.ops.shipped import shipped_template

_SHAPE = ATTENTION["4k"]
_TOKENS = 8192
_ATTENTION_TITLE = (
    f"attention, bf16 [{_SHAPE.batch}, {_SHAPE.heads}, {_SHAPE.length}, {_SHAPE.head_dim}]"
)
_CONCAT_TITLE = f"concat_mla_k, bf16 [{_TOKENS}, 128, 128 + 64]"
_TRAINING_TITLE = "a training step of that attention, forward and backward"
_STEP_IN_FORWARD_PASSES = 3.5

_Attend = Callable[..., torch.Tensor]
_Tensors = Sequence[torch.Tensor]


def run(options: argparse.Namespace) -> int:
    print(f"Cache: {entries.cache_root()}")
    if not target.has_gpu():
        print("No GPU: compiling for sm_90a, and checking the CPU reference.")
        _concat_without_gpu()
        _load_inline("cpu")
        _attention_without_gpu()
        print("\nNo kernel ran, and no speed was measured: this machine has no GPU.")
        return 0
    print(f"GPU: {torch.cuda.get_device_name()}")
    _concat_on_gpu()
    _load_inline("cuda")
    if gpus.describe(torch.device("cuda", torch.cuda.current_device())).is_supported:
        _attention_on_gpu()
    else:
        _attention_without_gpu()
        print(f"\nThe attention kernel did not run: it needs {gpus.OLDEST}.")
    return 0


def _concat_on_gpu() -> None:
    print(f"\n{_CONCAT_TITLE}")
    k, k_nope, k_rope = concat_tensors(_TOKENS)
    call = functools.partial(concat_mla_k, k, k_nope, k_rope)
    _show_first_and_second("call", call)
    _check_concat("kernel", k, k_nope, k_rope)
    times = timing.compare(call, lambda: baselines.concat(k_nope, k_rope))
    _show_speed(times, (k.nbytes + k_nope.nbytes + k_rope.nbytes) / 1e6, "GB/s", "torch.cat")


def _load_inline(device: str) -> None:
    print("\nload_inline, a torch::Tensor function that doubles its input")
    x = torch.randn(loaders.ELEMENTS, device=device)
    out = torch.full_like(x, torch.nan)
    load = loaders.lean(out, x)
    _show_first_and_second("load", load)
    if x.is_cuda:
        load()()
        if not torch.equal(out, 2 * x):
            raise WrongResult("load_inline's function differs from 2 * x")
        _show("check", "kernel: equal to 2 * x")


def _attention_on_gpu() -> None:
    print(f"\n{_ATTENTION_TITLE}")
    qkv, static = _SHAPE.tensors(), functools.partial(attention, static=True)
    _show_first_and_second("call", lambda: static(*qkv))
    _check_attention("kernel", _forward, static, qkv)
    times = timing.compare(lambda: _forward(static, qkv), lambda: _forward(baselines.sdpa, qkv))
    _show_speed(times, _SHAPE.flops / 1e9, "TFLOP/s", "SDPA")

    print(f"\n{_TRAINING_TITLE}")
    _show_first_and_second("step", lambda: _train(attention, qkv))
    _check_attention("kernel", _train, attention, qkv)
    times = timing.compare(lambda: _train(attention, qkv), lambda: _train(baselines.sdpa, qkv))
    _show_speed(times, _STEP_IN_FORWARD_PASSES * _SHAPE.flops / 1e9, "TFLOP/s", "SDPA")


def _forward(attend: _Attend, qkv: _Tensors) -> _Tensors:
    return [attend(*qkv)]


def _train(attend: _Attend, qkv: _Tensors) -> _Tensors:
    """The gradients of half the output's squared norm."""
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves)
    return torch.autograd.grad(out, leaves, out.detach())


def _concat_without_gpu() -> None:
    print(f"\n{_CONCAT_TITLE}")
    tensors = concat_tensors(16, "cpu")
    _show_build(CONCAT_SOURCE, concat_constants(*tensors), "concat_kernel", 0)
    concat_mla_k(*tensors)
    _check_concat("CPU reference, 16 tokens", *tensors)


def _attention_without_gpu() -> None:
    print(f"\n{_ATTENTION_TITLE}")
    sizes = Sizes(_SHAPE.batch, *[_SHAPE.heads] * 2, *[_SHAPE.length] * 2, *[_SHAPE.head_dim] * 2)
    options = Request(static=True).check(sizes.head_dim)
    choice = choose(Problem(gpus.H100, torch.bfloat16, sizes, options))
    (step,), needs = choice.steps(), needs_of(choice.problem)
    shared_bytes = choice.kernel.shared_bytes(choice.configs[0].tiling, needs)
    _show_build(step.source, step.constants, "hopper_attention", shared_bytes)
    qkv = AttentionShape("small", 1, 2, 2, 256, _SHAPE.head_dim).tensors("cpu")
    _check_attention("CPU reference, 256 tokens", _forward, attention, qkv)
    print(f"\n{_TRAINING_TITLE}")
    _check_attention("CPU reference, 256 tokens", _train, attention, qkv)


def _show_build(
    source: str, constants: Mapping[str, Constant], kernel: str, dynamic_shared_bytes: int
) -> None:
    build = functools.partial(shipped_template(source).build, "sm_90a", **constants)
    _show_first_and_second("build", build)
    used = next(each for each in report.resources(build()) if kernel in each.name)
    shared = (used.static_shared_bytes + dynamic_shared_bytes) / 1024
    _show(
        "resources",
        f"{used.registers} registers a thread at launch, {shared:.0f} KiB of shared memory, "
        f"{used.spilled_bytes} bytes spilled",
    )


def _show_first_and_second(noun: str, work: Callable[[], object]) -> None:
    for label in ("first", "second"):
        before = len(lookup.built)
        started = time.perf_counter()
        work()
        if target.has_gpu():
            torch.cuda.synchronize()
        elapsed = timing.duration((time.perf_counter() - started) * 1e3)
        how = "compiled" if len(lookup.built) > before else "cache hit"
        _show(f"{label} {noun}", f"{elapsed} ({how})")


def _check_concat(what: str, k: torch.Tensor, k_nope: torch.Tensor, k_rope: torch.Tensor) -> None:
    if not torch.equal(k, baselines.concat(k_nope, k_rope)):
        raise WrongResult(f"concat_mla_k ({what}) differs from torch.cat")
    _show("check", f"{what}: equal to torch.cat")


def _check_attention(
    what: str, work: Callable[[_Attend, _Tensors], _Tensors], attend: _Attend, qkv: _Tensors
) -> None:
    """Checks the last head: all of them in float64 would take gigabytes."""

    def by_definition(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return (q @ k.T * q.shape[-1] ** -0.5).softmax(-1) @ v

    expected = torch.cat([*work(by_definition, [x[-1, -1].double() for x in qkv])])
    ours, theirs = (
        (
            (torch.cat([x[-1, -1] for x in work(each, qkv)]) - expected).norm() / expected.norm()
        ).item()
        for each in (attend, baselines.sdpa)
    )
    verdict = f"{what}: error against float64 {ours:.2%}, SDPA's {theirs:.2%}"
    if not ours <= 2 * theirs:
        raise WrongResult(f"attention, {verdict}")
    _show("check", verdict)


def _show_speed(times: timing.Comparison, work: float, unit: str, baseline: str) -> None:
    _show(
        "speed",
        f"{work / times.ours_ms:.0f} {unit}, {baseline} {work / times.baseline_ms:.0f} {unit}: "
        f"{times.speedup:.2f}x",
    )


def _show(label: str, text: str) -> None:
    print(f"  {label:<14}{text}", flush=True)
