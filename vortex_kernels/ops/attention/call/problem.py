"""A problem: all that the choice of a kernel and of its tiles depends on. It holds no tensor.

Lengths are rounded to a class, so that one plan serves all that are close. Nothing that a kernel
computes may rest on those: steps read the true ones when they run.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import View
from vortex_kernels.jit.constants import Constant
from vortex_kernels.ops.attention.call import layout
from vortex_kernels.ops.attention.call.gpus import Gpu
from vortex_kernels.ops.attention.call.options import Options
from vortex_kernels.ops.attention.call.tensors import Extra, Sizes
from vortex_kernels.ops.attention.variants.program import Blocks, Variant

FEW_QUERIES = 64  # Up to this many, the heads of a GQA group share a tile.
_DECODING_STEP = 256  # One query's tiles are chosen for a multiple of this many keys.


class Mask(NamedTuple):
    """What kernels need to know of a mask tensor."""

    dtype: torch.dtype
    rank: int
    broadcast: tuple[bool, ...]  # Along the batch, the heads, the queries and the keys.
    in_pairs: bool = False  # Two neighbouring keys can be read at once.
    in_boxes: bool = False  # It is a 16-bit bias whose rows TMA can read.

    @classmethod
    def of(cls, mask: torch.Tensor, packed: bool, options: Options) -> Mask:
        compact = layout.compact_mask(mask)
        in_pairs = compact.shape[2] > 1 and not packed and layout.has_aligned_rows(compact, 2)
        # A model's boolean masks are only read at their edges, so pairs are not worth a kernel.
        in_pairs = in_pairs and not (options.host_bound and mask.dtype == torch.bool)
        in_boxes = in_pairs and mask.dtype.itemsize == 2 and layout.fits_tma(compact)
        broadcast = tuple(size == 1 for size in compact.shape)
        return cls(mask.dtype, mask.dim(), broadcast, in_pairs, in_boxes)

    @property
    def is_bias(self) -> bool:
        return self.dtype != torch.bool

    @property
    def per_query(self) -> bool:
        return not self.broadcast[2]


@dataclass(frozen=True)
class Source:
    """Where kernels read K and V: here in order, from tensors. keys/ has those in a cache."""

    # Keys are found through a table. Only the device knows their number, so it divides the work.
    is_scattered: ClassVar[bool] = False
    is_uneven: ClassVar[bool] = False  # Queries differ in their number of keys.
    # Turns `[tokens, H, D]` into the kernels' `[batch, H, queries, D]`.
    token_axes: ClassVar[tuple[int | None, ...]] = None, 1, 0, 2
    latent: bool = False  # V is the first columns of K.
    into: bool = field(default=False, kw_only=True)  # The output goes to the caller's tensor.

    def features(self) -> set[str]:
        """Returns what a kernel must declare to read from here."""
        return set()

    def scales_keys(self) -> bool:
        return False

    def constants(self) -> dict[str, Constant]:
        """Returns the constants of kernels_cu/attention/keys/source.cuh."""
        off = dict.fromkeys(["PAGED", "FP8_CACHE", "GATHERED", "STATISTICS", "NEW_MASK"], False)
        return {**off, "PAGE_SIZE": 0, "ROW_BYTES": 0}

    def views(self, problem: Problem) -> dict[str, View | None]:
        """Returns those of `Operands` that are not views of tensors in order."""
        return {}

    def second_result(self, lse: View | None) -> View | None:
        """Returns what a call gives after its output."""
        return lse

    def arguments(
        self, problem: Problem, rows: int, heads: int, workers: int, splits: int
    ) -> dict[str, Any]:
        """Returns its own arguments, for `workers` tiles at once of `rows` from so many `heads`."""
        return {}


class Problem(NamedTuple):
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes
    options: Options
    mask: Mask | None = None
    extras: tuple[tuple[Extra, torch.dtype, int], ...] = ()  # Each given one, its dtype and rank.
    rope_dim: int = 0
    packed_tokens: int | None = None  # The number of queries, where sequences are packed.
    order: tuple[int, ...] = (0, 1, 2, 3)  # The output's axes in memory: four, or [tokens, H, D].
    broadcast: tuple[tuple[bool, ...], ...] = ((), (), ())  # Along the outer axes of q, k and v.
    source: Source = Source()
    tokens_first: bool = False  # q, k, v and the output have their second and third axes swapped.

    @property
    def variant(self) -> Variant | None:
        return self.options.variant

    @property
    def blocks(self) -> Blocks | None:
        return self.variant.blocks if self.variant else None

    @property
    def changes_scores(self) -> bool:
        """Whether the problem has a score function."""
        return self.variant is not None and self.variant.program.score is not None

    @property
    def has_biasing_extra(self) -> bool:
        return any(extra.is_bias for extra, _, _ in self.extras)

    @property
    def may_be_sparse(self) -> bool:
        """Whether a mask may hide other blocks from each tile."""
        mask = self.mask
        return bool(self.blocks or (mask and not mask.is_bias and not any(mask.broadcast[2:])))

    @property
    def has_low_blocks(self) -> bool:
        """Whether a BlockMask's rows call for tiles of 64, and two of those fit on a Hopper SM."""
        narrow = max(self.sizes.head_dim, self.sizes.value_dim) <= 128
        return narrow and self.blocks is not None and self.blocks.queries % 128 != 0

    @property
    def features(self) -> set[str]:
        """What a kernel must declare to be given this problem."""
        present = {
            "mask": self.mask is not None,
            "packed": self.packed_tokens is not None,
            "rope": self.rope_dim > 0,
            "wide heads": max(self.sizes.head_dim, self.sizes.value_dim) > layout.WIDEST_ON_CHIP,
            "float32": self.dtype == torch.float32 and self.options.precision != "int8",
            "int8" if self.options.precision == "int8" else "exact": True,
        }
        present |= {extra.feature: True for extra, _, _ in self.extras}
        own = {name for name, there in present.items() if there}
        return self.options.features | self.source.features() | own

    @property
    def band_keys(self) -> int:
        """The most keys that one query sees."""
        options, queries, keys = self.options, self.sizes.query_len, self.sizes.key_len
        if queries == 1 and keys > 0:
            keys = keys // _DECODING_STEP * _DECODING_STEP or _DECODING_STEP - 1
        keys = len(options.band(queries, keys))
        if options.left is None or options.right is None:
            return keys
        return min(keys, options.left + options.right + 1)

    @property
    def is_triangular(self) -> bool:
        """Whether the average tile covers about half the keys of the longest."""
        causal = self.options.right == 0 and self.options.left is None
        return causal and self.band_keys < 1.5 * self.sizes.query_len

    @property
    def is_uneven(self) -> bool:
        """Whether tiles may differ in their number of keys."""
        causes = self.options.left, self.options.right, self.packed_tokens, self.mask, self.blocks
        return self.source.is_uneven or any(cause is not None for cause in causes)

    @property
    def title(self) -> str:
        """The problem in a user's words, for the message of a compile."""
        sizes, options = self.sizes, self.options
        dims = "/".join(map(str, dict.fromkeys([sizes.head_dim, sizes.value_dim])))
        band = "window" if options.left is not None or options.right else "causal"
        words = [str(self.dtype).removeprefix("torch."), f"head dim {dims}"]
        words += ["decoding"] * (sizes.query_len == 1 and not self.source.is_scattered)
        words += [band] * (options.left is not None or options.right is not None)
        words += ["dropout"] * (options.dropout_p > 0)
        unsaid = {"left", "right", "top_left", "dropout_p", "return_lse"}
        unsaid |= {"exact", "float32", "wide heads", *["packed"] * self.source.is_scattered}
        return f"attention ({', '.join(words + sorted(self.features - unsaid))})"


@functools.lru_cache(maxsize=4096)
def length_classes(queries: int, keys: int) -> tuple[int, int]:
    """Returns the lengths that stand for these two. Past 64 rows, they make as many tiles."""
    few = queries <= FEW_QUERIES and keys > _DECODING_STEP
    key_step = _DECODING_STEP if few else _step(keys)
    return _class_of(queries, _step(queries)), _class_of(keys, key_step)


@functools.lru_cache(maxsize=4096)
def broad_class(count: int) -> int:
    """Returns the count that stands for all between the same two powers of two."""
    return _class_of(count, 1 << max(0, count.bit_length() - 1))


def _step(length: int) -> int:
    return 64 if length > 64 else 8 if length > 8 else 1


def _class_of(length: int, step: int) -> int:
    """Returns a multiple of `step` as it is, and for the rest the middle between two."""
    return length - length % step + step // 2 if length % step else length
