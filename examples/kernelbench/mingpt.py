"""A causal self-attention layer like minGPT's, as a KernelBench problem and its answer."""

import math

import torch
from torch import nn

import vortex_kernels as vk


class Model(nn.Module):
    def __init__(self, n_embd, n_head, attn_pdrop, resid_pdrop, max_seqlen):
        super().__init__()
        self.n_head = n_head
        self.c_attn = nn.Linear(n_embd, 3 * n_embd)
        self.c_proj = nn.Linear(n_embd, n_embd)
        self.attn_dropout = nn.Dropout(attn_pdrop)
        self.resid_dropout = nn.Dropout(resid_pdrop)
        self.register_buffer("bias", torch.ones(1, 1, max_seqlen, max_seqlen).tril())

    def forward(self, x):
        length = x.shape[1]
        q, k, v = self.c_attn(x).unflatten(2, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        scores = scores.masked_fill(self.bias[:, :, :length, :length] == 0, -math.inf)
        mixed = self.attn_dropout(scores.softmax(-1)) @ v
        return self.resid_dropout(self.c_proj(mixed.transpose(1, 2).flatten(2)))


class ModelNew(nn.Module):
    """KernelBench matches weights by seed, so the layers are made in the same order."""

    def __init__(self, n_embd, n_head, attn_pdrop, resid_pdrop, max_seqlen):
        super().__init__()
        self.n_head, self.attn_pdrop = n_head, attn_pdrop
        self.c_attn = nn.Linear(n_embd, 3 * n_embd)
        self.c_proj = nn.Linear(n_embd, n_embd)
        self.resid_dropout = nn.Dropout(resid_pdrop)

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(2, (3, self.n_head, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.attn_pdrop if self.training else 0.0
        # The output follows q's memory order, so joining the heads copies nothing.
        mixed = vk.sdpa(q, k, v, dropout_p=dropout, is_causal=True)
        return self.resid_dropout(self.c_proj(mixed.transpose(1, 2).flatten(2)))


def get_init_inputs():
    return [768, 8, 0.0, 0.0, 1024]


def get_inputs(batch=128):
    return [torch.rand(batch, 512, 768)]
