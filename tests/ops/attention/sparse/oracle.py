"""Sparse MLA in float64, and the FP8 rows byte by byte, sharing no code with the package."""

import math

import torch

FP8 = torch.float8_e4m3fn


def as_bytes(x):
    return x.contiguous().view(torch.uint8)


def fp8_pages(size, pages, slots, device, dtype=torch.float64):
    """Returns random pages with rows of that size, and the numbers that they are read as."""
    narrow, group, wide = {656: (512, 128, 64), 584: (448, 64, 64), 132: (128, 128, 0)}[size]
    low = (64 * torch.randn(pages, slots, narrow)).clamp(-448, 448).to(FP8)
    high = torch.randn(pages, slots, wide).bfloat16()
    scales = (0.5 + torch.rand(pages, slots, narrow // group)) / 64
    if size == 656:
        stored = torch.cat([as_bytes(low), as_bytes(scales), as_bytes(high)], 2).flatten(1)
    elif size == 584:
        exponents = torch.randint(119, 123, (pages, slots, 8), dtype=torch.uint8)
        scales = 2.0 ** (exponents[..., :7].double() - 127)
        columns = torch.cat([as_bytes(low), as_bytes(high)], 2)
        stored = torch.cat([columns.flatten(1), exponents.flatten(1)], 1)
    else:
        stored = torch.cat([as_bytes(low).flatten(1), as_bytes(scales).flatten(1)], 1)
    numbers = low.double() * scales.double().repeat_interleave(group, 2)
    padded = torch.nn.functional.pad(stored, (0, 64), value=255).to(device)
    pages = padded[:, : slots * size].unflatten(1, (slots, size))
    return pages, torch.cat([numbers, high.double()], 2).to(dtype).to(device, torch.float64)


def exact(q, choices, scale, value_dim=512, sinks=None):
    """Returns the output and the LSE. `choices` has each cache, and its rows for each token."""
    outs, lses = [], []
    for token, query in enumerate(q.double()):
        keys = torch.cat([cache.flatten(0, -2)[rows[token]].double() for cache, rows in choices])
        logits = query @ keys.T * scale
        if sinks is not None:
            logits = torch.cat([logits, sinks.double()[:, None]], 1)
        outs.append(logits.softmax(1)[:, : len(keys)] @ keys[:, :value_dim])
        lses.append(logits.logsumexp(1) if logits.numel() else query[:, 0].detach() - math.inf)
    return torch.stack(outs), torch.stack(lses)


def listed(indices, counts=None, size=math.inf):
    """Returns the rows that each token reads."""
    counts = [None] * len(indices) if counts is None else counts.tolist()
    pairs = zip(indices.tolist(), counts, strict=True)
    return [[i for i in row[:count] if 0 <= i < size] for row, count in pairs]


def best_keys(q, k, weights, top_k, start, end):
    """Returns one query's choice in rising order. `k` has its scales applied."""
    logits = (weights.double() @ (q.double() @ k.double().T).relu()).tolist()
    return sorted(sorted(range(start, end), key=lambda i: (-logits[i], i))[:top_k])
