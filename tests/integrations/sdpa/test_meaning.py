"""Whatever SDPA accepts, with its meaning."""

import inspect
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import vortex_kernels as vk
from tests.integrations.sdpa.support import in_float64, routed
from tests.ops.attention.oracle import error, random_qkv


def assert_means_the_same(ours, q, k, v, mask=None, **keywords):
    out, (kernel, reason) = routed(q, k, v, mask, **keywords)
    expected = in_float64(q, k, v, mask, **keywords)
    assert kernel == ours, reason
    assert (out.shape, out.dtype) == (expected.shape, q.dtype)
    assert error(out, expected) < (2e-5 if q.dtype == torch.float32 else 0.005)


def test_the_signature():
    assert list(inspect.signature(vk.sdpa).parameters) == [
        argument.name
        for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ]
    with pytest.raises(TypeError, match="window"):
        vk.sdpa(*random_qkv("cpu"), window=(1, 1))


SHAPES = {
    "2-D": ((70,), (90,), (90,), None),
    "3-D": ((3, 70), (3, 90), (3, 90), (3, 1, 90)),
    "5-D": ((2, 3, 4, 70), (2, 3, 4, 90), (2, 3, 4, 90), (3, 1, 70, 90)),
    "shared keys": ((2, 4, 70), (90,), (1, 1, 90), (70, 90)),
    "shared queries": ((1, 1, 70), (2, 4, 90), (2, 4, 90), None),
    "one K/V head": ((2, 4, 70), (2, 1, 90), (2, 1, 90), (2, 4, 70, 90)),
    "v alone has the batch": ((4, 70), (4, 90), (2, 1, 90), None),
}


@pytest.mark.parametrize("name", SHAPES)
def test_any_axes_that_broadcast(device, ours, name):
    *outer, of_mask = SHAPES[name]
    q, k, v = (torch.randn(*shape, 64, device=device).bfloat16() for shape in outer)
    mask = None if of_mask is None else torch.rand(of_mask, device=device) > 0.3
    assert_means_the_same(ours, q, k, v, mask)


@pytest.mark.parametrize("heads", [(2, 2), (2, 3), (1, 6), (6, 2)])
def test_gqa(device, ours, heads):
    q, k, v = (torch.randn(2, n, 70, 64, device=device).bfloat16() for n in (6, *heads))
    assert_means_the_same(ours, q, k, v, enable_gqa=True)


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(40, torch.float16), (160, torch.bfloat16), (512, torch.bfloat16), (64, torch.float32)],
    ids=str,
)
def test_head_dims_and_dtypes(device, ours, dim, dtype):
    assert_means_the_same(ours, *random_qkv(device, dim=dim, dtype=dtype), scale=0.07)


@pytest.mark.parametrize(("queries", "keys"), [(2, 5), (5, 2), (1, 5)])
def test_causal_is_top_left(device, ours, queries, keys):
    assert_means_the_same(ours, *random_qkv(device, queries=queries, keys=keys), is_causal=True)


def test_a_bias_with_an_empty_row(device, ours):
    mask = torch.randn(200, 200, device=device).bfloat16()
    mask[7] = -math.inf
    assert_means_the_same(ours, *random_qkv(device), mask)


def test_a_mask_and_causality_both_hold(device):
    qkv, mask = random_qkv(device), torch.rand(200, 200, device=device) > 0.3
    assert error(vk.sdpa(*qkv, mask, is_causal=True), in_float64(*qkv, mask.tril())) < 0.005


def test_torchs_causal_biases(device, ours):
    qkv = random_qkv(device, queries=70, keys=200)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, 130)):
        mask = torch.ones(70, 200, dtype=torch.bool, device=device).tril(diagonal)
        out, (kernel, _) = routed(*qkv, make(70, 200))
        assert kernel == ours
        assert error(out, in_float64(*qkv, mask)) < 0.005
        # torch must still know them for what they are.
        out, (kernel, _) = routed(*(x.double() for x in qkv), make(70, 200))
        assert kernel == "torch"
        assert error(out, in_float64(*qkv, mask)) < 1e-12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_causal_bias_into_a_compiled_function(device, ours, dtype):
    qkv = random_qkv(device, queries=70, keys=200, dtype=dtype)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, 130)):
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *x: F.scaled_dot_product_attention(*x), fullgraph=True, backend="aot_eager"
        )
        with vk.override_sdpa() as report:
            out = compiled(*qkv, make(70, 200))
        assert report.kernels == {"torch" if dtype == torch.float64 else ours: 1}
        mask = torch.ones(70, 200, dtype=torch.bool, device=device).tril(diagonal)
        assert error(out, in_float64(*qkv, mask)) < 0.005


def test_autocast(device, ours):
    q, k, v = random_qkv(device, dtype=torch.float32)
    bias = torch.randn(200, 200, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, (kernel, _) = routed(q, k.half(), v, bias)
        assert vk.sdpa(q.double(), k.double(), v.double()).dtype == torch.float64
    assert (kernel, out.dtype) == (ours, torch.bfloat16)
    assert error(out, in_float64(*(x.bfloat16() for x in (q, k.half(), v, bias)))) < 0.005


def test_dropout(device, ours):
    qkv = random_qkv(device, kv_heads=2)
    torch.manual_seed(1)
    out, (kernel, _) = routed(*qkv, dropout_p=0.5, enable_gqa=True)
    torch.manual_seed(1)
    assert kernel == ours
    assert torch.equal(out, vk.attention(*qkv, dropout_p=0.5))


def test_dropout_takes_one_route_with_and_without_a_gradient(device):
    """Reentrant checkpointing runs both, and needs the same mask."""
    q, k, v = random_qkv(device, dtype=torch.float32)
    routes = {routed(q.requires_grad_(each), k, v, dropout_p=0.5)[1] for each in (False, True)}
    assert routes == {("torch", "torch's backward is faster in fp32")}


def test_nested_tensors_go_to_torch(device):
    parts = [torch.randn(length, 4, 64, device=device).bfloat16() for length in (5, 9)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    out, route = routed(x, x, x)
    assert route == ("torch", "nested tensors")
    assert error(out.unbind()[1], in_float64(*[parts[1].transpose(0, 1)] * 3)) < 0.005


def test_function_transforms_go_to_torch(device):
    q, k, v = random_qkv(device, dtype=torch.float32)
    assert error(torch.vmap(vk.sdpa)(q, k, v), in_float64(q, k, v)) < 1e-5
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        _, tangent = torch.func.jvp(lambda v: vk.sdpa(q, k, v), (v,), (k,))
    assert error(tangent, in_float64(q, k, k)) < 1e-5


def test_the_cpu_takes_torch_except_to_show_the_8_bit_rounding():
    qkv = random_qkv("cpu")
    out, route = routed(*qkv)
    assert route == ("torch", "not on a CUDA GPU")
    assert torch.equal(out, F.scaled_dot_product_attention(*qkv))
    out, (kernel, _) = routed(*qkv, precision="int8")
    assert kernel == "reference"
    assert torch.equal(out, vk.attention(*qkv, precision="int8"))


def test_int8_leaves_wide_heads_exact_and_gradients_to_torch(device, ours):
    qkv = random_qkv(device, dim=512)
    out, (kernel, _) = routed(*qkv, precision="int8")
    assert kernel == ours
    assert error(out, in_float64(*qkv)) < 0.005
    q, k, v = random_qkv(device)
    out, route = routed(q, k, v.requires_grad_(), precision="int8")
    assert route == ("torch", "int8 has no gradient and no dropout")
    assert out.requires_grad


def test_random_shapes_give_torchs_result_or_torchs_error(device):
    rng, accepted = random.Random(0), 0
    for _ in range(400):
        outer = [rng.choice([1, 2, 4]) for _ in range(rng.randint(0, 3))]

        def near(*shape):
            kept = shape[rng.choice([0, 0, 0, 0, 1]) * (len(shape) > 2) :]
            return [n if rng.random() < 0.9 else rng.choice([1, 2, 3]) for n in kept]

        q, k, v = (torch.randn(*near(*outer, 1, 1)[:-2], n, 8, device=device) for n in (3, 5, 5))
        mask = rng.choice([None, torch.randn(near(*outer, 3, 5), device=device)])
        gqa = rng.random() < 0.3
        try:
            expected = in_float64(q, k, v, mask, enable_gqa=gqa)
        except (RuntimeError, IndexError):
            with vk.override_sdpa() as report:
                try:
                    out = vk.sdpa(q, k, v, mask, enable_gqa=gqa)
                except (RuntimeError, IndexError):
                    continue
            # torch's math refuses a mask that broadcasts to the output but not to q @ k.mT.
            assert "torch" in report.kernels or mask is not None, out.shape
        else:
            out, (kernel, reason) = routed(q, k, v, mask, enable_gqa=gqa)
            assert kernel != "torch", reason
            assert out.shape == expected.shape and error(out, expected) < 1e-4
            accepted += 1
    assert 200 < accepted < 390


@pytest.mark.parametrize(
    "change",
    [
        lambda q, k, v: (q, k, v.half()),
        lambda q, k, v: (q, k[:, :2], v[:, :2]),
        lambda q, k, v: (q, k[..., :8], v),
        lambda q, k, v: (q, k, v, q[0, 0, :, :1].long()),
        lambda q, k, v: (q, k, None),
    ],
)
def test_what_torch_refuses_is_refused(device, change):
    with pytest.raises((RuntimeError, TypeError)):
        vk.sdpa(*change(*random_qkv(device)))


def test_a_number_for_a_flag_raises_torchs_error_whatever_came_before(device):
    qkv = random_qkv(device)
    vk.sdpa(*qkv, is_causal=True)
    with pytest.raises(TypeError, match="is_causal"):
        vk.sdpa(*qkv, is_causal=1)
