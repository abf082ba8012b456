"""Checks and times gemm.cu against torch's product. It needs a Hopper GPU."""

from pathlib import Path

import torch

import vortex_kernels as vk

module = vk.Template.from_file(Path(__file__).with_name("gemm.cu")).specialize(T=torch.bfloat16)


def gemm(a, b):
    out = a.new_empty(len(a), len(b))
    module.gemm(out, a, b)
    return out


a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16) / 8
found = vk.compare(torch.nn.functional.linear, gemm, [a, b], rtol=1e-2, atol=1e-2)
print(found)
print("gemm matches torch" if found.ok else "gemm is wrong")
