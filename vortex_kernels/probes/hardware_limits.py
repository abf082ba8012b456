"""Measures the ceilings that attention lives under: wgmma, softmax's instructions, and memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from vortex_kernels.errors import WrongResult
from vortex_kernels.ops.buffers import empty
from vortex_kernels.ops.shipped import shipped_module
from vortex_kernels.probes.limits import Feature
from vortex_kernels.probes.results import Measurement, measurement
from vortex_kernels.probes.sampling import (
    Probe,
    check_equal,
    current_gpu,
    generator,
    multiprocessors,
    sample,
)

WGMMA_SOURCE = "probes/wgmma.cu"
INSTRUCTION_SOURCE = "probes/instructions.cu"
MEMORY_SOURCE = "probes/memory.cu"

# The FP8 accumulator is the least precise, at about 2^-13 for each addition.
WGMMA_TOLERANCE = 2e-3
WGMMA_TYPES = {"bf16": torch.bfloat16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_GROUPS, _ROWS, _COLUMNS, _ROW_BYTES = 3, 64, 128, 512
_WGMMA_ROUNDS = 12_000  # About 25 ms, so that the samples reach the power limit.

# Each kernel's instruction, how many of it make a step, and what it needs.
INSTRUCTIONS = {
    "fma_f32": ("fma.f32", 1, None),
    "ex2_f32": ("ex2.f32", 1, None),
    "ex2_f16x2": ("ex2.f16x2", 1, None),
    "cvt_f32_s32": ("int to float", 1, None),
    "cvt_pack_u8": ("cvt.pack.sat.u8", 1, None),
    "cvt_bf16x2": ("cvt.bf16x2", 1, Feature.BF16),
    "cvt_e4m3x2": ("cvt.e4m3x2", 2, Feature.FP8),
}
_THREADS, _WORDS, _INSTRUCTION_STEPS = 1024, 8, 8192
_MEBIBYTE = 2**20


def probes() -> list[Probe]:
    instructions = [
        Probe(f"rate.{n}", _instruction, needs) for n, (*_, needs) in INSTRUCTIONS.items()
    ]
    return [
        *instructions,
        Probe("memory", _memory),
        *(Probe(f"wgmma.{name}", _wgmma, Feature.WGMMA) for name in WGMMA_TYPES),
        Probe("fp8_accumulator", _fp8_accumulator, Feature.WGMMA),
    ]


def launch_wgmma(
    kind: str, a: torch.Tensor, b: torch.Tensor, blocks: int, rounds: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each warpgroup's `a @ b.T`; and each block's clocks, and sum of first elements."""
    product = empty([blocks, _GROUPS, _ROWS, _COLUMNS], torch.float32, a.device)
    counts = empty([blocks, 2], torch.float64, a.device)
    getattr(shipped_module(WGMMA_SOURCE, a.device), f"wgmma_{kind}")(
        *(product, counts, a.view(torch.uint8), b.view(torch.uint8), rounds),
        grid=blocks,
        block=128 * _GROUPS,
        shared_bytes=(_ROWS + _COLUMNS) * _ROW_BYTES,
    )
    return product, counts


def wgmma_operands(kind: str, source: torch.Generator) -> list[torch.Tensor]:
    """Random normal, because the power drawn, and so the clock, depend on the data."""
    dtype = WGMMA_TYPES[kind]
    shape = _ROWS + _COLUMNS, _ROW_BYTES // dtype.itemsize
    values = torch.randn(shape, generator=source, device=source.device, dtype=torch.float32)
    if dtype == torch.int8:
        values = (32 * values).round().clamp(-127, 127)
    return list(values.to(dtype).tensor_split([_ROWS]))


def launch_instruction(kernel: str, state: torch.Tensor, steps: int) -> torch.Tensor:
    """Steps `state`, which is uint32 `[blocks, 1024, 8]`, in place. Returns each block's clocks."""
    clocks = empty([len(state)], torch.int64, state.device)
    launch = getattr(shipped_module(INSTRUCTION_SOURCE, state.device), kernel)
    launch(state, clocks, steps, grid=len(state), block=_THREADS)
    return clocks


def accumulate_fp8(start: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`start [64, 8] + a @ b.T` for e4m3 operands, all within the tensor core."""
    sums = start.clone()
    kernel = shipped_module(WGMMA_SOURCE, a.device).accumulate_fp8
    kernel(sums, a.view(torch.uint8), b.view(torch.uint8), a.shape[1], grid=1, block=128)
    return sums


def _wgmma(name: str) -> Iterator[Measurement]:
    kind, blocks = name.removeprefix("wgmma."), multiprocessors()
    a, b = wgmma_operands(kind, generator())
    runs = sample(functools.partial(launch_wgmma, kind, a, b, blocks, _WGMMA_ROUNDS))
    product, counts = runs[-1][1]
    exact = a.double() @ b.double().T
    if not ((product - exact).norm(dim=(2, 3)) <= WGMMA_TOLERANCE * exact.norm()).all():
        raise WrongResult(f"{name}: the product differs from float64's")
    check_equal(name, counts[:, 1], _WGMMA_ROUNDS * product[:, 0, 0, 0].double())
    operations = 2 * _GROUPS * _ROWS * b.numel() * _WGMMA_ROUNDS
    rates = (blocks * operations / seconds / 1e12 for seconds, _ in runs)
    yield measurement(name, rates, "TFLOP/s", f"{kind} wgmma on random data")
    per_clock = (operations / counts[:, 0].median().item() for _, (_, counts) in runs)
    yield measurement(f"{name}.per_clock", per_clock, "/clock/SM", "the same, whatever the clock")


def _instruction(name: str) -> Iterator[Measurement]:
    kernel = name.removeprefix("rate.")
    instruction, per_step, _ = INSTRUCTIONS[kernel]
    shape = multiprocessors(), _THREADS, _WORDS
    state = torch.rand(shape, generator=generator(), device=current_gpu(), dtype=torch.float32)
    launch = functools.partial(
        launch_instruction, kernel, state.view(torch.uint32), _INSTRUCTION_STEPS
    )
    runs = [(seconds, clocks.median().item()) for seconds, clocks in sample(launch)]
    count = _THREADS * _WORDS * _INSTRUCTION_STEPS * per_step
    yield measurement(name, (count / clocks for _, clocks in runs), "/clock/SM", instruction)
    if kernel == "ex2_f32":
        rates = (len(state) * count / seconds / 1e12 for seconds, _ in runs)
        yield measurement(f"{name}.per_second", rates, "T/s", "the same, on all SMs")


def _memory(name: str) -> Iterator[Measurement]:
    gpu = current_gpu()
    size = min(1024, max(1, torch.cuda.mem_get_info()[0] // 4 // _MEBIBYTE)) * _MEBIBYTE
    source = torch.empty(size // 4, dtype=torch.int32, device=gpu).random_(generator=generator())
    copy, sums = torch.zeros_like(source), source.new_zeros(size // 2048)
    module = shipped_module(MEMORY_SOURCE, gpu)
    copying = sample(lambda: module.copy_memory(copy, source, grid=size // 4096, block=256))
    reading = sample(lambda: module.read_memory(sums, source, grid=size // 16384, block=256))
    if not torch.equal(copy, source):
        raise WrongResult(f"{name}: the copy differs from its source")
    check_equal(name, sums, source.view(len(sums), -1).sum(1, dtype=torch.int32))
    amount = f"{size // _MEBIBYTE} MiB"
    rates = (2 * size / seconds / 1e9 for seconds, _ in copying)
    yield measurement(f"{name}.copy", rates, "GB/s", f"copying {amount}, read plus written")
    rates = (size / seconds / 1e9 for seconds, _ in reading)
    yield measurement(f"{name}.read", rates, "GB/s", f"reading {amount}")


def _fp8_accumulator(name: str) -> Iterator[Measurement]:
    gpu, fp8 = current_gpu(), torch.float8_e4m3fn
    start = torch.zeros(64, 8, dtype=torch.float32, device=gpu)
    # Row r adds a single 1 to 2^r. The rows that keep it count the bits.
    powers = start + start.new_tensor([2.0**row for row in range(64)])[:, None]
    one = (torch.arange(128, device=gpu) == 0).float()
    sums = accumulate_fp8(powers, one.repeat(64, 1).to(fp8), one.repeat(8, 1).to(fp8))
    kept = (sums.double() - powers == 1).sum(0)
    yield measurement(f"{name}.bits", kept.tolist(), "bits", "of precision, where fp32 has 24")
    for terms in (1024, 32_768):
        values = torch.rand(72, terms, generator=generator(), device=gpu, dtype=torch.float32)
        a, b = values.to(fp8).tensor_split([64])
        errors = (accumulate_fp8(start, a, b) / (a.double() @ b.double().T) - 1).abs()
        description = f"error in a sum of {terms:,} positive terms"
        yield measurement(
            f"{name}.error_{terms}", (100 * errors).flatten().tolist(), "%", description
        )
