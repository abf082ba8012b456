"""The 8-bit kernel's rounding, in plain PyTorch.

CPU tensors run it for `precision="int8"`, and the tests hold the kernel to it. The CUDA is in
kernels_cu/attention/int8.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

BLOCK_KEYS = 128
_SAMPLES = 128
_PEAK_FLOOR = 1 / 4
_SMALLEST_AMPLITUDE = 2.0**-118
_LARGEST_E4M3 = 448
_TOP_BYTE = 126
_ROTATED_COLUMNS = 32
_COLUMN_SIGNS = 0x4259F1BA


class Rounded(NamedTuple):
    """Q and K as integers with their steps, V rounded and scaled back, all with q's heads."""

    q: torch.Tensor
    query_steps: torch.Tensor
    k: torch.Tensor
    key_steps: torch.Tensor
    v: torch.Tensor
    with_mean: torch.Tensor  # q times the mean that was taken from K
    fp8: bool  # P and V are e4m3

    def logits(self, rows: slice, scale: float) -> torch.Tensor:
        """Returns logits without the mean's part. For FP8, negated scores lose their low byte."""
        negated = self.q[:, :, rows] @ self.k.mT * -math.copysign(1, scale)
        steps = self.query_steps[:, :, rows] * (256 * abs(scale)) * self.key_steps.mT
        return (-0.5 - (negated / 256).floor() if self.fp8 else -negated / 256) * steps


def round_inputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, live: torch.Tensor, band: range, fp8: bool
) -> Rounded:
    """Rounds `[B, H, S, D]` floats as the kernel does.

    `live` is `[B, Hkv, Sk]`: the keys that some query sees. They lie within `band`.
    """

    def for_each_head(x: torch.Tensor) -> torch.Tensor:
        return x.repeat_interleave(q.shape[1] // x.shape[1], 1)

    def for_each_key(x: torch.Tensor) -> torch.Tensor:
        return for_each_head(x.expand(-1, -1, -1, BLOCK_KEYS, -1).flatten(2, 3)[:, :, : k.shape[2]])

    dead = ~live[..., None]
    mean, balance = _measure_channels(q, k, live, band)
    queries = _rotate(q / for_each_head(balance))
    keys = _in_blocks(_rotate(((k - mean) * balance).masked_fill(dead, 0)))
    query_steps, key_steps = _amplitude(queries, (-1,)) / 127, _amplitude(keys, (-2, -1)) / 127
    values = _in_blocks(v.masked_fill(dead, 0))
    return Rounded(
        q=(queries / query_steps).round(),
        query_steps=query_steps / _ROTATED_COLUMNS,
        k=for_each_key((keys.bfloat16() / key_steps).round()),
        key_steps=for_each_key(key_steps),
        v=for_each_key(_to_e4m3(values, (-2, -1)) if fp8 else values),
        with_mean=q @ for_each_head(mean).mT,
        fp8=fp8,
    )


def round_logits(logits: torch.Tensor) -> torch.Tensor:
    """Returns the logits whose exponentials are the weights that the kernel multiplies V by."""
    keys = logits.shape[-1]
    padded = torch.nn.functional.pad(logits, (0, -keys % BLOCK_KEYS), value=-math.inf)
    blocks = padded.unflatten(-1, (-1, BLOCK_KEYS))
    top = blocks.amax(-1, keepdim=True)
    exact_bytes = (blocks - top) * (8 / math.log(2)) + _TOP_BYTE
    rounded = exact_bytes.nan_to_num(0).clamp(0, _TOP_BYTE).round().to(torch.uint8)
    weights = rounded.view(torch.float8_e4m3fn).to(logits.dtype) / _LARGEST_E4M3
    return (top + weights.log()).flatten(-2)[..., :keys]


def _measure_channels(
    q: torch.Tensor, k: torch.Tensor, live: torch.Tensor, band: range
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns K's mean, and the factor that gives each column the same peak in K as in Q."""
    samples = torch.arange(_SAMPLES, device=q.device)
    bounds = band.start + len(band) * torch.arange(_SAMPLES + 1, device=q.device) // _SAMPLES
    # Each sample is the first live key in its share of the band. An attention sink is usually one.
    count = live.shape[2]
    positions = torch.arange(count, device=q.device).expand_as(live).masked_fill(~live, count)
    next_live = torch.nn.functional.pad(positions, (0, 1), value=count).flip(2).cummin(2).values
    chosen = next_live.flip(2)[:, :, bounds[:-1].clamp(max=count)]
    found = (chosen < bounds[1:])[..., None] & (chosen < count)[..., None]
    keys = k.take_along_dim(chosen.clamp(max=count - 1)[..., None], 2).nan_to_num(0, 0, 0) * found
    mean = (keys / found.sum(2, keepdim=True).clamp(min=1)).sum(2, keepdim=True)

    grouped = q.unflatten(1, (k.shape[1], -1))
    rows = q.shape[2] * (2 * samples + 1) // (2 * _SAMPLES)
    queries = grouped[:, :, samples % grouped.shape[2], rows].nan_to_num(0, 0, 0)
    return mean, (_relative_peaks(queries) / _relative_peaks((keys - mean) * found)).sqrt()


def _relative_peaks(rows: torch.Tensor) -> torch.Tensor:
    peaks = rows.abs().amax(2, keepdim=True)
    total = peaks.sum(3, keepdim=True)
    usable = (total > 1e-30) & (total < 1e30)
    width = rows.shape[3] + -rows.shape[3] % 8  # The kernel gets rows padded with zeros.
    return torch.where(usable, peaks * width / total, 1) + _PEAK_FLOOR


def _rotate(rows: torch.Tensor) -> torch.Tensor:
    """Flips some columns' signs, then takes a Hadamard transform of each 32."""
    columns = range(_ROTATED_COLUMNS)
    matrix = [
        [(-1) ** ((i & j).bit_count() + (_COLUMN_SIGNS >> i & 1)) for j in columns] for i in columns
    ]
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[3] % _ROTATED_COLUMNS))
    return (padded.unflatten(3, (-1, _ROTATED_COLUMNS)) @ rows.new_tensor(matrix)).flatten(3)


def _in_blocks(rows: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[2] % BLOCK_KEYS))
    return padded.unflatten(2, (-1, BLOCK_KEYS))


def _amplitude(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return values.abs().amax(axes, keepdim=True).clamp(min=_SMALLEST_AMPLITUDE)


def _to_e4m3(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    amplitude = _amplitude(values, axes)
    scaled = values * torch.full_like(amplitude, _LARGEST_E4M3).div(amplitude)
    return scaled.to(torch.float8_e4m3fn).to(values.dtype) * (amplitude / _LARGEST_E4M3)
