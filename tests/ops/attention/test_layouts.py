"""Strides, sizes, streams and graphs."""

import concurrent.futures

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.layouts import LAYOUTS, extra_bytes, far_apart, shifted
from tests.ops.attention.oracle import assert_matches, check, random_qkv
from tests.support import needs_gpu_memory, run_python, same_bits


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout, poisoned_outputs):
    check(*LAYOUTS[layout](*random_qkv(device)), causal=True)


def test_alignment_is_checked_on_every_call(device):
    q, k, v = random_qkv(device)
    assert same_bits(vk.attention(q, k, v), vk.attention(shifted(q), k, shifted(v)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
def test_output_follows_qs_memory_order(device, order):
    q, k, v = random_qkv(device, value_dim=32)
    q = q.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    out, lse = check(q, k, v)
    assert out.permute(order).is_contiguous()
    assert lse.is_contiguous()


@pytest.mark.parametrize(
    ("path", "batch"),  # At the smaller batch, the portable kernel splits its keys.
    [
        pytest.param("kernel", 2, marks=pytest.mark.hopper),
        *(
            pytest.param(path, 16, marks=pytest.mark.gpu)
            for path in ("kernel", "portable-a100", "portable-rtx")
        ),
    ],
)
def test_slices_of_a_fused_projection_are_not_copied(take_path, path, batch):
    fused = torch.randn(batch, 512, 3, 4, 64, device=take_path(path)).bfloat16()
    q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
    check(q, k, v)
    assert extra_bytes(lambda: vk.attention(q, k, v)) == 0


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("tokens", [16_384, 163_840])
def test_extra_memory_is_small_beside_the_output(tokens):
    q, k, v = random_qkv("cuda", 1, 4, queries=tokens, dim=128)
    padding = (torch.arange(tokens, device="cuda") < tokens - 999).expand(1, 4, tokens, tokens)
    assert extra_bytes(lambda: vk.attention(q, k, v, causal=True)) == 0
    assert extra_bytes(lambda: vk.attention(q, k, v, mask=padding)) <= tokens // 16


@pytest.mark.parametrize(("batch", "heads", "queries"), [(0, 2, 9), (2, 0, 9), (2, 2, 0)])
def test_empty_input_compiles_and_launches_nothing(device, cache, batch, heads, queries):
    q, k, v = random_qkv(device, batch, heads, queries=queries, keys=7, dim=56, value_dim=24)
    out, lse = vk.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == ((batch, heads, queries, 24), (batch, heads, queries))
    assert not cache.exists()


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize(("batch", "heads"), [(65_536, 1), (1, 65_536)])
def test_batch_or_heads_of_65536(batch, heads, poisoned_outputs):
    q, k, v = random_qkv("cuda", batch, heads, queries=3, keys=5)
    check(q, k, v)
    check(q, k, v, mask=torch.rand(batch, heads, 1, 5, device="cuda") > 0.3)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_strides_of_2_to_the_30(axis):
    q, k, v, mask = far_apart(axis)
    check(q, k, v, mask=mask)


@pytest.mark.gpu
def test_output_of_more_than_2_to_the_31_elements():
    needs_gpu_memory(10)
    q, k, v = random_qkv("cuda", 1, 4, queries=4100, keys=16, dim=128)
    out = vk.attention(*(x.expand(1030, -1, -1, -1) for x in (q, k, v)))
    assert out.numel() > 2**31
    assert_matches(out[-1:], None, q, k, v)


CALLS = {
    "claimed tiles": ({"batch": 8, "heads": 16, "queries": 600}, {"causal": True}),
    "split keys": ({"batch": 1, "heads": 8, "kv_heads": 2, "queries": 1, "keys": 9000}, {}),
}


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("call", CALLS)
def test_streams_running_at_once(call):
    shape, options = CALLS[call]
    inputs = [random_qkv("cuda", **shape) for _ in range(3)]
    expected = [check(*qkv, **options)[0] for qkv in inputs]
    torch.cuda.synchronize()
    results = []
    for qkv in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)
            late = [x.clone() for x in qkv]  # Not ready, for a kernel on any other stream.
            results.append([vk.attention(*late, **options) for _ in range(10)])
    torch.cuda.synchronize()
    for outs, out in zip(results, expected, strict=True):
        assert all(same_bits(each, out) for each in outs)


@pytest.mark.usefixtures("each_kernel")
@pytest.mark.parametrize("call", CALLS)
def test_graph_replay_sees_new_inputs(call):
    shape, options = CALLS[call]
    q, k, v = random_qkv("cuda", **shape)
    mask = torch.ones(k.shape[2], dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = vk.attention(q, k, v, mask=mask, **options)
    for hidden in (0, 300, 150):
        for tensor in (q, k, v):
            tensor.normal_()
        mask[:] = torch.arange(k.shape[2], device="cuda") >= hidden
        graph.replay()
        assert same_bits(out, check(q, k, v, mask=mask, **options)[0])


@pytest.mark.usefixtures("each_kernel")
def test_each_call_sees_the_result_of_the_one_before():
    def chain(between):
        q = start
        for _ in range(20):
            q = vk.attention(q * 8 if between else q, k, v, scale=0.125 if between else 1.0)
        return q

    start, k, v = random_qkv("cuda", 1, 2, queries=64, keys=4000)
    assert same_bits(chain(between=False), chain(between=True))


@pytest.mark.gpu
def test_first_call_of_a_process_during_graph_capture(cache):
    script = """
import torch, vortex_kernels as vk
q = torch.randn(8, 16, 600, 64, device="cuda").bfloat16()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = vk.attention(q, q, q, causal=True)
graph.replay()
assert torch.equal(out, vk.attention(q, q, q, causal=True))
"""
    assert "compiling" in run_python("-c", script).stderr


@pytest.mark.gpu
def test_call_from_a_new_thread():
    q, k, v = random_qkv("cuda")
    expected, _ = check(q, k, v)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert same_bits(pool.submit(vk.attention, q, k, v).result(), expected)
