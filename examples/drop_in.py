"""Swap a model's SDPA for ModelNew. On a machine with no GPU, this runs the CPU reference."""

import torch

import vortex_kernels as vk


class Model(torch.nn.Module):
    def forward(self, Q, K, V):
        return torch.nn.functional.scaled_dot_product_attention(Q, K, V, is_causal=True)


device = "cuda" if torch.cuda.is_available() else "cpu"
Q, K, V = torch.randn(3, 2, 8, 512, 128, device=device, dtype=torch.bfloat16)

out = vk.ModelNew(causal=True)(Q, K, V)

torch.testing.assert_close(out, Model()(Q, K, V), atol=1e-2, rtol=1e-2)
print(f"ModelNew matches SDPA on {device}")
