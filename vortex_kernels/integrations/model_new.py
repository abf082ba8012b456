"""Attention as a drop-in module, in the form that KernelBench scripts use."""

from __future__ import annotations

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention import attention
from vortex_kernels.ops.attention.options import check_precision

_BAKED_LENGTHS = 4


class ModelNew(torch.nn.Module):
    """`scaled_dot_product_attention(Q, K, V, is_causal=causal)` on `[B, H, S, D]` tensors.

    The first four pairs of query and key length each get a kernel with those lengths baked in.
    Any further ones share the kernel that reads its lengths at run time.
    """

    def __init__(self, causal: bool = False, precision: str = "exact") -> None:
        super().__init__()
        if not isinstance(causal, bool):
            raise UnsupportedInput(f"causal is {causal!r}; accepted: True or False")
        check_precision(precision)
        self.causal = causal
        self.precision = precision
        self._baked: set[tuple[int, int]] = set()

    def forward(self, Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor) -> torch.Tensor:
        try:
            lengths = Q.shape[2], K.shape[2]
        except (AttributeError, IndexError):
            lengths = 0, 0  # attention() says what is wrong.
        static = lengths in self._baked or len(self._baked) < _BAKED_LENGTHS
        causal = "top_left" if self.causal else False
        out = attention(Q, K, V, causal=causal, precision=self.precision, static=static)
        if static:
            self._baked.add(lengths)
        return out

    def extra_repr(self) -> str:
        return f"causal={self.causal}, precision={self.precision!r}"
