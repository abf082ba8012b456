"""Routes on a real GPU. tests/fake_gpus has the rule and the verdicts, which need no results."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import vortex_kernels as vk
from tests.integrations.sdpa.support import in_float64, routed
from tests.ops.attention.oracle import error, exact, random_qkv
from vortex_kernels.integrations.sdpa import SdpaCall, fallback
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops import shipped

pytestmark = pytest.mark.gpu


def peak_of(work):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_first_call_takes_no_more_memory_than_the_second(dtype):
    qkv = random_qkv("cuda", 1, 16, 4, 4096, dim=128, dtype=dtype)
    first, second = (peak_of(lambda: routed(*qkv, enable_gqa=True)) for _ in range(2))
    assert first <= second


def test_a_first_call_does_not_spoil_another_threads_capture():
    qkv, x, graph = random_qkv("cuda", dim=88), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        # Any call would spoil it by asking the driver for memory, so the allocator gets some now.
        pool.submit(lambda: (torch.cuda.set_stream(side), qkv[0].clone())[0]).result()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            doubled = 2 * x
            out, (kernel, _) = pool.submit(routed, *qkv).result()
            graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()
    assert kernel == "exact" and doubled.tolist() == [2] * 8
    assert error(out, in_float64(*qkv)) < 0.005


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.float32), (512, torch.bfloat16)], ids=str)
def test_gqa_takes_no_more_memory_than_repeating_k_and_v(dim, dtype):
    q, k, v = (x.requires_grad_() for x in random_qkv("cuda", 1, 8, 2, 2048, dim=dim, dtype=dtype))

    def step(attend):
        return torch.autograd.grad(attend().square().sum(), [q, k, v])

    def repeated():
        copies = (x.repeat_interleave(4, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, *copies, is_causal=True)

    def ours():
        return vk.sdpa(q, k, v, is_causal=True, enable_gqa=True)

    assert peak_of(lambda: step(ours)) <= peak_of(lambda: step(repeated))
    for found, expected in zip(step(ours), step(repeated), strict=True):
        assert error(found, expected.double()) < 0.01


@pytest.mark.parametrize("mask", [None, (2, 1, 1, 301), (1, 8, 3, 301), "causal"], ids=str)
def test_decoding_in_torch_avoids_cudnn(mask):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    names, causal = [], mask == "causal"
    qkv = random_qkv("cuda", 2, 8, 2, queries=3, keys=301)
    mask = torch.rand(mask, device="cuda") < 0.7 if isinstance(mask, tuple) else None
    with Names():
        out = fallback.decode(SdpaCall(*qkv, mask, 0.0, causal, 0.2, True))
    assert error(out, exact(*qkv, mask=mask, causal=causal and "top_left", scale=0.2)[0]) < 0.005
    assert "efficient" in str(names) and "cudnn" not in str(names)


def test_tune_stores_a_real_measurement():
    qkv, model = random_qkv("cuda"), torch.cuda.get_device_name()
    vk.tune_attention(*qkv)
    (found,) = (records.recall(model, key) for key in records.keys(model) if "torch=" in key)
    assert sorted(trial.constants["TORCH"] for trial in found.trials if trial.time) == [False, True]
    out, route = routed(*qkv)
    assert route == ("torch" if found.constants["TORCH"] else "exact", "tune measured it as faster")
    assert error(out, in_float64(*qkv)) < 0.005


def test_a_compile_error_is_not_swallowed(monkeypatch):
    def fail(*_, **__):
        raise vk.CompileError("no compiler")

    monkeypatch.setattr(shipped, "bind", fail)
    for attend in (vk.sdpa, vk.ModelNew()):
        with pytest.raises(vk.CompileError, match="no compiler"):
            attend(*random_qkv("cuda"))
