"""Allocates for and launches an attention kernel, with the passes before and after it."""

from __future__ import annotations

import copy
from typing import NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit.binding.function import Launch, raw_stream
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops.attention import gpus, layout, tuned
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.layout import batched
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.passes import Halves, MaskSummary, Parking, Quantised, Split
from vortex_kernels.ops.attention.specialisation import Specialisation, plan_launches
from vortex_kernels.ops.attention.tiles import Choice
from vortex_kernels.ops.attention.tiling import WIDEST_ON_CHIP
from vortex_kernels.ops.buffers import Buffer
from vortex_kernels.ops.plans import shipped_module

# Beyond this, the tensor cores' truncated sums would show in fp32 scores.
MAX_DIM = 2048
# Keeps sums of lengths and window bounds within the kernel's 32-bit positions.
_MAX_TOKENS = 2**29 - 1
_MAX_UNITS = 2**30
_K, _V, _MASK, _MASK_SUMMARY = 1, 2, 7, 8  # their places in kernels_cu/attention/entry.cuh
_ABSENT = (0,) * 8  # the optional tensors there

_tile_counters: dict[tuple[int, int], torch.Tensor] = {}


def check_supported(inputs: Inputs, sizes: Sizes, precision: str, gpu: gpus.Gpu) -> None:
    q = inputs.q
    if not gpu.is_supported:
        raise UnsupportedInput(f"the GPU is {gpu.arch}; accepted for attention: {gpus.OLDEST}")
    if q.dtype == torch.float64:
        raise UnsupportedInput(f"q is {q.dtype}; accepted on CUDA: bfloat16, float16 or float32")
    widest, where = (WIDEST_ON_CHIP, " in 8 bits") if precision == "int8" else (MAX_DIM, "")
    for name, dim in (("q", sizes.head_dim), ("v", sizes.value_dim)):
        if dim > widest:
            raise UnsupportedInput(f"{name} has head dim {dim}; accepted{where}: up to {widest}")
    for name, tensor in (("q", q), ("k", inputs.k)):
        if (tokens := tensor.shape[2 if tensor.dim() == 4 else 0]) > _MAX_TOKENS:
            raise UnsupportedInput(f"{name} has {tokens} tokens; accepted: under 2^29")


class KernelPlan:
    """The launches for one call signature. Its inputs are readable as they lie, and not empty."""

    def __init__(
        self, inputs: Inputs, sizes: Sizes, options: Options, choice: Choice | None = None
    ) -> None:
        q = inputs.q
        self._device = q.device
        gpu = gpus.describe(q.device)
        model = records.gpu_model(q.device)
        if choice is None:
            choice = tuned.recall(model, inputs, sizes, options, gpu)
        launches = plan_launches(inputs, sizes, options, gpu, choice)
        chosen = launches[0][1]
        if chosen.units > _MAX_UNITS:
            raise UnsupportedInput(f"q makes {chosen.units} tiles; accepted: up to 2^30")
        self._counter = _new_counter if options.in_operator else _kept_counter
        self._claims_tiles = chosen.claims_tiles
        self._out = Buffer((*q.shape[:-1], sizes.value_dim), q.dtype, q.device, like=q)
        self._lse = Buffer(q.shape[:-1], torch.float32, q.device) if options.return_lse else None

        # Launches are prepared on real tensors, which are then dropped.
        out = batched(self._out.allocate())
        lse = None if self._lse is None else batched(self._lse.allocate(), 3)
        self._sizes, self._tiling = sizes, chosen.tiling
        self._summary, mask, summary = self._for_mask(inputs)
        tiling = chosen.tiling
        self._scratch: Quantised | Parking | None = None
        if tiling.kernel.is_int8:
            self._scratch = Quantised(inputs, sizes, tiling)
        elif tiling.kernel.is_wide:
            units = gpu.multiprocessors if inputs.query_starts is not None else chosen.units
            self._scratch = Parking(inputs, tiling, min(units, gpu.multiprocessors))
        scratch = self._scratch.examples() if self._scratch else []
        q, k, v = map(batched, inputs[:3])
        self._halves = (
            list(map(Halves, (q, k, v), Halves.groups(tiling))) if tiling.halves > 1 else []
        )
        if self._halves:
            q, k, v = (halves.example() for halves in self._halves)

        # Whether `with_keys` gives what a new plan would, within `decoding.family`.
        self.takes_other_keys = (
            sizes.query_len == 1
            and not (self._scratch or options.static or options.precision == "auto")
            and not tuned.any_key_length(model, inputs, sizes, options, gpu)
        )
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
                None if inputs.k_rope is None else batched(inputs.k_rope),
                *(inputs.sinks, mask, summary, inputs.query_starts, inputs.key_starts),
                None,  # The tile counter, of which only the address is read.
                *_scalars(options, chosen, gpu.multiprocessors),
            )
            module = shipped_module(chosen.source, q.device, **chosen.constants)
            quantise = None
            if tiling.kernel.is_int8 and rows.start == 0:
                quantise = module.quantise.prepare(q, *after_q, *scratch)
            attend = module.attend.prepare(q[:, :, own], *after_q, *scratch)
            steps = (0 if x is None else x.stride(2) * x.element_size() for x in (q, out, lse))
            self._parts.append(
                _Part(quantise, attend, split, *(rows.start * step for step in steps))
            )
        extras = *inputs[3:], self._lse, self._scratch, self._parts[0].split
        self._is_bare = not self._claims_tiles and all(extra is None for extra in extras)

    def with_keys(self, inputs: Inputs) -> KernelPlan:
        """This plan, for another length of k, v and the mask."""
        other = copy.copy(self)
        views = {_K: inputs.k, _V: inputs.v}
        other._summary, mask, summary = self._for_mask(inputs)
        if mask is not None and summary is not None:
            views |= {_MASK: mask, _MASK_SUMMARY: summary}
        (part,) = self._parts
        other._parts = [part._replace(attend=part.attend._with_views(views))]
        return other

    def _for_mask(
        self, inputs: Inputs
    ) -> tuple[MaskSummary | None, torch.Tensor | None, torch.Tensor | None]:
        """The pass that summarises it, and examples of both as the kernel takes them."""
        if inputs.mask is None:
            return None, None, None
        compact, sizes = layout.compact_mask(inputs.mask), self._sizes
        keys = inputs.k.shape[2] if inputs.k.dim() == 4 else sizes.key_len
        summarise = MaskSummary(compact, self._tiling)
        # Only the strides matter: 0 along each axis that the mask is broadcast on.
        summary = summarise.buffer.allocate()
        summary = summary.expand([max(2, size) for size in summary.shape])
        return summarise, compact.expand(sizes.batch, sizes.heads, sizes.query_len, keys), summary

    def __call__(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, k, v, mask, sinks, query_starts, key_starts, k_rope = inputs
        out = self._out.allocate()
        if self._is_bare:  # The commonest call, in the least time.
            self._parts[0].attend(
                q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), *_ABSENT
            )
            return out, None
        lse = None if self._lse is None else self._lse.allocate()
        counter = self._counter(self._device) if self._claims_tiles else None
        summary = None if self._summary is None or mask is None else self._summary(mask)
        optional = [k_rope, sinks, mask, summary, query_starts, key_starts, counter]
        if self._scratch:
            optional += self._scratch(mask)
        if self._halves:
            q, k, v = (halve(x) for halve, x in zip(self._halves, (q, k, v), strict=True))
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


def _new_counter(device: torch.device) -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def _kept_counter(device: torch.device) -> torch.Tensor:
    """A zero that no kernel running at the same time shares. The kernel leaves it at zero."""
    stream = raw_stream(device.index)
    # The default stream cannot be captured. A graph may be replayed on any stream.
    if stream and is_capturing(device):
        return _new_counter(device)
    if (counter := _tile_counters.get((device.index, stream))) is None:
        counter = _tile_counters[device.index, stream] = _new_counter(device)
    return counter


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()
