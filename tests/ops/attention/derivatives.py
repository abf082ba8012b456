"""Gradients of attention, and their check against float64."""

import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error, exact, offsets

BOUNDS = {torch.bfloat16: 0.008, torch.float16: 0.001, torch.float32: 3e-6}


def gradients(function, tensors, seeds):
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    used = results[: len(seeds)]
    return torch.autograd.grad(used, leaves, [s.to(r) for s, r in zip(seeds, used, strict=True)])


def in_float64(function, tensors, seeds):
    return gradients(function, [x.double() for x in tensors], seeds)


def seed_for(q, v):
    return torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)


def assert_close(found, expected, tensors):
    for gradient, truth, x in zip(found, expected, tensors, strict=True):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        assert (off := error(gradient, truth)) < BOUNDS[tensors[0].dtype], off


def check(*qkv, learned=(), lengths=None, through_lse=False, at_own_output=False, **options):
    """`learned` names the options that get a gradient too. With `lengths`, of the queries and of
    the keys, the sequences are packed.

    A sink's gradient is one sum over all rows, and may cancel to less than the rounding of the
    output that the kernels take it from. `at_own_output` expects that sum for the rounded output.
    """
    tensors = [*qkv, *(options[name] for name in learned)]
    seeds = [seed_for(qkv[0], qkv[2]), torch.randn_like(qkv[0][..., 0].float())][: 1 + through_lse]

    def ours(q, k, v, *rest):
        given = options | dict(zip(learned, rest, strict=True)) | {"return_lse": True}
        if lengths is None:
            return vk.attention(q, k, v, **given)
        starts = (offsets(each, q.device) for each in lengths)
        return vk.attention_varlen(q, k, v, *starts, *map(max, lengths), **given)

    def truth(q, k, v, *rest):
        given = {
            name: value
            for name, value in options.items()
            if name not in ("deterministic", "static")
        }
        given |= dict(zip(learned, rest, strict=True))
        return exact_packed(q, k, v, *lengths, **given) if lengths else exact(q, k, v, **given)

    found = gradients(ours, tensors, seeds)
    expected = list(in_float64(truth, tensors, seeds))
    if at_own_output and "sinks" in learned:
        out, lse = truth(*(x.double() for x in tensors))
        rounding = (seeds[0] * (ours(*tensors)[0] - out)).sum(-1)
        share = (options["sinks"][:, None] - lse).exp()
        expected[3 + learned.index("sinks")] -= (share * rounding).sum((0, 2))
    assert_close(found, expected, tensors)
    return found


def exact_packed(q, k, v, query_lens, key_lens, mask=None, alibi=None, **options):
    """The output and the LSE, with zeros after the last sequence."""
    results = []
    for i, (queries, keys) in enumerate(zip(query_lens, key_lens, strict=True)):
        first, first_key = sum(query_lens[:i]), sum(key_lens[:i])
        parts = q[first:][:queries], k[first_key:][:keys], v[first_key:][:keys]
        own_mask = None if mask is None else mask[i : i + 1, :, :queries, :keys]
        own = {"mask": own_mask, "alibi": None if alibi is None else alibi[i]}
        results.append(exact(*(x.transpose(0, 1)[None] for x in parts), **own, **options))
    joined = (
        torch.cat([x[0].transpose(0, 1) for x in each]) for each in zip(*results, strict=True)
    )
    return tuple(torch.cat([x, x.new_zeros(len(q) - len(x), *x.shape[1:])]) for x in joined)
