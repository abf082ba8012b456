"""Random problems for the property tests."""

import math

import torch


def scattered(tensor, rng):
    """The same values in a random memory order, with random gaps."""
    order = list(range(tensor.dim()))
    last = [order.pop()] if rng.random() < 0.85 else []
    rng.shuffle(order)
    order += last
    gaps = [rng.choice([0, 0, 8, 3]) for _ in order]
    buffer = tensor.new_full(
        [tensor.shape[a] + g for a, g in zip(order, gaps, strict=True)], math.nan
    )
    view = buffer.permute([order.index(axis) for axis in range(tensor.dim())])
    return view[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


def random_length(rng):
    return rng.choice(
        [rng.randint(1, 9), 64 * rng.randint(1, 6) + rng.randint(-1, 1), rng.randint(1, 700)]
    )


def random_options(rng, heads, device):
    bound = lambda: rng.choice([None, 0, rng.randint(1, 300)])  # noqa: E731
    return {
        "causal": rng.choice([False, True, "top_left"]),
        "scale": rng.choice([None, None, 0.05, -0.1]),
        "window": rng.choice([None, (bound(), bound())]),
        "softcap": rng.choice([None, None, 5.0]),
        "sinks": rng.choice([None, None, torch.randn(heads, device=device)]),
    }


def random_mask(rng, scores, dtype, device):
    shape = [rng.choice([1, size, size]) for size in scores]
    visible = torch.rand(shape, device=device) > rng.choice([0, 0.2, 0.99])
    visible[..., rng.randint(0, shape[3]) :] &= rng.random() < 0.5
    bias = torch.randn(shape, device=device).masked_fill(~visible, -math.inf)
    return rng.choice([None, None, visible, bias.to(dtype), bias])


def random_widths(rng):
    dim = rng.choice([8 * rng.randint(1, 32), 64, 128, rng.randint(1, 256)])
    return dim, rng.choice([dim, dim, 8 * rng.randint(1, 32)])
