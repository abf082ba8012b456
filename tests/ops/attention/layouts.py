"""Ways for tensors to lie in memory, and the memory that a call takes."""

import torch

from tests.support import needs_gpu_memory


def extra_bytes(call):
    """The most GPU memory that `call` asks for at once, less that of its result.

    What it is given can be a MiB more, depending on the blocks that earlier tests have freed.
    """
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes


def shifted(tensor):
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    return tensor.mT.contiguous().mT


LAYOUTS = {
    "one element in": lambda q, k, v: (shifted(q), shifted(k), shifted(v)),
    "expanded heads": lambda q, k, v: (q, k[:, :1].expand_as(k), v[:, :1].expand_as(v)),
    "expanded batch": lambda q, k, v: (q[:1].expand_as(q), k[:1].expand_as(k), v),
    "expanded tokens": lambda q, k, v: (q, k[:, :, :1].expand_as(k), v[:, :, :1].expand_as(v)),
    "expanded columns": lambda q, k, v: (q, k, v[..., :1].expand_as(v)),
    "expanded and shifted": lambda q, k, v: (q, shifted(k)[:1].expand_as(k), v),
    "v transposed": lambda q, k, v: (q, k, transposed(v)),
    "q transposed": lambda q, k, v: (transposed(q), k, v),
    "every other token": lambda q, k, v: (q[:, :, ::2], k[:, :, ::2], v[:, :, 1::2]),
    "odd stride on size 1": lambda *qkv: [
        x[:1].as_strided((1, *x.shape[1:]), (3, *x.stride()[1:])) for x in qkv
    ],
}


def far_apart(axis, dim=64, dtype=torch.bfloat16):
    """q, k, v and a mask, each with three rows that are 2^30 elements apart along `axis`."""
    needs_gpu_memory(4 + 2 * dtype.itemsize)
    strides = [9 * dim, 3 * dim, dim, 1]
    strides[axis] = 2**30
    buffer = torch.empty(2**31 + 128 * dim, dtype=dtype, device="cuda")
    q, k, v = (buffer.as_strided((3, 3, 3, dim), strides, 32 * dim * i).normal_() for i in range(3))
    mask = torch.empty(2**31 + 2**13, dtype=torch.bool, device="cuda")
    return q, k, v, mask.as_strided((3, 3, 3, 3), strides).bernoulli_(0.7)
