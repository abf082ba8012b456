"""Causal attention on a sequence that is spread over processes.

    torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py

It uses NCCL where each rank has a GPU of its own, and gloo otherwise.
"""

import os

import torch
import torch.distributed as dist

import vortex_kernels as vk

gpus = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else "cpu"
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")

torch.manual_seed(0)  # A real model would only ever hold its own shard.
whole = torch.randn(3, 1, 8, 1001, 64, dtype=torch.bfloat16).to(device)
q, k, v = whole.tensor_split(dist.get_world_size(), 3)[dist.get_rank()]

out = vk.sequence_parallel_attention(q, k, v, causal=True)

expected = vk.attention(*whole, causal=True).tensor_split(dist.get_world_size(), 2)
torch.testing.assert_close(out, expected[dist.get_rank()], atol=1e-2, rtol=1e-2)
print(f"rank {dist.get_rank()} matches attention on the whole sequence")
dist.destroy_process_group()
