"""The element types that can cross between Python and C++."""

from __future__ import annotations

from typing import NamedTuple

import torch


class CType(NamedTuple):
    """How C++ spells a torch dtype, and the toolkit header that defines it."""

    name: str
    header: str | None = None


C_TYPES: dict[torch.dtype, CType] = {
    torch.bool: CType("bool"),
    torch.int8: CType("int8_t"),
    torch.int16: CType("int16_t"),
    torch.int32: CType("int32_t"),
    torch.int64: CType("int64_t"),
    torch.uint8: CType("uint8_t"),
    torch.uint16: CType("uint16_t"),
    torch.uint32: CType("uint32_t"),
    torch.uint64: CType("uint64_t"),
    torch.float32: CType("float"),
    torch.float64: CType("double"),
    torch.float16: CType("__half", "cuda_fp16.h"),
    torch.bfloat16: CType("__nv_bfloat16", "cuda_bf16.h"),
    torch.float8_e4m3fn: CType("__nv_fp8_e4m3", "cuda_fp8.h"),
    torch.float8_e5m2: CType("__nv_fp8_e5m2", "cuda_fp8.h"),
}
