"""Attention as a drop-in module, in the form that KernelBench scripts use."""

from __future__ import annotations

import torch

from vortex_kernels.errors import CompileError
from vortex_kernels.integrations.sdpa import SdpaCall, route
from vortex_kernels.ops.attention.api.backend import (
    BATCHED,
    Precision,
    Tensors,
    check_precision,
    check_switches,
)


class ModelNew(torch.nn.Module):
    """`scaled_dot_product_attention(Q, K, V, is_causal=causal)` through `sdpa`. GQA is inferred."""

    def __init__(self, causal: bool = False, precision: Precision = "exact") -> None:
        super().__init__()
        check_switches(causal=causal)
        check_precision(precision)
        self.causal = causal
        self.precision = precision

    def forward(self, Q: torch.Tensor, K: torch.Tensor, V: torch.Tensor) -> torch.Tensor:
        try:
            grouped = Q.dim() > 3 and Q.size(-3) > K.size(-3)
        except (AttributeError, IndexError, RuntimeError):
            grouped = False
        call = SdpaCall(Q, K, V, is_causal=self.causal, enable_gqa=grouped)
        try:
            return route(call, self.precision, by_name=True)
        except (TypeError, IndexError, RuntimeError) as error:
            if not isinstance(error, CompileError | torch.OutOfMemoryError):
                BATCHED.check(Tensors(Q, K, V))  # Names the argument, where torch has refused one.
            raise

    def extra_repr(self) -> str:
        return f"causal={self.causal}, precision={self.precision!r}"
