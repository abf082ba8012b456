"""Attention as a drop-in module, in the form that KernelBench scripts use."""

from __future__ import annotations

import torch

from vortex_kernels.errors import CompileError, UnsupportedInput
from vortex_kernels.integrations.sdpa import Call, attend
from vortex_kernels.ops.attention.inputs import Inputs, check
from vortex_kernels.ops.attention.options import check_precision

_BAKED_LENGTHS = 4


class ModelNew(torch.nn.Module):
    """`scaled_dot_product_attention(Q, K, V, is_causal=causal)` through `sdpa`. GQA is inferred.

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
            lengths, grouped = (Q.shape[-2], K.shape[-2]), Q.dim() > 3 and Q.size(-3) > K.size(-3)
        except (AttributeError, IndexError, RuntimeError):
            lengths, grouped = (0, 0), False
        call = Call(Q, K, V, is_causal=self.causal, enable_gqa=grouped)
        if torch.compiler.is_compiling():  # Its lengths may be symbols.
            return attend(call, self.precision)
        static = lengths in self._baked or len(self._baked) < _BAKED_LENGTHS
        try:
            out = attend(call, self.precision, static)
        except (TypeError, IndexError, RuntimeError) as error:
            if not isinstance(error, CompileError | torch.OutOfMemoryError):
                check(Inputs(Q, K, V), None)  # Names the argument, where torch has refused one.
            raise
        if static:
            self._baked.add(lengths)
        return out

    def extra_repr(self) -> str:
        return f"causal={self.causal}, precision={self.precision!r}"
