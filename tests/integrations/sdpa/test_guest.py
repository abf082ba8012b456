"""Whatever works with torch's function works inside the override, with the same meaning."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import vortex_kernels as vk
from tests.ops.attention.oracle import random_qkv
from tests.support import HAS_TORCHSCRIPT, run_python, same_bits

TORCHS = F.scaled_dot_product_attention


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.fixture
def qkv(device, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", TORCHS)  # So that it is put back.
    return random_qkv(device)


def double_it():
    inner = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda *a, **k: 2 * inner(*a, **k)
    return F.scaled_dot_product_attention


def test_a_wrapper_that_was_there_runs_and_stays(qkv):
    wrapper, expected = double_it(), 2 * TORCHS(*qkv, is_causal=True)
    with vk.override_sdpa("int8") as report:
        assert same_bits(Attention()(*qkv), expected)
        assert same_bits(torch.compile(Attention(), backend="eager")(*qkv), expected)
    ((kernel, reason),) = report.calls
    assert (kernel, reason[:15]) == ("torch", "another wrapper")
    assert F.scaled_dot_product_attention is wrapper


def test_a_wrapper_that_comes_during_a_block_runs_and_stays(qkv, ours):
    with vk.override_sdpa():
        wrapper = double_it()
    assert F.scaled_dot_product_attention is wrapper
    assert same_bits(Attention()(*qkv), 2 * TORCHS(*qkv, is_causal=True))
    with vk.override_sdpa() as report:
        assert same_bits(Attention()(*qkv), 2 * vk.attention(*qkv, causal=True))
    assert report.kernels == {ours: 1}


def test_our_own_function_as_the_wrapper(qkv, ours):
    F.scaled_dot_product_attention = functools.partial(vk.sdpa)
    with vk.override_sdpa() as report:
        assert same_bits(Attention()(*qkv), vk.attention(*qkv, causal=True))
    assert report.kernels == {ours: 1}


def test_a_second_derivative_under_the_math_back_end(qkv):
    def curvature():
        q, k, v = (x.float().requires_grad_() for x in qkv)
        with sdpa_kernel(SDPBackend.MATH):
            (slope,) = torch.autograd.grad(
                Attention()(q, k, v).square().sum(), q, create_graph=True
            )
        return torch.autograd.grad(slope.square().sum(), k)[0]

    with vk.override_sdpa() as report:
        found = curvature()
    assert same_bits(found, curvature())
    assert list(report.calls) == [("torch", "sdpa_kernel has narrowed the choice of back ends")]


def test_a_list_of_back_ends_leaves_the_choice_to_us(qkv, ours):
    listed = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    with vk.override_sdpa("int8") as report:
        expected = Attention()(*qkv)
        with sdpa_kernel(listed):
            assert same_bits(Attention()(*qkv), expected)
    assert list(report.calls.values()) == [2] and "torch" not in report.kernels


@pytest.mark.parametrize("compiled", [False, True])
def test_a_narrowed_choice_goes_to_torch(qkv, ours, compiled):
    def narrowed(*qkv):
        with sdpa_kernel(SDPBackend.MATH):
            return Attention()(*qkv)

    torch.compiler.reset()
    run = torch.compile(narrowed, backend="eager", fullgraph=True) if compiled else narrowed
    with vk.override_sdpa("int8") as report:
        found = run(*qkv)
        assert set(report.kernels) <= {"torch"}
        assert not same_bits(Attention()(*qkv), found)
    assert same_bits(found, narrowed(*qkv))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("how", ["script", "trace", "fx"])
def test_tracers_record_torchs_function(qkv, how):
    if how != "fx" and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    with vk.override_sdpa("int8"):
        traced = {
            "script": lambda module: torch.jit.script(module),
            "trace": lambda module: torch.jit.trace(module, qkv),
            "fx": torch.fx.symbolic_trace,
        }[how](Attention())
    assert "scaled_dot_product_attention" in traced.code
    assert "vortex" not in traced.code
    assert same_bits(traced(*qkv), Attention()(*qkv))


@pytest.mark.thorough
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_scripting_torchs_own_modules():
    script = """
import torch, vortex_kernels as vk
layer, x = torch.nn.TransformerEncoderLayer(32, 2, 32, 0.0), torch.randn(5, 2, 32)
with vk.override_sdpa("int8"):
    scripted = torch.jit.script(layer)
torch.testing.assert_close(scripted(x), layer(x))
name = torch.overrides.resolve_name(torch.nn.functional.scaled_dot_product_attention)
assert name == "torch.nn.functional.scaled_dot_product_attention"
"""
    run_python("-c", script)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(qkv, tmp_path, dynamo):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxscript")

    def operators():
        arguments = tuple(x.float() for x in qkv)
        torch.onnx.export(Attention().eval(), arguments, tmp_path / "a.onnx", dynamo=dynamo)
        return [node.op_type for node in onnx.load(tmp_path / "a.onnx").graph.node]

    with vk.override_sdpa("int8"):
        found = operators()
    assert found == operators()
    assert {"Softmax", "Attention"} & set(found)


def test_torch_export_keeps_our_operator(qkv):
    with vk.override_sdpa("int8"):
        program = torch.export.export(Attention(), tuple(qkv))
    assert same_bits(program.module()(*qkv), vk.attention(*qkv, causal=True, precision="int8"))


def test_the_flop_counter(qkv):
    def count():
        q, k, v = (x.clone().requires_grad_() for x in qkv)
        with FlopCounterMode(display=False) as counter:
            Attention()(
                q, k, v[..., :32]
            ).sum().backward()  # torch cannot count its fused CPU kernel.
        return counter.get_total_flops()

    with vk.override_sdpa() as report:
        found = count()
    assert found == count() > 0
    assert list(report.calls) == [("torch", "under FlopCounterMode")]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_mode_sees_the_call(qkv, ours, compiled):
    class Negate(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            return -out if func is TORCHS else out

    torch.compiler.reset()
    run = torch.compile(Attention(), backend="eager", fullgraph=True) if compiled else Attention()
    with vk.override_sdpa() as report:
        with Negate():
            found = run(*qkv)
        with torch.device(qkv[0].device):  # This is a mode too, but no reason to leave our kernel.
            Attention()(*qkv)
    torch.compiler.reset()
    with Negate():
        assert same_bits(found, run(*qkv))
    assert compiled or same_bits(found, -Attention()(*qkv))
    assert report.kernels[ours] == 1


def test_the_function_can_be_kept_and_saved(qkv):
    with vk.override_sdpa():
        kept = F.scaled_dot_product_attention
    assert kept.__name__ == TORCHS.__name__
    assert same_bits(pickle.loads(pickle.dumps(copy.deepcopy(kept)))(*qkv), TORCHS(*qkv))
