"""A cache's rows: plain numbers, or bytes in one of DeepSeek's FP8 formats, scales included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vortex_kernels.errors import UnsupportedInput

Places = tuple[torch.Tensor, ...]  # Indexes all axes of a cache but the last.
FP8 = torch.float8_e4m3fn
_LARGEST, _LEAST_SCALE = torch.finfo(FP8).max, 2.0**-126


class Format(NamedTuple):
    """A row of `size` bytes: `narrow` columns in e4m3, in scaled groups, and `wide` in bf16."""

    size: int
    narrow: int
    group: int
    wide: int
    scale_dtype: torch.dtype
    scales_apart: bool  # A page ends in all its rows' scales. Otherwise they follow a row's e4m3.

    def parts(self, cache: torch.Tensor) -> Sequence[torch.Tensor]:
        """Returns `[pages, slots, bytes]` views of the e4m3 columns, the scales and the bf16."""
        scale_bytes = self.narrow // self.group * self.scale_dtype.itemsize
        if not self.scales_apart:
            return cache.split([self.narrow, scale_bytes, 2 * self.wide], -1)
        (pages, slots, _), column_bytes = cache.shape, self.narrow + 2 * self.wide
        shares = column_bytes, self.size - column_bytes
        halves = cache.view(pages, slots * self.size).split([slots * n for n in shares], 1)
        columns, scales = (x.unflatten(1, (slots, n)) for x, n in zip(halves, shares, strict=True))
        return columns[..., : self.narrow], scales[..., :scale_bytes], columns[..., self.narrow :]


V32 = Format(656, 512, 128, 64, torch.float32, scales_apart=False)
V4 = Format(584, 448, 64, 64, torch.float8_e8m0fnu, scales_apart=True)
INDEXER = Format(132, 128, 128, 0, torch.float32, scales_apart=True)
LATENT = V32, V4
_FORMATS = {each.size: each for each in (V32, V4, INDEXER)}


def check(name: str, cache: torch.Tensor, formats: Sequence[Format]) -> None:
    """Checks that a uint8 cache has pages in one of the formats."""
    sizes = [each.size for each in formats]
    if cache.dim() != 3 or cache.shape[2] not in sizes:
        raise UnsupportedInput(
            f"{name} is uint8 of shape {list(cache.shape)}; "
            f"accepted: [pages, slots, {' or '.join(map(str, sizes))}]"
        )
    if not cache[:1].is_contiguous():
        raise UnsupportedInput(f"{name} has strides {cache.stride()}; accepted: contiguous pages")
    unit = 16 if cache.shape[2] == INDEXER.size else 8
    if cache.is_cuda and (cache.data_ptr() % unit or (len(cache) > 1 and cache.stride(0) % unit)):
        raise UnsupportedInput(
            f"{name} has strides {cache.stride()} and offset {cache.storage_offset()}; "
            f"accepted on CUDA: pages that start on multiples of {unit} bytes"
        )


def size(cache: torch.Tensor) -> int:
    """Returns the bytes of a row in an FP8 format, or 0 for a cache of plain numbers."""
    return cache.shape[-1] if cache.dtype == torch.uint8 else 0


def width(cache: torch.Tensor) -> int:
    """Returns how many numbers a row of a checked cache holds."""
    if cache.dtype != torch.uint8:
        return cache.shape[-1]
    own = _FORMATS[cache.shape[-1]]
    return own.narrow + own.wide


def count(cache: torch.Tensor) -> int:
    return cache.shape[:-1].numel()


def places(cache: torch.Tensor, rows: torch.Tensor) -> Places:
    """Returns where rows lie that are counted through the cache's pages, if it has any."""
    return (rows,) if cache.dim() == 2 else (rows // cache.shape[1], rows % cache.shape[1])


def read(cache: torch.Tensor, at: Places) -> torch.Tensor:
    """Returns a copy of rows. Those in an FP8 format come in float32, with their scales applied."""
    if cache.dtype != torch.uint8:
        return cache[at]
    own = _FORMATS[cache.shape[-1]]
    narrow, scales, wide = (part[at] for part in own.parts(cache))
    groups = narrow.view(FP8).float().unflatten(-1, (-1, own.group))
    columns = groups.mul_(scales.view(own.scale_dtype).float()[..., None]).flatten(-2)
    return torch.cat([columns, wide.view(torch.bfloat16)], -1) if own.wide else columns


def write(cache: torch.Tensor, at: Places, values: torch.Tensor) -> None:
    """Stores float32 rows. A group's scale is the least power of two that lets it fit e4m3."""
    if cache.dtype != torch.uint8:
        cache[at] = _saturated(values) if cache.dtype == FP8 else values.to(cache.dtype)
        return
    own = _FORMATS[cache.shape[-1]]
    narrow, wide = values.split([own.narrow, own.wide], -1)
    groups = narrow.unflatten(-1, (-1, own.group))
    largest = groups.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    scales = (largest / _LARGEST).clamp(min=_LEAST_SCALE).log2().ceil().exp2()
    narrow = _saturated(groups / scales).flatten(-2)
    stored = narrow, scales[..., 0].to(own.scale_dtype), wide.bfloat16()
    for part, numbers in zip(own.parts(cache), stored, strict=True):
        part[at] = numbers.contiguous().view(torch.uint8)


def _saturated(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-_LARGEST, _LARGEST).to(FP8)
