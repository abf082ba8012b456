import copy

import pytest
import torch
import torch.nn.functional as F

import vortex_kernels as vk
from tests.ops.attention.oracle import assert_matches, random_qkv


@pytest.mark.parametrize("causal", [False, True])
def test_means_what_sdpa_means(device, causal):
    q, k, v = random_qkv(device, queries=130, keys=300)
    out = vk.ModelNew(causal=causal).to(device)(q, k, v)
    assert_matches(out, None, q, k, v, causal=causal and "top_left")
    theirs = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(out, theirs, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
def test_a_sweep_of_lengths_makes_a_handful_of_compiles(cache):
    model = vk.ModelNew(causal=True)
    q, k, v = random_qkv("cuda", 1, 2, queries=300, dim=48, dtype=torch.float16)
    for length in range(1, 301):
        qkv = [x[:, :, :length] for x in (q, k, v)]
        assert_matches(model(*qkv), None, *qkv, causal="top_left")
    assert 1 <= len(list(cache.glob("*/*/attention*/*/module.so"))) <= 3


def test_is_an_ordinary_module():
    model = copy.deepcopy(vk.ModelNew(causal=True))
    assert repr(model) == "ModelNew(causal=True, precision='exact')"
    assert model.state_dict() == {}


def test_bad_arguments():
    with pytest.raises(vk.UnsupportedInput, match="precision is 'fast'"):
        vk.ModelNew(precision="fast")
    with pytest.raises(vk.UnsupportedInput, match="causal is 'bottom_right'"):
        vk.ModelNew(causal="bottom_right")
    q, k, v = random_qkv("cpu")
    with pytest.raises(vk.UnsupportedInput, match="float16, but q is"):
        vk.ModelNew()(q, k, v.half())
    with pytest.raises(vk.UnsupportedInput, match="k is a list"):
        vk.ModelNew()(q, [], v)


def test_infers_gqa_and_goes_to_torch_where_sdpa_does(device, ours):
    q, k, v = random_qkv(device, kv_heads=2)
    with vk.override_sdpa() as report:
        assert_matches(vk.ModelNew()(q, k, v), None, q, k, v)
        vk.ModelNew()(q.double(), k.double(), v.double())
    assert report.kernels == {ours: 1, "torch": 1}
