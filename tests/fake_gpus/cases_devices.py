"""Launches go to the tensors' device and its current stream, and touch no other device."""

import concurrent.futures
import os

import pytest
import torch

import vortex_kernels as vk
from tests.fake_gpus.support import blank_qkv, has_context, launches
from tests.support import ROOT


def test_a_new_threads_first_work_opens_no_context_on_the_first_device():
    """This must be the first case, as a context stays."""
    torch.cuda.set_device(1)
    qkv, x = blank_qkv(device="cuda:1"), torch.empty(8, device="cuda:1")
    template = vk.Template.from_file(ROOT / "examples/scale.cu")
    scale = template.specialize(T=torch.float32, TILE_ROWS=128).scale
    vk.attention(*qkv)
    works = lambda: scale(x, x, 2.0, 8, grid=1, block=128), lambda: vk.attention(*qkv)
    launches()
    for work in works:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(work).result()
            assert pool.submit(torch.cuda.current_device).result() == 0
    assert [launch.device for launch in launches()] == [1, 1]
    assert not has_context(0)
    torch.cuda.set_device(0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_both_passes_take_the_tensors_device_and_its_stream(index, compiled):
    attend = torch.compile(vk.attention, backend="aot_eager") if compiled else vk.attention
    qkv = blank_qkv(device=f"cuda:{index}", requires_grad=True)
    stream = torch.cuda.Stream(index)
    launches()
    with torch.cuda.stream(stream), torch.cuda.device(1 - index):
        attend(*qkv).sum().backward()
        assert torch.cuda.current_device() == 1 - index
    assert len(found := launches()) == 4  # The backward pass has a small kernel on each side.
    assert {launch[1:3] for launch in found} == {(index, stream.cuda_stream)}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_traces_a_new_score_function():
    """Where there are GPUs, autograd's engine refuses to run after a fork."""
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    x.sum().backward()
    if (child := os.fork()) == 0:
        try:
            with torch.no_grad():
                out = vk.flex_attention(x, x, x, lambda s, b, h, i, j: s.sin())
                os._exit(not out.allclose((x @ x.mT / 8**0.5).sin().softmax(-1) @ x, atol=1e-5))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_sparse_mla_reads_nothing_back(monkeypatch):
    def product(a, b):  # cuBLAS cannot start on the stand-in.
        return (a[..., None] * b[..., None, :, :]).sum(-2)

    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda:1")

    monkeypatch.setattr(torch.Tensor, "__matmul__", product)
    q, cache = blank(6, 4, 576).requires_grad_(), blank(3, 8, 576).requires_grad_()
    table, ends = blank(2, 3, dtype=torch.int32), blank(6, dtype=torch.int32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scored = blank(6, 2, 128), blank(3, 8, 132, dtype=torch.uint8), blank(6, 2)
        indices = vk.select_keys(*scored, 5, ends=ends, page_table=table)
        extra = blank(3, 8, 656, dtype=torch.uint8), indices
        vk.sparse_mla(q, cache, indices, scale=0.1, counts=ends, extra=extra).sum().backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            indices.tolist()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.grad.device == q.grad.device == q.device
