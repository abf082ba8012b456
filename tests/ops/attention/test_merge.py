import itertools
import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import exact, random_qkv
from tests.support import same_bits

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


def random_parts(device, count, shape, dtype=torch.bfloat16):
    outputs = torch.randn(count, *shape, device=device).to(dtype)
    return outputs, 5 * torch.randn(count, *shape[:-1], device=device)


def assert_merged(result, outputs, lses):
    expected = (lses.double().softmax(0)[..., None] * outputs.double()).sum(0)
    step = max(torch.finfo(outputs.dtype).eps, 1e-5)
    assert result[0].dtype == outputs.dtype
    torch.testing.assert_close(result[0].double(), expected, rtol=step, atol=1e-5)
    torch.testing.assert_close(result[1], lses.logsumexp(0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("cuts", [(0, 600), (0, 100, 600), (0, 1, 1, 350, 600)], ids=str)
def test_parts_join_into_the_whole(device, cuts):
    q, k, v = random_qkv(device, keys=600)
    sinks = torch.randn(4, device=device)
    parts = [
        vk.attention(q, k[:, :, a:b], v[:, :, a:b], sinks=None if a else sinks, return_lse=True)
        for a, b in itertools.pairwise(cuts)
    ]
    out, lse = vk.merge_attention(*zip(*parts, strict=True))
    expected, expected_lse = exact(q, k, v, sinks=sinks)
    assert (out - expected).norm() < 2**-8 * expected.norm()
    torch.testing.assert_close(lse.double(), expected_lse, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 50, 64), (70, 3, 128), (1, 1, 1, 13)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 19])
def test_lists_and_stacks(device, dtype, shape, count):
    outputs, lses = random_parts(device, count, shape, dtype)
    result = vk.merge_attention(outputs, lses)
    assert_merged(result, outputs, lses)
    assert all(map(same_bits, result, vk.merge_attention(list(outputs), list(lses))))


@pytest.mark.parametrize("swapped", [(2, 3), (3, 4)])
def test_strided_parts_keep_their_memory_order(device, swapped):
    outputs, _ = random_parts(device, 2, (2, 16, 16, 16))
    outputs, lses = outputs.transpose(*swapped), torch.randn(2, 2, 16, 16, device=device).mT
    result = vk.merge_attention(list(outputs), list(lses))
    assert_merged(result, outputs, lses)
    assert result[0].stride() == outputs[0].stride()


def test_empty_parts_count_for_nothing_and_nan_is_kept(device):
    outputs, lses = random_parts(device, 2, (3, 1, 8))
    outputs[0, :2], lses[0, :2] = math.nan, -math.inf
    lses[1, 1], lses[1, 2] = -math.inf, math.nan
    out, lse = vk.merge_attention(outputs, lses)
    assert same_bits(out[0], outputs[1, 0])
    assert (out[1] == 0).all()
    assert lse[1] == -math.inf
    assert out[2].isnan().all()


def test_no_rows(device):
    out, lse = vk.merge_attention(*random_parts(device, 2, (0, 3, 8)))
    assert (out.shape, lse.shape) == ((0, 3, 8), (0, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, s: ([], []), "outputs holds no parts"),
        (lambda o, s: (o, s[:1]), "lses has 1 parts"),
        (lambda o, s: ([o[0], o[1][:1]], s), r"outputs\[1\] has shape"),
        (lambda o, s: ([o[0], o[1].half()], s), r"outputs\[1\] is torch.float16"),
        (lambda o, s: (o, s.bfloat16()), r"lses\[0\] is torch.bfloat16"),
        (lambda o, s: (o, s.mT), r"lses\[0\] .* of shape"),
        (lambda o, s: (o, [s[0], None]), r"lses\[1\] is a NoneType"),
        (lambda o, s: (o.requires_grad_(), s), "requires a gradient"),
    ],
)
def test_bad_parts(device, change, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.merge_attention(*change(*random_parts(device, 2, (5, 3, 8))))
