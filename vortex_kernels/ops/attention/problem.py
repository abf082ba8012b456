"""All that the choice of a kernel and of its tiles depends on. It holds no tensor.

Lengths are rounded to a class, so that one plan serves all that are close. Nothing that a kernel
computes may rest on those: steps read the true ones when they run.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from vortex_kernels.ops.attention import layout
from vortex_kernels.ops.attention.flex.program import Blocks, Variant
from vortex_kernels.ops.attention.gpus import Gpu
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.paged.tensors import Scaling
from vortex_kernels.ops.attention.tensors import Sizes, Tensors
from vortex_kernels.ops.buffers import memory_order

FEW_QUERIES = 64  # Up to this many, the heads of a GQA group share a tile.
_DECODING_STEP = 256  # One query's tiles are chosen for a multiple of this many keys.


class Mask(NamedTuple):
    dtype: torch.dtype
    rank: int
    broadcast: tuple[bool, ...]  # along the batch, the heads, the queries and the keys
    in_pairs: bool = False  # Two neighbouring keys can be read at once.
    in_boxes: bool = False  # It is a 16-bit bias whose rows TMA can read.

    @property
    def is_bias(self) -> bool:
        return self.dtype != torch.bool

    @property
    def per_query(self) -> bool:
        return not self.broadcast[2]


class Pages(NamedTuple):
    """How K and V lie in a cache."""

    size: int  # in slots, or 0 where there is no table
    fp8: bool = False
    latent: bool = False  # V is the first columns of K.
    offsets: bool = False  # Otherwise the sequences have equal shares of the queries.
    k_scaling: Scaling = Scaling()
    v_scaling: Scaling = Scaling()


class Problem(NamedTuple):
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes
    options: Options
    mask: Mask | None = None
    sink_dtype: torch.dtype | None = None
    rope_dim: int = 0
    packed_tokens: int | None = None  # of the queries, where sequences are packed
    order: tuple[int, ...] = (0, 1, 2, 3)  # of q's axes in memory: four, or [tokens, H, D]
    broadcast: tuple[tuple[bool, ...], ...] = ((), (), ())  # the outer axes of q, k and v
    pages: Pages | None = None  # Its queries are packed, and only their longest is known.
    alibi_rank: int = 0  # of the slopes, if there are any
    tokens_first: bool = False  # q, k, v and the output have their second and third axes swapped.

    @property
    def variant(self) -> Variant | None:
        return self.options.variant

    @property
    def blocks(self) -> Blocks | None:
        return self.variant.blocks if self.variant else None

    @property
    def changes_scores(self) -> bool:
        """Whether it has a score function."""
        return self.variant is not None and self.variant.program.score is not None

    @property
    def may_be_sparse(self) -> bool:
        """Whether a mask may hide other blocks from each tile."""
        mask = self.mask
        return bool(self.blocks or (mask and not mask.is_bias and not any(mask.broadcast[2:])))

    @property
    def features(self) -> set[str]:
        """What a kernel must declare to be given this problem."""
        present = {
            "mask": self.mask is not None,
            "sinks": self.sink_dtype is not None,
            "ALiBi": self.alibi_rank > 0,
            "packed": self.packed_tokens is not None,
            "paged": self.pages is not None,
            "FP8 cache": self.pages is not None and self.pages.fp8,
            "rope": self.rope_dim > 0,
            "wide heads": max(self.sizes.head_dim, self.sizes.value_dim) > layout.WIDEST_ON_CHIP,
            "float32": self.dtype == torch.float32 and self.options.precision != "int8",
            "int8" if self.options.precision == "int8" else "exact": True,
        }
        return self.options.features | {name for name, there in present.items() if there}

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
        return any(cause is not None for cause in causes)

    @property
    def title(self) -> str:
        """In a user's words, for the message of a compile."""
        sizes, options = self.sizes, self.options
        dims = "/".join(map(str, dict.fromkeys([sizes.head_dim, sizes.value_dim])))
        band = "window" if options.left is not None or options.right else "causal"
        words = [str(self.dtype).removeprefix("torch."), f"head dim {dims}"]
        words += ["decoding"] * (sizes.query_len == 1)
        words += [band] * (options.left is not None or options.right is not None)
        words += ["dropout"] * (options.dropout_p > 0)
        unsaid = {"left", "right", "top_left", "dropout_p", "return_lse"}
        unsaid |= {"exact", "float32", "wide heads"} | ({"packed"} if self.pages else set())
        return f"attention ({', '.join(words + sorted(self.features - unsaid))})"


def describe(
    tensors: Tensors, sizes: Sizes, options: Options, gpu: Gpu, exact: bool = False
) -> Problem:
    """With `exact`, the lengths are kept as they are."""
    q, mask, packed = tensors.q, tensors.mask, tensors.query_starts is not None
    tokens = len(q) if packed else None
    if packed and not exact:
        offsets, *longest = map(packed_class, (sizes.batch + 1, sizes.query_len, sizes.key_len))
        sizes = sizes._replace(batch=offsets - 1, query_len=longest[0], key_len=longest[1])
        tokens = packed_class(len(q))
    elif not exact:
        query_len, key_len = length_classes(sizes.query_len, sizes.key_len)
        sizes = sizes._replace(query_len=query_len, key_len=key_len)
    return Problem(
        gpu,
        q.dtype,
        sizes,
        options,
        mask=None if mask is None else _describe_mask(mask, packed, options),
        sink_dtype=None if tensors.sinks is None else tensors.sinks.dtype,
        rope_dim=tensors.rope_dim,
        packed_tokens=tokens,
        alibi_rank=0 if tensors.alibi_slopes is None else tensors.alibi_slopes.dim(),
        order=memory_order(q),
        broadcast=tuple(
            tuple(step == 0 for step in x.stride()[:-1]) for x in (q, tensors.k, tensors.v)
        ),
    )


def length_classes(queries: int, keys: int) -> tuple[int, int]:
    """Tiles are multiples of 64 rows, so beyond that all lengths of a class make as many."""
    few = queries <= FEW_QUERIES and keys > _DECODING_STEP
    return _class_of(queries, _step(queries)), _class_of(
        keys, _DECODING_STEP if few else _step(keys)
    )


def packed_class(count: int) -> int:
    """Coarser, as the number of tiles is only an estimate there, and five counts vary at once."""
    return _class_of(count, 1 << max(0, count.bit_length() - 1))


def _step(length: int) -> int:
    return 64 if length > 64 else 8 if length > 8 else 1


def _class_of(length: int, step: int) -> int:
    """A multiple of `step` stands for itself, and the rest by the middle between two multiples."""
    return length - length % step + step // 2 if length % step else length


def _describe_mask(mask: torch.Tensor, packed: bool, options: Options) -> Mask:
    compact = layout.compact_mask(mask)
    in_pairs = compact.shape[2] > 1 and not packed and layout.has_aligned_rows(compact, 2)
    # A model's boolean masks are only read at their edges, so pairs are not worth a second kernel.
    in_pairs = in_pairs and not (options.host_bound and mask.dtype == torch.bool)
    in_boxes = in_pairs and mask.dtype.itemsize == 2 and layout.fits_tma(compact)
    broadcast = tuple(size == 1 for size in compact.shape)
    return Mask(mask.dtype, mask.dim(), broadcast, in_pairs, in_boxes)
