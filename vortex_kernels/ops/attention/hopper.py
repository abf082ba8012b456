"""Allocates for and launches a Hopper kernel, with the passes before and after it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.function import Launch, raw_stream
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention import layout, tuned
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.passes import MaskSummary, Quantised, Split
from vortex_kernels.ops.attention.specialisation import (
    INT8_SOURCE,
    Specialisation,
    plan_launches,
)
from vortex_kernels.ops.attention.tiles import Choice
from vortex_kernels.ops.buffers import Buffer
from vortex_kernels.ops.plans import shipped_module

MAX_DIM = 256
# Keeps sums of lengths and window bounds within the kernel's 32-bit positions.
_MAX_TOKENS = 2**29 - 1
_MAX_UNITS = 2**30

_tile_counters: dict[tuple[int, int], torch.Tensor] = {}


def check_supported(inputs: Inputs, sizes: Sizes) -> None:
    q = inputs.q
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise UnsupportedInput(f"q is {q.dtype}; accepted on CUDA: bfloat16 or float16")
    if (arch := target.device_arch(q.device.index)) != "sm_90a":
        raise UnsupportedInput(f"q is on {q.device}, an {arch} GPU; accepted: Hopper (H100, H200)")
    for name, dim in (("q", sizes.head_dim), ("v", sizes.value_dim)):
        if dim > MAX_DIM:
            raise UnsupportedInput(f"{name} has head dim {dim}; accepted: up to {MAX_DIM}")
    for name, tensor in (("q", q), ("k", inputs.k)):
        if (tokens := _batched(tensor, 4).shape[2]) > _MAX_TOKENS:
            raise UnsupportedInput(f"{name} has {tokens} tokens; accepted: under 2^29")


class HopperPlan:
    """The launches for one call signature. Its inputs are readable as they lie, and not empty."""

    def __init__(
        self, inputs: Inputs, sizes: Sizes, options: Options, choice: Choice | None = None
    ) -> None:
        q = inputs.q
        self._device = q.device
        multiprocessors = _multiprocessors(q.device)
        if choice is None:
            gpu = records.gpu_model(q.device)
            choice = tuned.recall(gpu, inputs, sizes, options, multiprocessors)
        launches = plan_launches(inputs, sizes, options, multiprocessors, choice)
        chosen = launches[0][1]
        if chosen.units > _MAX_UNITS:
            raise UnsupportedInput(f"q makes {chosen.units} tiles; accepted: up to 2^30")
        self._claims_tiles = chosen.claims_tiles
        self._out = Buffer((*q.shape[:-1], sizes.value_dim), q.dtype, q.device, like=q)
        self._lse = Buffer(q.shape[:-1], torch.float32, q.device) if options.return_lse else None

        # Launches are prepared on real tensors, which are then dropped.
        out = _batched(self._out.allocate(), 4)
        lse = None if self._lse is None else _batched(self._lse.allocate(), 3)
        self._summary, mask, summary = None, None, None
        if inputs.mask is not None:
            compact = layout.compact_mask(inputs.mask)
            self._summary = MaskSummary(compact, chosen.tiling)
            mask = compact.expand(sizes.batch, sizes.heads, sizes.query_len, sizes.key_len)
            # Only the strides matter: 0 along each axis that the mask is broadcast on.
            summary = self._summary.buffer.allocate()
            summary = summary.expand([max(2, size) for size in summary.shape])
        self._quantised = Quantised(inputs, sizes) if chosen.source == INT8_SOURCE else None
        scratch_and_live = self._quantised.examples(sizes) if self._quantised else []

        q, k, v = (_batched(tensor, 4) for tensor in inputs[:3])
        self._parts: list[_Part] = []
        for rows, chosen in launches:
            # Packed sequences have more rows than the longest of them.
            own = slice(rows.start, None if rows.stop == sizes.query_len else rows.stop)
            own_out, own_lse = out[:, :, own], None if lse is None else lse[:, :, own]
            split = Split(own_out, own_lse, chosen.splits) if chosen.splits > 1 else None
            if split:
                own_out, own_lse = (part.flatten(0, 1) for part in split.example_parts())
            after_q = (
                *(k, v, own_out, own_lse),
                None if inputs.k_rope is None else _batched(inputs.k_rope, 4),
                *(inputs.sinks, mask, summary, inputs.query_starts, inputs.key_starts),
                None,  # The tile counter, of which only the address is read.
                *_scalars(options, chosen, multiprocessors),
            )
            module = shipped_module(chosen.source, q.device, **chosen.constants)
            quantise = None
            if self._quantised and rows.start == 0:
                quantise = module.quantise.prepare(q, *after_q, *scratch_and_live)
            attend = module.attend.prepare(q[:, :, own], *after_q, *scratch_and_live[:1])
            steps = (0 if x is None else x.stride(2) * x.element_size() for x in (q, out, lse))
            self._parts.append(
                _Part(quantise, attend, split, *(rows.start * step for step in steps))
            )

    def __call__(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, k, v, mask, sinks, query_starts, key_starts, k_rope = inputs
        out = self._out.allocate()
        lse = None if self._lse is None else self._lse.allocate()
        counter = _tile_counter(self._device) if self._claims_tiles else None
        summary = None if self._summary is None or mask is None else self._summary(mask)
        optional = [k_rope, sinks, mask, summary, query_starts, key_starts, counter]
        if self._quantised:
            optional += self._quantised(mask)
        rest = [0 if tensor is None else tensor.data_ptr() for tensor in optional]
        q_at, k_at, v_at = q.data_ptr(), k.data_ptr(), v.data_ptr()
        for quantise, attend, split, q_offset, out_offset, lse_offset in self._parts:
            results = out.data_ptr() + out_offset, 0 if lse is None else lse.data_ptr() + lse_offset
            targets = results
            if split:
                partial_results = split.buffer.allocate()
                targets = split.addresses(partial_results)
            if quantise:
                quantise(q_at, k_at, v_at, *targets, *rest)
                rest.pop()  # Only the pre-pass takes the live keys.
            attend(q_at + q_offset, k_at, v_at, *targets, *rest)
            if split:
                split.merge(results, targets)
        return out, lse


class _Part(NamedTuple):
    """The launches for a range of queries, and the bytes to that range in each tensor."""

    quantise: Launch | None
    attend: Launch
    split: Split | None
    q_offset: int
    out_offset: int
    lse_offset: int


def _scalars(options: Options, chosen: Specialisation, multiprocessors: int) -> tuple[float, ...]:
    """In the order of kernels_cu/attention/entry.cuh."""
    return (
        *(min(bound or 0, _MAX_TOKENS) for bound in (options.left, options.right)),
        options.top_left,
        options.scale,
        options.softcap or 0.0,
        chosen.splits,
        *chosen.sections,
        multiprocessors,
    )


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _batched(tensor: torch.Tensor, axes: int) -> torch.Tensor:
    """Packed `[tokens, heads, ...]` as the batch of one that the kernel takes."""
    return tensor if tensor.dim() == axes else tensor.transpose(0, 1)[None]


def _tile_counter(device: torch.device) -> torch.Tensor:
    """A zero that no kernel running at the same time shares. The kernel leaves it at zero."""
    stream = raw_stream(device.index)
    # The default stream cannot be captured. A graph may be replayed on any stream.
    if stream and _is_capturing(device):
        return torch.zeros(1, dtype=torch.int32, device=device)
    if (counter := _tile_counters.get((device.index, stream))) is None:
        counter = torch.zeros(1, dtype=torch.int32, device=device)
        _tile_counters[device.index, stream] = counter
    return counter


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()
