"""`flash_attn` and `sageattention` by their own names, as other libraries reach for them."""

import importlib.metadata
import importlib.util
import sys
import types

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.oracle import error
from vortex_kernels.integrations import flash_attn as adapter
from vortex_kernels.integrations.flash_attn import padding, passes, rotary

pytestmark = pytest.mark.skipif(bool(importlib.util.find_spec("flash_attn")), reason="it is real")


def test_it_lasts_as_long_as_the_outermost_block():
    with vk.override_flash_attn():
        with vk.override_flash_attn():
            import flash_attn
        from flash_attn.bert_padding import pad_input
        from flash_attn.layers.rotary import apply_rotary_emb
        from sageattention import sageattn_qk_int8_pv_fp8_cuda_sm90 as sage

        assert (pad_input, apply_rotary_emb) == (padding.pad_input, rotary.apply_rotary_emb)
        assert sys.modules["flash_attn"] is flash_attn
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__ == "2.8.3"
        assert importlib.metadata.packages_distributions()["sageattention"] == ["sageattention"]
    assert not importlib.util.find_spec("flash_attn") and "sageattention.core" not in sys.modules
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")
    qkv = torch.randn(3, 1, 9, 2, 64).bfloat16()
    with vk.override_sdpa() as report:
        out = flash_attn.flash_attn_interface.flash_attn_func(*qkv)
        assert error(sage(*qkv, tensor_layout="NHD", qk_quant_gran="per_warp"), out.double()) < 0.06
    assert out.equal(adapter.flash_attn_func(*qkv))
    assert report.calls["reference", "called as flash_attn_func"] == 1


@pytest.mark.parametrize(
    "statement",
    [
        "import flash_attn.cute",
        "from flash_attn import absent",
        "from flash_attn.layers.rotary import x",
    ],
)
def test_a_name_that_we_lack(statement):
    with vk.override_flash_attn():
        with pytest.raises(
            ImportError, match="vortex_kernels stands in for flash_attn, and has no"
        ):
            exec(statement)
        assert importlib.util.find_spec("flash_attn.cute") is None
        assert not hasattr(sys.modules["flash_attn"], "absent")


def test_the_real_package_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", real := types.ModuleType("flash_attn"))
    with pytest.warns(RuntimeWarning, match="flash_attn is already"), vk.override_flash_attn():
        assert importlib.import_module("flash_attn") is real
        assert "flash_attn" not in importlib.metadata.packages_distributions()
    assert sys.modules["flash_attn"] is real


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_passes_by_hand_are_those_of_autograd(device, packed, dropout):
    outer = (100,) if packed else (2, 50)
    qkv = [torch.randn(*outer, h, 64, device=device).bfloat16().requires_grad_() for h in (4, 2, 2)]
    starts = torch.tensor([0, 30, 100], dtype=torch.int32, device=device)
    where, dout = (starts, starts, 70, 70) * packed, torch.randn_like(qkv[0])
    kind = "flash_attn_varlen" if packed else "flash_attn"
    torch.manual_seed(1)
    expected = getattr(adapter, f"{kind}_func")(*qkv, *where, dropout, 0.1, True, (20, -1), 9.0)
    options, found = (dropout, 0.1, True, 20, -1, 9.0, None), list(map(torch.empty_like, qkv))
    with torch.no_grad():
        torch.manual_seed(1)
        out, lse, _, state = getattr(passes, f"_{kind}_forward")(*qkv, *where, *options, False)
        backward = getattr(passes, f"_wrapped_{kind}_backward")
        backward(dout, *qkv, out, lse, *found, *where, *options, False, state)
    assert out.equal(expected) and lse.shape == ((4, 100) if packed else (2, 4, 50))
    for ours, theirs in zip(found, torch.autograd.grad(expected, qkv, dout), strict=True):
        assert error(ours, theirs.double()) < 0.01


def test_padding_there_and_back():
    x = torch.randn(2, 4, 3, requires_grad=True)
    shown = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    rows, places, starts, longest, used = padding.unpad_input(x, shown)
    assert (places.tolist(), starts.tolist(), longest) == ([1, 2, 4, 5, 6], [0, 2, 5], 3)
    assert starts.dtype == used.dtype == torch.int32 and used.tolist() == [2, 3]
    back = padding.pad_input(rows, places, 2, 4)
    assert back.equal(x * shown[..., None])
    assert torch.autograd.grad(back.sum(), x)[0].equal(shown[..., None].expand_as(x).float())
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, places, starts, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (places.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_is_a_product_of_complex_numbers(interleaved):
    qkv, offsets = torch.randn(2, 5, 3, 2, 12, dtype=torch.float64), torch.tensor([3, 0])
    angles = torch.arange(8.0)[:, None] * 100.0 ** -(torch.arange(4) / 4)
    turns = torch.polar(torch.ones(()), angles[torch.arange(5) + offsets[:, None]])
    real, imaginary = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))
    expected, qk = qkv.clone(), qkv[:, :, :2]
    turned = torch.complex(qk[..., real], qk[..., imaginary]) * turns[:, :, None, None]
    expected[:, :, :2, :, real], expected[:, :, :2, :, imaginary] = turned.real, turned.imag

    layer, tables = rotary.RotaryEmbedding(8, 100, interleaved), (angles.cos(), angles.sin())
    torch.testing.assert_close(
        layer(same := qkv.clone(), None, offsets), expected, atol=1e-5, rtol=0
    )
    q, kv = layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), offsets, 8)
    assert torch.cat([q[:, :, None], kv], 2).equal(same)
    rows, starts = qkv[:, :, 0].flatten(0, 1).requires_grad_(), torch.tensor([0, 5, 10])

    def packed(rows):
        return rotary.apply_rotary_emb(rows * 1, *tables, interleaved, True, offsets, starts, 5)

    torch.testing.assert_close(packed(rows), q.flatten(0, 1), atol=1e-5, rtol=0)
    assert torch.autograd.gradcheck(packed, rows, fast_mode=True)
