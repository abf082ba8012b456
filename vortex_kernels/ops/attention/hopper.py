"""Allocates for and launches the Hopper kernel, with the passes before and after it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.jit import target
from vortex_kernels.jit.module import raw_stream
from vortex_kernels.ops.attention import layout
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.merge import prepare_merge
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.specialisation import HOPPER_SOURCE, specialise
from vortex_kernels.ops.attention.tiles import Tiling, ceil_div
from vortex_kernels.ops.plans import shipped_module

MASK_SUMMARY_SOURCE = "attention/mask_summary.cu"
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

    def __init__(self, inputs: Inputs, sizes: Sizes, options: Options) -> None:
        q = inputs.q
        self._device = q.device
        multiprocessors = _multiprocessors(q.device)
        chosen = specialise(inputs, sizes, options, multiprocessors)
        if chosen.units > _MAX_UNITS:
            raise UnsupportedInput(f"q makes {chosen.units} tiles; accepted: up to 2^30")
        self._claims_tiles = chosen.claims_tiles
        self._out = _Buffer((*q.shape[:-1], sizes.value_dim), q.dtype, q.device, like=q)
        self._lse = _Buffer(q.shape[:-1], torch.float32, q.device) if options.return_lse else None

        # Launches are prepared on real tensors, which are then dropped.
        out = _batched(self._out.allocate(), 4)
        lse = None if self._lse is None else _batched(self._lse.allocate(), 3)
        self._split = _Split(out, lse, chosen.splits) if chosen.splits > 1 else None
        if self._split:
            out, lse = (part.flatten(0, 1) for part in self._split.example_parts())
        self._summary, mask, summary = None, None, None
        if inputs.mask is not None:
            compact = layout.compact_mask(inputs.mask)
            self._summary = _MaskSummary(compact, chosen.tiling)
            mask = compact.expand(sizes.batch, sizes.heads, sizes.query_len, sizes.key_len)
            # Only the strides matter: 0 along each axis that the mask is broadcast on.
            summary = self._summary.buffer.allocate()
            summary = summary.expand([max(2, size) for size in summary.shape])

        module = shipped_module(HOPPER_SOURCE, q.device, **chosen.constants)
        self._launch = module.attend.prepare(
            *(_batched(tensor, 4) for tensor in inputs[:3]),
            out,
            lse,
            inputs.sinks,
            mask,
            summary,
            inputs.query_starts,
            inputs.key_starts,
            None,  # The tile counter, of which only the address is read.
            *(min(bound or 0, _MAX_TOKENS) for bound in (options.left, options.right)),
            options.top_left,
            options.scale,
            options.softcap or 0.0,
            chosen.splits,
            *chosen.sections,
            multiprocessors,
        )

    def __call__(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        q, k, v, mask, sinks, query_starts, key_starts = inputs
        out = self._out.allocate()
        lse = None if self._lse is None else self._lse.allocate()
        results = targets = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        if self._split:
            parts = self._split.buffer.allocate()
            targets = self._split.addresses(parts)
        counter = _tile_counter(self._device) if self._claims_tiles else None
        summary = None if self._summary is None or mask is None else self._summary(mask)
        optional = (sinks, mask, summary, query_starts, key_starts, counter)
        self._launch(
            q.data_ptr(),
            k.data_ptr(),
            v.data_ptr(),
            *targets,
            *[0 if tensor is None else tensor.data_ptr() for tensor in optional],
        )
        if self._split:
            self._split.merge(results, targets)
        return out, lse


class _Buffer:
    """A tensor that each call allocates afresh: contiguous, or in the memory order of `like`."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        like: torch.Tensor | None = None,
    ) -> None:
        self._shape, self._dtype, self._device = tuple(shape), dtype, device
        order = range(len(shape)) if like is None else layout.memory_order(like)
        self._strides = layout.dense_strides(shape, order)

    def allocate(self) -> torch.Tensor:
        return torch.empty_strided(
            self._shape, self._strides, dtype=self._dtype, device=self._device
        )


class _MaskSummary:
    """The pass that tells the kernel which key blocks a mask hides or leaves alone."""

    def __init__(self, mask: torch.Tensor, tiling: Tiling) -> None:
        tile = (1, tiling.packed_heads, tiling.queries, tiling.keys)
        shape = [ceil_div(size, step) for size, step in zip(mask.shape, tile, strict=True)]
        self.buffer = _Buffer(shape, torch.uint8, mask.device)
        module = shipped_module(MASK_SUMMARY_SOURCE, mask.device, MASK_T=mask.dtype)
        self._launch = module.summarise.prepare(self.buffer.allocate(), mask, *tile[1:])

    def __call__(self, mask: torch.Tensor) -> torch.Tensor:
        summary = self.buffer.allocate()
        self._launch(summary.data_ptr(), mask.data_ptr())
        return summary


class _Split:
    """A buffer of fp32 partial results followed by their LSE pairs, and the pass to join them."""

    def __init__(self, out: torch.Tensor, lse: torch.Tensor | None, splits: int) -> None:
        self._shape = (splits, *out.shape)
        self._out_size = out.numel()
        self._lse_size = 2 * out.numel() // out.shape[-1]
        size = splits * (self._out_size + self._lse_size)
        self.buffer = _Buffer([size], torch.float32, out.device)
        parts, lses = self.example_parts()
        self._launch = prepare_merge(
            out, lse, parts[0], lses[0], parts[1:], lses[1:], remainders=True
        )

    def example_parts(self) -> tuple[torch.Tensor, torch.Tensor]:
        parts, lses = self.buffer.allocate().tensor_split([self._shape[0] * self._out_size])
        return parts.view(self._shape), lses.view(*self._shape[:-1], 2)[..., 0]

    def addresses(self, buffer: torch.Tensor) -> tuple[int, int]:
        return buffer.data_ptr(), buffer.data_ptr() + 4 * self._shape[0] * self._out_size

    def merge(self, results: tuple[int, int], addresses: tuple[int, int]) -> None:
        parts, lses = addresses
        self._launch(*results, parts, lses, parts + 4 * self._out_size, lses + 4 * self._lse_size)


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
