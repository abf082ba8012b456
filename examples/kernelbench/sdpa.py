"""Plain scaled dot-product attention, as a KernelBench problem and its answer."""

import torch

import vortex_kernels as vk


class Model(torch.nn.Module):
    def forward(self, Q, K, V):
        return torch.nn.functional.scaled_dot_product_attention(Q, K, V)


class ModelNew(vk.ModelNew):
    """With its defaults, the package's own `ModelNew` is the whole answer."""


def get_init_inputs():
    return []


def get_inputs(batch=32):
    return [torch.rand(batch, 32, 512, 1024) for _ in range(3)]
