"""What PyTorch does for the same problems, and the most that the GPU can do."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from vortex_kernels import timing
from vortex_kernels.bench.results import Ceilings

COPY_BYTES = 2**30
_GEMM_SIZE = 8192
GEMM_FLOPS = 2 * _GEMM_SIZE**3


def sdpa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
    )


def flash_attention_2(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(q, k, v, causal)


def concat(k_nope: torch.Tensor, k_rope: torch.Tensor) -> torch.Tensor:
    return torch.cat([k_nope, k_rope.expand(-1, k_nope.shape[1], -1)], -1)


def copy(size: int = COPY_BYTES) -> timing.Work:
    source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def large_gemm() -> timing.Work:
    a, b = torch.randn(2, _GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device="cuda")
    return lambda: a @ b.T


def measure_ceilings() -> Ceilings:
    return Ceilings(
        gemm_tflops=GEMM_FLOPS / timing.device_ms(large_gemm()) / 1e9,
        copy_gbps=2 * COPY_BYTES / timing.device_ms(copy()) / 1e6,
    )
