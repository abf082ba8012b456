"""The buffers and the small kernels that surround an attention launch."""

from __future__ import annotations

import torch

from vortex_kernels.ops.attention import layout
from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.merge import prepare_merge
from vortex_kernels.ops.attention.quantisation import BLOCK_KEYS
from vortex_kernels.ops.attention.tiling import WIDE_PANEL, WIDEST_HELD_OUTPUT, Tiling, ceil_div
from vortex_kernels.ops.buffers import Buffer
from vortex_kernels.ops.plans import shipped_module

HALVES_SOURCE = "attention/halves.cu"
MASK_SUMMARY_SOURCE = "attention/mask_summary.cu"


class MaskSummary:
    """The pass that tells the kernel which key blocks a mask hides or leaves alone."""

    def __init__(self, mask: torch.Tensor, tiling: Tiling) -> None:
        tile = (1, tiling.packed_heads, tiling.queries, tiling.keys)
        shape = [ceil_div(size, step) for size, step in zip(mask.shape, tile, strict=True)]
        self.buffer = Buffer(shape, torch.uint8, mask.device)
        module = shipped_module(MASK_SUMMARY_SOURCE, mask.device, MASK_T=mask.dtype)
        self._launch = module.summarise.prepare(self.buffer.allocate(), mask, *tile[1:])

    def __call__(self, mask: torch.Tensor) -> torch.Tensor:
        summary = self.buffer.allocate()
        self._launch(summary.data_ptr(), mask.data_ptr())
        return summary


class Quantised:
    """The 8-bit kernel's further arguments: room for quantised K and V, and the live keys."""

    def __init__(self, inputs: Inputs, sizes: Sizes, tiling: Tiling) -> None:
        self._sizes = sizes
        device = inputs.q.device
        if inputs.key_starts is None:
            slots = sizes.batch * ceil_div(sizes.key_len, BLOCK_KEYS)
        else:
            slots = len(inputs.k) // BLOCK_KEYS + sizes.batch
        channels = 2 * 4 * sizes.head_dim
        block = tiling.quantised_block_bytes(sizes.head_dim, sizes.value_dim)
        size = sizes.kv_heads * (slots * block + sizes.batch * channels)
        self._scratch = Buffer([size], torch.uint8, device)
        self._live: Buffer | None = None
        if inputs.mask is not None:
            mask = layout.compact_mask(inputs.mask)
            shape = mask.shape[0], min(mask.shape[1], sizes.kv_heads), mask.shape[3]
            self._live = Buffer(shape, torch.bool, device)
            module = shipped_module(MASK_SUMMARY_SOURCE, device, MASK_T=mask.dtype)
            self._find_live = module.find_live_keys.prepare(self._live.allocate(), mask)

    def examples(self) -> list[torch.Tensor | None]:
        shape = self._sizes.batch, self._sizes.kv_heads, self._sizes.key_len
        live = None if self._live is None else self._live.allocate().expand(shape)
        return [self._scratch.allocate(), live]

    def __call__(self, mask: torch.Tensor | None) -> list[torch.Tensor | None]:
        live = None
        if self._live is not None and mask is not None:
            live = self._live.allocate()
            self._find_live(live.data_ptr(), mask.data_ptr())
        return [self._scratch.allocate(), live]


class Parking:
    """The wide kernels' further argument: where outputs wait between spans of keys."""

    def __init__(self, inputs: Inputs, tiling: Tiling, workers: int) -> None:
        self._buffer: Buffer | None = None
        several_spans = layout.batched(inputs.k).shape[2] > tiling.span * tiling.keys
        if several_spans and inputs.v.shape[-1] > WIDEST_HELD_OUTPUT:
            columns = ceil_div(inputs.v.shape[-1], tiling.value_chunk) * tiling.value_chunk
            self._buffer = Buffer([workers * tiling.rows * columns], torch.float32, inputs.q.device)

    def examples(self) -> list[torch.Tensor | None]:
        return self(None)

    def __call__(self, mask: torch.Tensor | None) -> list[torch.Tensor | None]:
        return [self._buffer.allocate() if self._buffer else None]


class Halves:
    """The pass that cuts one fp32 tensor into pairs of bf16."""

    def __init__(self, tensor: torch.Tensor, group: int) -> None:
        source = layout.without_broadcast(layout.batched(tensor), -1)
        width = 2 * ceil_div(tensor.shape[-1], group) * group
        self._shape = (*layout.batched(tensor).shape[:-1], width)
        self._buffer = Buffer((*source.shape[:-1], width), torch.bfloat16, tensor.device)
        module = shipped_module(HALVES_SOURCE, tensor.device, GROUP=group)
        self._launch = module.halve.prepare(self._buffer.allocate(), source)

    @staticmethod
    def groups(tiling: Tiling) -> tuple[int, int, int]:
        """For q, k and v: a panel holds both halves, and a chunk one."""
        return WIDE_PANEL // 2, WIDE_PANEL // 2, tiling.value_chunk

    def example(self) -> torch.Tensor:
        return self._buffer.allocate().expand(self._shape)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        halves = self._buffer.allocate()
        self._launch(halves.data_ptr(), tensor.data_ptr())
        return halves


class Split:
    """A buffer of fp32 partial results followed by their LSE pairs, and the pass to join them."""

    def __init__(self, out: torch.Tensor, lse: torch.Tensor | None, splits: int) -> None:
        self._shape = (splits, *out.shape)
        self._out_size = out.numel()
        self._lse_size = 2 * out.numel() // out.shape[-1]
        size = splits * (self._out_size + self._lse_size)
        self.buffer = Buffer([size], torch.float32, out.device)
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
