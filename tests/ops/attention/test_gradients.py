"""Gradients against float64, and beside SDPA's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import vortex_kernels as vk
from tests.ops.attention import layouts, packing, two_part_keys
from tests.ops.attention.oracle import error, exact, offsets, random_qkv
from tests.support import DEVICES
from vortex_kernels.ops.attention import operators
from vortex_kernels.ops.attention.gradients import backward, fused
from vortex_kernels.ops.attention.options import Options
from vortex_kernels.ops.attention.reference import backward as by_formula
from vortex_kernels.ops.attention.tensors import Tensors

GIVEN = {"causal": False, "precision": "exact"}
BOUNDS = {torch.bfloat16: 0.008, torch.float16: 0.001, torch.float32: 3e-6}


@pytest.fixture(params=DEVICES)
def device(request):
    """The backward pass is the same behind every kernel."""
    return request.param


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
        assert error(gradient, truth) < BOUNDS[tensors[0].dtype]


def check(*qkv, **options):
    seeds = [seed_for(qkv[0], qkv[2])]
    found = gradients(lambda *x: vk.attention(*x, **options), qkv, seeds)
    assert_close(found, in_float64(lambda *x: exact(*x, **options), qkv, seeds), qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(("dim", "kv_heads"), [(64, 8), (128, 2), (512, 8)])
@pytest.mark.parametrize("kind", ["full", "causal", "padded"])
def test_error_is_at_most_twice_sdpas(dtype, dim, kv_heads, kind):
    qkv = random_qkv("cuda", 2, 8, kv_heads, queries=700, dim=dim, dtype=dtype)
    mask = torch.rand(2, 1, 1, 700, device="cuda") > 0.3 if kind == "padded" else None
    seeds, options = [seed_for(*qkv[::2])], {"causal": kind == "causal", "mask": mask}

    def sdpa(*x):
        return F.scaled_dot_product_attention(
            *x, mask, 0, kind == "causal", enable_gqa=kv_heads < 8
        )

    ours = gradients(lambda *x: vk.attention(*x, **options), qkv, seeds)
    expected = in_float64(lambda *x: exact(*x, **options), qkv, seeds)
    for own, theirs, truth in zip(ours, gradients(sdpa, qkv, seeds), expected, strict=True):
        assert error(own, truth) <= 2 * error(theirs, truth)


OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "top left": {"causal": "top_left"},
    "window": {"causal": True, "window": (40, None)},
    "window on the left": {"window": (40, None)},
    "window far to the right": {"window": (9, 150)},
    "window from the top left": {"causal": "top_left", "window": (40, 0)},
    "softcap": {"softcap": 2.0},
    "negative scale": {"scale": -0.1},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name):
    for queries, keys in [(200, 200), (130, 333), (333, 130), (1, 300)]:
        if queries > 1 or OPTIONS[name].get("causal") != "top_left":  # There dq is zero.
            check(*random_qkv(device, 2, 4, 2, queries, keys), **OPTIONS[name])


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("causal", [False, True, "top_left"])
def test_masks_with_an_empty_row(device, kind, causal):
    mask = torch.rand(2, 1, 130, 333, device=device) > 0.3
    mask[:, :, 5] = False
    if kind != torch.bool:
        mask = torch.randn(mask.shape, device=device).masked_fill(~mask, -math.inf).to(kind)
    check(*random_qkv(device, 2, 4, 2, 130, 333), mask=mask, causal=causal)


@pytest.mark.parametrize(("dim", "value_dim"), [(36, 20), (192, 128), (256, 256)])
def test_widths_with_sinks(device, dim, value_dim):
    check(
        *random_qkv(device, dim=dim, value_dim=value_dim), sinks=4 + torch.randn(4, device=device)
    )


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_any_layout(device, layout):
    if layout == "expanded tokens":  # With equal keys, dq is zero.
        check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in random_qkv(device)))
    else:
        check(*layouts.LAYOUTS[layout](*random_qkv(device)), causal=True)


def test_a_mask_sinks_and_the_lse_have_gradients(device, monkeypatch):
    monkeypatch.setattr(by_formula, "_SCORES_AT_ONCE", 2**16)
    tensors = random_qkv(device, kv_heads=2, dtype=torch.float32)
    tensors += [torch.randn(4, 1, 200, device=device), 4 + torch.randn(4, device=device)]
    seeds = [seed_for(tensors[0], tensors[2]), torch.randn(2, 4, 200, device=device)]

    def ours(q, k, v, mask, sinks):
        return vk.attention(q, k, v, mask=mask, sinks=sinks, causal=True, return_lse=True)

    def truth(q, k, v, mask, sinks):
        return exact(q, k, v, mask=mask, sinks=sinks, causal=True)

    assert_close(gradients(ours, tensors, seeds), in_float64(truth, tensors, seeds), tensors)


def test_packed_sequences(device):
    queries, keys = [5, 200, 0, 130, 40], [900, 3, 77, 0, 256]
    qkv = packing.packed_qkv(device, sum(queries) + 3, sum(keys) + 9)
    sequences = offsets(queries, device), offsets(keys, device), 1, 1
    seeds = [seed_for(*qkv[::2])]

    def truth(q, k, v):
        parts = zip(q.split([*queries, 3]), k.split([*keys, 9]), v.split([*keys, 9]), strict=True)
        outs = [
            exact(*two_part_keys.batched(*part), causal=True)[0][0].transpose(0, 1)
            for part in parts
        ]
        return torch.cat([*outs[:-1], 0 * outs[-1]])

    found = gradients(lambda *x: vk.attention_varlen(*x, *sequences, causal=True), qkv, seeds)
    assert_close(found, in_float64(truth, qkv, seeds), qkv)


def test_keys_in_two_parts(device):
    tensors = two_part_keys.deepseek(device)
    seeds = [seed_for(tensors[0], tensors[3])]

    def truth(*x):
        return exact(*two_part_keys.batched(*two_part_keys.whole(*x)), causal=True)[0][0].transpose(
            0, 1
        )

    expected = in_float64(truth, tensors, seeds)
    assert_close(gradients(vk.mla_attention, tensors, seeds), expected, tensors)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("options", "kernel"),
    [({}, "_cudnn"), ({"window": (9, 0)}, "_flash"), ({"mask": torch.ones(200) > 0}, "_efficient")],
)
def test_each_fused_kernel_is_reached(monkeypatch, options, kernel):
    backward.memo.clear()
    calls, real = [], getattr(fused, kernel)
    monkeypatch.setattr(fused, kernel, lambda *x: (calls.append(1), real(*x))[1])
    check(*random_qkv("cuda"), **{n: x.cuda() if n == "mask" else x for n, x in options.items()})
    assert calls


@pytest.mark.parametrize(
    "kernel", ["_cudnn", "_flash"]
)  # torch's meta form of the third is broken.
def test_the_calls_fit_this_versions_operators(kernel):
    """On meta tensors, so that it holds for a torch that has met no GPU."""
    q, k, v = random_qkv("meta", kv_heads=2)
    lse, mask = q[..., 0].float(), torch.ones(200, dtype=torch.bool, device="meta")
    found = getattr(fused, kernel)([q, q, k, v, q], lse, mask, Options(0.1, right=0))
    assert [x.shape for x in found] == [q.shape, k.shape, v.shape]


def test_auto_is_exact_for_a_gradient_and_int8_raises(device):
    q, k, v = random_qkv(device)
    v.requires_grad_()
    assert vk.attention(q, k, v, precision="auto").requires_grad
    with torch.no_grad():
        vk.attention(q, k, v, precision="int8")
    with pytest.raises(vk.UnsupportedInput, match="'int8', which has no gradient"):
        vk.attention(q, k, v, precision="int8")


def test_other_gradients_are_never_silently_zero(device):
    q, k, v = random_qkv(device)
    with forward_ad.dual_level(), pytest.raises(vk.UnsupportedInput, match="v has a tangent"):
        vk.attention(q, k, forward_ad.make_dual(v, k))
    q.requires_grad_()
    for attend in (vk.attention, lambda *x: operators.attend(Tensors(*x), None, GIVEN)[0]):
        (first,) = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
        with pytest.raises(RuntimeError, match=r"second derivative|no autograd formula"):
            (first + q).sum().backward()
