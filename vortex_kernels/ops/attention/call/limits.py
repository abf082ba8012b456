"""The sizes, dtypes and GPUs that no kernel takes."""

from __future__ import annotations

import torch

from vortex_kernels.errors import UnsupportedInput
from vortex_kernels.ops.attention.call import gpus
from vortex_kernels.ops.attention.call.layout import WIDEST_ON_CHIP
from vortex_kernels.ops.attention.call.tensors import Sizes, Tensors

# Beyond this, the tensor cores' truncated sums would show in fp32 scores.
MAX_DIM = 2048
# Keeps sums of lengths and window bounds within the kernel's 32-bit positions.
MAX_TOKENS = 2**29 - 1
MAX_UNITS = 2**30


def check_gpu(gpu: gpus.Gpu) -> None:
    if not gpu.is_supported:
        raise UnsupportedInput(f"the GPU is {gpu.arch}; accepted for attention: {gpus.OLDEST}")


def check_supported(tensors: Tensors, sizes: Sizes, precision: str, gpu: gpus.Gpu) -> None:
    q = tensors.q
    check_gpu(gpu)
    if q.dtype == torch.float64:
        raise UnsupportedInput(f"q is {q.dtype}; accepted on CUDA: bfloat16, float16 or float32")
    widest, where = (WIDEST_ON_CHIP, " in 8 bits") if precision == "int8" else (MAX_DIM, "")
    for name, dim in (("q", sizes.head_dim), ("v", sizes.value_dim)):
        if dim > widest:
            raise UnsupportedInput(f"{name} has head dim {dim}; accepted{where}: up to {widest}")
    for name, tensor in (("q", q), ("k", tensors.k)):
        if (tokens := tensor.shape[2 if tensor.dim() == 4 else 0]) > MAX_TOKENS:
            raise UnsupportedInput(f"{name} has {tokens} tokens; accepted: under 2^29")
