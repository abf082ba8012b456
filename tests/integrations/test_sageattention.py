"""SageAttention's functions are our 8-bit attention, whose accuracy is tested with its kernel."""

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.derivatives import exact_packed
from tests.ops.attention.oracle import error, exact, offsets, random_qkv
from tests.ops.attention.packing import packed_qkv
from tests.support import same_bits
from vortex_kernels.integrations.sageattention import sageattn, sageattn_varlen


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("causal", [False, True])
def test_both_layouts(device, layout, causal):
    qkv = random_qkv(device, kv_heads=2, queries=200, keys=300)
    given = qkv if layout == "HND" else [x.transpose(1, 2).contiguous() for x in qkv]
    out, lse = sageattn(*given, layout, causal, 0.1, True)
    assert out.shape == given[0].shape
    assert out.is_contiguous()
    options = {"causal": causal and "top_left", "scale": 0.1}
    expected, expected_lse = exact(*qkv, **options)
    out = out if layout == "HND" else out.transpose(1, 2)
    assert error(out, expected) < 0.06
    torch.testing.assert_close(lse.double(), expected_lse, atol=0.2, rtol=0)
    assert same_bits(out, vk.attention(*qkv, precision="int8", **options))


def test_in_place_of_sdpa(device):
    qkv, mask = random_qkv(device, kv_heads=2), torch.rand(2, 1, 200, 200, device=device) > 0.3
    out = sageattn(*qkv, attn_mask=mask, dropout_p=0.0, scale=0.2, enable_gqa=True)
    assert error(out, exact(*qkv, mask=mask, scale=0.2)[0]) < 0.06


def test_options_of_rounding_are_accepted(device):
    qkv = random_qkv(device)
    assert same_bits(sageattn(*qkv, smooth_k=False, pv_accum_dtype="fp32"), sageattn(*qkv))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_is_an_error_only_when_it_is_asked_for(device, compiled):
    q, k, v = random_qkv(device)
    run = torch.compile(sageattn, backend="aot_eager", fullgraph=True) if compiled else sageattn
    expected = sageattn(q, k, v)
    out = run(q, k.requires_grad_(), v)
    assert out.equal(expected)
    with pytest.raises(vk.UnsupportedInput, match="has reached sageattn, which has no gradient"):
        (out + k).sum().backward()


def test_packed_sequences(device):
    lengths = [70, 0, 130], [90, 5, 200]
    qkv = packed_qkv(device, *map(sum, lengths))
    given = *qkv, *(offsets(each, device) for each in lengths), *map(max, lengths)
    out, options = sageattn_varlen(*given, True, 0.1), {"causal": "top_left", "scale": 0.1}
    assert error(out, exact_packed(*qkv, *lengths, **options)[0]) < 0.06
    assert same_bits(out, vk.attention_varlen(*given, precision="int8", **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_layout": "BSHD"}, "^tensor_layout is 'BSHD'"),
        ({"window": 3}, "no option window"),
        ({"dropout_p": 0.1}, "dropout_p"),
        ({"sm_scale": "large"}, "^sm_scale is 'large'"),
        ({"scale": 0.1, "sm_scale": 0.1}, "both given"),
        ({"attn_mask": torch.ones(3, 3)}, "^attn_mask has"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        sageattn(*random_qkv("cpu"), **options)
