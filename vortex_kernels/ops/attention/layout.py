"""Memory layouts: what the kernel can read in place, and how results are arranged."""

from __future__ import annotations

import torch

from vortex_kernels.ops.attention.inputs import Inputs, Sizes
from vortex_kernels.ops.attention.tiling import WIDEST_ON_CHIP, padded_width, panel_columns
from vortex_kernels.ops.buffers import Buffer

TMA_STRIDE_LIMIT = 2**39  # elements
# With fewer, the errors of fp32 products do not average out. There is room to make them exact.
_FEWEST_FP32_COLUMNS = 8


def empty_output(q: torch.Tensor, value_dim: int) -> torch.Tensor:
    return Buffer((*q.shape[:-1], value_dim), q.dtype, q.device, like=q).allocate()


def batched(tensor: torch.Tensor, axes: int = 4) -> torch.Tensor:
    """Packed `[tokens, heads, ...]` as the batch of one that the kernel takes."""
    return tensor if tensor.dim() == axes else tensor.transpose(0, 1)[None]


def has_aligned_rows(tensor: torch.Tensor, elements: int) -> bool:
    """Whether the last axis is contiguous, and can be read `elements` at a time."""
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return (
        (tensor.stride(-1) == 1 or tensor.shape[-1] == 1)
        and tensor.shape[-1] % elements == 0
        and tensor.data_ptr() % min(16, elements * tensor.element_size()) == 0
        and all(size == 1 or stride % elements == 0 for size, stride in outer)
    )


def without_broadcast(tensor: torch.Tensor, axes: int | None = None) -> torch.Tensor:
    """A view in which each expanded axis, among the first `axes`, has size 1."""
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride()[:axes])]


def compact_mask(mask: torch.Tensor) -> torch.Tensor:
    """The mask on four axes, of size 1 wherever it is broadcast."""
    return without_broadcast(mask[(None,) * (4 - mask.dim())])


def widened(sizes: Sizes, copies: Inputs) -> Sizes:
    """Of the inputs once they are readable."""
    return sizes._replace(head_dim=copies.q.shape[-1], value_dim=copies.v.shape[-1])


def readable(inputs: Inputs, precision: str) -> Inputs:
    """The same inputs, with a copy in place of each that the kernel cannot read as it lies."""
    if inputs.k_rope is not None and not _parts_fill_panels(inputs):
        inputs = inputs.with_whole_keys()
    if precision == "int8" and inputs.q.dtype == torch.float32:
        inputs = inputs._replace(q=_bf16(inputs.q), k=_bf16(inputs.k), v=_bf16(inputs.v))
    elif inputs.q.dtype == torch.float32 and inputs.q.shape[-1] < _FEWEST_FP32_COLUMNS:
        (q_top, q_rest), (k_top, k_rest) = _top_and_rest(inputs.q), _top_and_rest(inputs.k)
        q, k = torch.cat([q_top, q_top, q_rest, q_rest], -1), torch.cat([k_top, k_rest] * 2, -1)
        inputs = inputs._replace(q=q, k=k)
    q, k, v, mask, sinks, query_starts, key_starts, k_rope = inputs
    if mask is not None and not has_aligned_rows(compact_mask(mask), 1):
        mask = compact_mask(mask).contiguous()
    starts = _offsets(query_starts), _offsets(key_starts)
    k_rope = None if k_rope is None else _rows(k_rope)
    return Inputs(_rows(q), _rows(k), _rows(v), mask, sinks, *starts, k_rope)


def _parts_fill_panels(inputs: Inputs) -> bool:
    """Whether the two parts of K can lie side by side in a tile. The wide kernels take one."""
    nope_dim, rope_dim = inputs.k.shape[-1], inputs.rope_dim
    padded = padded_width(nope_dim + rope_dim)
    wide = inputs.q.dtype == torch.float32 or max(padded, inputs.v.shape[-1]) > WIDEST_ON_CHIP
    return not wide and nope_dim > 0 and rope_dim > 0 and nope_dim % panel_columns(padded) == 0


def _top_and_rest(floats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two terms whose bf16 halves lose nothing."""
    top = (floats.view(torch.int32) & -(2**16)).view(torch.float32)
    return top, floats - top


def _bf16(tensor: torch.Tensor) -> torch.Tensor:
    return without_broadcast(tensor).bfloat16().expand(tensor.shape)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    if has_aligned_rows(tensor, 8) and max(tensor.stride()) < TMA_STRIDE_LIMIT:
        return tensor
    source = without_broadcast(tensor, -1)
    width = tensor.shape[-1]
    allocate = source.new_zeros if width % 8 else source.new_empty
    copy = allocate((*source.shape[:-1], padded_width(width)))
    copy[..., :width] = source
    return copy.expand(*tensor.shape[:-1], -1)


def _offsets(starts: torch.Tensor | None) -> torch.Tensor | None:
    if starts is None or (starts.dtype == torch.int32 and starts.is_contiguous()):
        return starts
    # Clamped, so that an offset past 32 bits cannot wrap round into a valid one.
    return starts.clamp(-1, 2**31 - 1).to(torch.int32).contiguous()
