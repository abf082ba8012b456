"""Inputs for the MLA copies."""

import torch


def random_bits(device, *shape, dtype=torch.bfloat16):
    """Every bit pattern, NaNs among them."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    if shape[-1] == 0:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randint(256, size, dtype=torch.uint8, device=device).view(dtype)


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


LAYOUTS = {
    "k one element in": lambda k, n, r: (shifted(k), n, r),
    "rope one element in": lambda k, n, r: (k, n, shifted(r)),
    "heads outermost": lambda k, n, r: (k.transpose(0, 1).contiguous().transpose(0, 1), n, r),
    "columns strided": lambda k, n, r: (k.mT.contiguous().mT, n.mT.contiguous().mT, r),
    "expanded inputs": lambda k, n, r: (k, n[:, :1].expand_as(n), r[:1].expand_as(r)),
    "every other token": lambda k, n, r: (k[::2], n[::2], r[::2]),
    "odd stride on size 1": lambda k, n, r: (k, n, r.as_strided(r.shape, (64, 3, 1))),
    "inputs share a buffer": lambda k, n, r: (k, n, n[:, :1, 64:]),
}
