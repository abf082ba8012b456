import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import vortex_kernels as vk
from tests.ops.attention.oracle import error, random_qkv
from tests.support import run_python, same_bits


def through_torch(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def test_blocks_nest_and_count(device, ours):
    qkv = random_qkv(device)
    exact, rounded = (vk.attention(*qkv, precision=each) for each in ("exact", "int8"))
    with vk.override_sdpa() as outer:
        with vk.override_sdpa(precision="int8") as inner:
            assert same_bits(through_torch(*qkv), rounded)
            assert same_bits(vk.sdpa(*qkv), rounded)
        assert same_bits(through_torch(*qkv), exact)
        F.scaled_dot_product_attention(*(x.double() for x in qkv))
    through_torch(*qkv)
    assert inner.kernels == {"int8" if device == "cuda" else ours: 2}
    reason = "no kernel for torch.float64"
    assert (outer.calls.total(), outer.calls["torch", reason]) == (4, 1)
    assert str(outer).splitlines()[-1].split(maxsplit=2) == ["1", "torch", reason]


def test_torch_is_left_as_it_was_found_even_after_an_error():
    def state():
        modules = torch.nn.modules.activation.F
        hooks = FunctionCtx.save_for_backward, saved_tensors_hooks.__init__
        return (
            F.scaled_dot_product_attention,
            modules,
            hooks,
            torch.backends.mha.get_fastpath_enabled,
        )

    before, qkv = state(), random_qkv("cpu")
    with pytest.raises(KeyError), vk.override_sdpa("int8"):
        kept = F.scaled_dot_product_attention
        raise KeyError
    assert state() == before
    assert same_bits(kept(*qkv), through_torch(*qkv))


def test_a_bad_precision_changes_nothing():
    with pytest.raises(vk.UnsupportedInput, match="precision is 'fp4'"), vk.override_sdpa("fp4"):
        pass
    assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def test_other_threads_keep_torch(device):
    qkv = random_qkv(device)
    expected = through_torch(*qkv)
    with vk.override_sdpa("int8") as report, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert same_bits(pool.submit(through_torch, *qkv).result(), expected)
    assert not report.calls


@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_multihead_attention(device, ours, batch_first):
    module = nn.MultiheadAttention(256, 4, batch_first=batch_first).to(device).eval()
    x = torch.randn(70, 70, 256, device=device)
    padding = torch.arange(70, device=device) > torch.arange(70, device=device)[:, None]
    expected, _ = module(x, x, x, key_padding_mask=padding)
    with vk.override_sdpa() as report:
        out, _ = module(x, x, x, key_padding_mask=padding, need_weights=False)
    assert report.kernels == {ours: 1}
    assert error(out, expected.double()) < 2e-5


@torch.no_grad()
def test_the_encoder_layers_fast_path_does_not_slip_past(device, ours):
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True).to(device).eval()
    x = torch.randn(2, 200, 256, device=device)
    with vk.override_sdpa() as report:
        out = layer(x)
    assert report.kernels == {ours: 1}
    assert error(out, layer(x).double()) < 1e-3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", ["attention", "encoder"])
def test_a_nested_tensor_keeps_the_fast_path_in_every_thread(device, kind):
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).to(device).eval()
    x = torch.nested.nested_tensor([torch.randn(n, 64, device=device) for n in (5, 9)])

    @torch.no_grad()
    def run():
        out = encoder(x) if kind == "encoder" else encoder.layers[0].self_attn(x, x, x)[0]
        return out.to_padded_tensor(0.0)

    with vk.override_sdpa(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = run(), pool.submit(run).result()
        assert pool.submit(torch.backends.mha.get_fastpath_enabled).result()
    assert all(same_bits(each, run()) for each in found)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_takes_the_same_kernel_again(device, ours, reentrant):
    qkv = [x.requires_grad_() for x in random_qkv(device)]
    with vk.override_sdpa() as report:
        out = checkpoint(lambda *x: through_torch(*x).square(), *qkv, use_reentrant=reentrant)
        out.sum().backward()
    assert report.kernels == {ours: 2}
    (expected,) = torch.autograd.grad(through_torch(*qkv).square().sum(), qkv[0])
    assert error(qkv[0].grad, expected.double()) < 0.02


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("caller", ["function", "module"])
@torch.no_grad()
def test_compiled_code_follows_the_block_that_it_runs_in(device, ours, caller, backend):
    if (device, backend) == ("cpu", "inductor"):
        pytest.skip("the CPU has nothing to add, and inductor is slow there")
    torch.compiler.reset()
    module = nn.MultiheadAttention(256, 4, batch_first=True).to(device, torch.bfloat16).eval()
    x = 2 * torch.randn(2, 200, 256, device=device).bfloat16()
    eager = {
        "function": lambda x: through_torch(*[x.unflatten(2, (4, 64)).transpose(1, 2) / 8] * 3),
        "module": lambda x: module(x, x, x, need_weights=False)[0],
    }[caller]
    compiled, expected = torch.compile(eager, fullgraph=True, backend=backend), eager(x).double()
    for _ in range(2):
        with vk.override_sdpa("int8") as report:
            assert 0.012 < error(compiled(x), expected) < 0.1
        assert report.calls.total() == 1
        assert error(compiled(x), expected) < 0.008
        with vk.override_sdpa() as report:
            assert error(compiled(x), expected) < 0.008
        assert report.kernels == {ours: 1}


@pytest.mark.thorough
def test_a_first_compile_inside_a_block_leaves_dynamo_sound():
    script = """
import torch, vortex_kernels as vk
module, x = torch.nn.MultiheadAttention(64, 2).eval(), torch.randn(50, 2, 64)
with torch.no_grad():
    with vk.override_sdpa("int8") as report:
        run = torch.compile(lambda x: module(x, x, x, need_weights=False)[0], backend="aot_eager")
        run(x)
    assert report.kernels == {"reference": 1}, report
    torch.testing.assert_close(run(x), module(x, x, x)[0])
"""
    run_python("-c", script)


def test_all_threads(device, ours):
    qkv = random_qkv(device)

    def in_a_block_of_its_own():
        with vk.override_sdpa() as own:
            return through_torch(*qkv), own.kernels

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        with vk.override_sdpa("int8", all_threads=True) as report:
            outs = list(pool.map(lambda _: through_torch(*qkv), range(20)))
            exact, counted = pool.submit(in_a_block_of_its_own).result()
        after = pool.submit(through_torch, *qkv).result()
    assert all(same_bits(out, vk.attention(*qkv, precision="int8")) for out in outs)
    assert same_bits(exact, vk.attention(*qkv)) and counted == {ours: 1}
    assert same_bits(after, through_torch(*qkv))
    assert report.calls.total() == 21


@pytest.mark.parametrize("switch", ["wait", "all_threads"])
def test_a_bad_switch(switch):
    with (
        pytest.raises(vk.UnsupportedInput, match=f"{switch} is 0"),
        vk.override_sdpa(**{switch: 0}),
    ):
        pass


@pytest.mark.gpu
def test_torch_serves_until_the_kernels_are_built(cache):
    script = """
import torch, transformers, vortex_kernels as vk
import torch.nn.functional as F
from tests.ops.attention.oracle import error, exact, random_qkv
from vortex_kernels.integrations.transformers import register
from vortex_kernels.jit.cache import lookup
register(wait=False)
attend, qkv = transformers.AttentionInterface()["vortex"], random_qkv("cuda")
compiled = torch.compile(lambda *x: F.scaled_dot_product_attention(*x), backend="aot_eager")

def run():
    with vk.override_sdpa(wait=False) as report:
        q = qkv[0].clone().requires_grad_()
        out = F.scaled_dot_product_attention(q, *qkv[1:], is_causal=True)
        out.sum().backward()
        assert error(out, exact(*qkv, causal=True)[0]) < 0.005 and q.grad.any()
        assert error(compiled(*qkv), exact(*qkv)[0]) < 0.005
        out = attend(None, *qkv, None, softcap=2.0)[0].transpose(1, 2)
        assert error(out, exact(*qkv, causal=True, softcap=2.0)[0]) < 0.005
    return report

assert run().calls == {("torch", "its kernel is being built"): 3}
vk.wait_for_builds()
assert run().kernels == {"exact": 3}
assert not lookup.built
"""
    pytest.importorskip("transformers")
    # Three forward kernels, and in the second run the backward pass of the first.
    assert run_python("-c", script).stderr.count("in the background") == 4
