"""The kernels of `select_keys`, for any GPU from sm_80. They take a `Selection`'s tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from vortex_kernels.jit.binding.steps import Int, Step, View, ceil_div, minimum
from vortex_kernels.ops.attention.call.gpus import Gpu
from vortex_kernels.ops.attention.call.indexer import WIDTH, Selection
from vortex_kernels.ops.attention.call.keys.rows import FP8

SOURCE = "attention/sparse/select.cu"
_RANKS = 121_000_000 // 4  # The scratch holds so many. With 32,768 keys, that makes whole waves.
_BLOCK_KEYS, _MOST_TILES = 64, 512  # As in kernels_cu/attention/sparse/logits.cuh.
MOST_KEYS = _RANKS - _BLOCK_KEYS
_QUERY_CLASSES = 1, 2, 8


class Indexer(NamedTuple):
    """All that the kernels and their arguments depend on."""

    gpu: Gpu
    dtypes: tuple[torch.dtype, ...]  # Those of q, k and the weights.
    heads: int
    queries: int  # The most that a tile should take.
    top_k: int
    key_rank: int = 2
    given: tuple[str, ...] = ()  # The names of the optional tensors.
    whole_runs: bool = True  # As in kernels_cu/attention/sparse/indexer.cuh.

    @classmethod
    def of(cls, call: Selection, gpu: Gpu) -> Indexer:
        share = len(call.q) // (1 if call.page_table is None else len(call.page_table))
        fitting = [n for n in _QUERY_CLASSES if n * (call.room + _BLOCK_KEYS) <= _RANKS]
        queries = next((n for n in fitting if n >= share), fitting[-1])
        given = tuple(name for name in call._fields[4:] if getattr(call, name) is not None)
        dtypes = tuple(x.dtype for x in call[:3])  # type: ignore[attr-defined]
        k, scales = call.k, call.k_scale
        is_near = max(k.stride(-2), 0 if scales is None else scales.stride(-1)) < 2**30
        whole_runs = is_near and (k.shape[-2] % 16 == 0 or k.shape[-2] == call.room)
        return cls(gpu, dtypes, call.q.shape[1], queries, call.top_k, k.dim(), given, whole_runs)

    def constants(self) -> dict[str, Any]:
        q, k, weights = self.dtypes
        heads = ceil_div(self.heads, 8) * 8
        fp8_products = self.gpu.is_hopper and q.itemsize == k.itemsize == 1
        in_group = min(self.queries, 4, (256 if fp8_products else 128) // heads)
        groups = 1 + (self.queries > in_group)
        # Two warpgroups of four queries that take turns are 4% faster than three of two.
        # A thread holds its scores, its weights, two blocks of keys, and their addresses.
        registers = in_group * heads * 3 // 4 + (32 if fp8_products else 64) + 48
        return {
            "T": next((x for x in (q, k) if x.itemsize == 2), torch.float16),
            "WEIGHT_T": weights,
            "FP8_QUERIES": q == FP8,
            "FP8_KEYS": k.itemsize == 1,
            "WHOLE_RUNS": self.whole_runs,
            "HEADS": heads,
            "GROUP_QUERIES": in_group,
            "GROUPS": groups,
            "RESIDENT_BLOCKS": max(1, 512 // (groups * registers)),
            "WARPGROUPS": self.gpu.is_hopper,
        }

    def step_and_result(self) -> tuple[Step, View]:
        constants, (k, scales) = self.constants(), self._keys_and_scales()
        q, table = _bytes("q", 3, self.dtypes[0]), self._optional("page_table", 2)
        tokens, tile = q.sizes[0], constants["GROUPS"] * constants["GROUP_QUERIES"]
        sequences: Int = table.sizes[0] if table else 1
        room = k.sizes[1] * (table.sizes[1] if table else k.sizes[0])
        row = ceil_div(room, _BLOCK_KEYS) * _BLOCK_KEYS
        tiles = minimum(sequences * ceil_div(tokens // sequences, tile), _MOST_TILES)
        chosen = View.of_buffer((tokens, self.top_k), torch.int32)
        arguments: dict[str, Any] = {"q": q, "k": k, "scales": scales, "page_table": table}
        arguments |= {name: self._optional(name, 1) for name in ("starts", "ends")}
        arguments |= {
            "weights": _input("weights", 2, self.dtypes[2]),
            "chosen": chosen,
            "ranks": View.of_buffer((minimum(tiles * tile, _RANKS // row), row), torch.uint32),
            "multiprocessors": self.gpu.multiprocessors,
        }
        title = f"select_keys ({self.heads} heads, tiles of {tile})"
        return Step(SOURCE, "select_keys", constants, arguments, title), chosen

    def _optional(self, name: str, rank: int) -> View | None:
        return _input(name, rank, torch.int32) if name in self.given else None

    def _keys_and_scales(self) -> tuple[View, View | None]:
        """Returns both as `[pages, slots, bytes]`."""
        k = _bytes("k", self.key_rank, self.dtypes[1])
        if self.dtypes[1] == torch.uint8:
            columns, scales = (k._replace(strides=(k.strides[0], n, 1)) for n in (WIDTH, 4))
            return columns, scales.moved(k.sizes[1] * WIDTH)
        axes = (0, 1) if self.key_rank == 3 else (None, 0)
        own = _bytes("k_scale", self.key_rank - 1, torch.float32).axes(*axes, None)
        return k.axes(*axes, self.key_rank - 1), own if "k_scale" in self.given else None


def _input(name: str, rank: int, dtype: torch.dtype) -> View:
    return View.of_input(Selection._fields.index(name), rank, dtype)


def _bytes(name: str, rank: int, dtype: torch.dtype) -> View:
    """Returns an input with its strides counted in bytes."""
    view = _input(name, rank, torch.uint8)
    return view._replace(strides=tuple(stride * dtype.itemsize for stride in view.strides))
