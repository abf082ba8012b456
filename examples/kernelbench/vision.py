"""Self-attention over the pixels of an image, as a KernelBench problem and its answer."""

import torch
import torch.nn.functional as F
from torch import nn

import vortex_kernels as vk


class Model(nn.Module):
    def __init__(self, embed_dim, num_heads):
        super().__init__()
        self.attn = nn.MultiheadAttention(embed_dim, num_heads)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, x):
        pixels = x.flatten(2).permute(2, 0, 1)
        attended, _ = self.attn(pixels, pixels, pixels)
        return self.norm(attended + pixels).permute(1, 2, 0).reshape(x.shape)


class ModelNew(nn.Module):
    def __init__(self, embed_dim, num_heads):
        super().__init__()
        self.attn = nn.MultiheadAttention(embed_dim, num_heads)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, x):
        pixels = x.flatten(2).permute(2, 0, 1)
        with vk.override_sdpa():  # The module calls SDPA only when no weights are wanted.
            attended, _ = self.attn(pixels, pixels, pixels, need_weights=False)
        # In bf16, rounding the sum would use up most of the tolerance.
        weight, bias = self.norm.weight.float(), self.norm.bias.float()
        normed = F.layer_norm(attended.float() + pixels, weight.shape, weight, bias, self.norm.eps)
        return normed.to(x.dtype).permute(1, 2, 0).reshape(x.shape)


def get_init_inputs():
    return [128, 4]


def get_inputs(side=128):
    return [torch.rand(2, 128, side, side)]
