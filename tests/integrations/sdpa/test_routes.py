"""When torch is taken for being faster. No test here depends on a real time."""

import pytest
import torch
from torch.nn import attention
from torch.utils.checkpoint import checkpoint

import vortex_kernels as vk
from tests.integrations.sdpa.support import in_float64, routed
from tests.ops.attention.oracle import error, random_qkv
from tests.ops.attention.problems import problem_of
from vortex_kernels import timing
from vortex_kernels.jit.tuning import records
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention import gpus, planner
from vortex_kernels.ops.attention.selection import versus_torch
from vortex_kernels.ops.attention.tensors import Tensors

KEY = "sdpa exact bfloat16 rows<=8 queries<=256 keys<=256 group=1 dims=64,64"


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(versus_torch, "is_timed", lambda device: False)


@pytest.mark.parametrize("inference", [False, True])
def test_a_timed_backward_pass_has_strides_of_its_own(inference):
    """Or torch would use its cuDNN plan for the caller's, whose gradient may lie otherwise."""
    seen = []

    def attend(tensors):
        seen.append(tensors.q)
        return versus_torch.torch_sdpa(*tensors[:4])

    with torch.inference_mode(inference):
        q, k, v = random_qkv("cpu")
        versus_torch._both_passes(attend, Tensors(q, k, v))
    assert torch.equal(seen[0], q) and seen[0].stride(2) != q.stride(2)


def test_the_stored_key():
    assert versus_torch._key(problem_of(*random_qkv("cpu"), gpu=gpus.H100, exact=False)) == KEY


@pytest.mark.parametrize(
    ("name", "multiprocessors", "version", "timed"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "2.11.0+cu130", True),
        ("NVIDIA H100 80GB HBM3", 132, "2.14.1+cu130", False),
        ("NVIDIA H100 80GB HBM3", 16, "2.11.0", False),
        ("NVIDIA H100 80GB HBM3 MIG 7g.80gb", 132, "2.11.0", False),
        ("NVIDIA H100 PCIe", 114, "2.11.0", False),
        ("NVIDIA H100 NVL", 132, "2.11.0", False),
        ("NVIDIA H200", 132, "2.11.0", False),
    ],
)
def test_the_table_is_for_one_card_and_one_torch(
    monkeypatch, name, multiprocessors, version, timed
):
    monkeypatch.setattr(records, "gpu_model", lambda device: name)
    monkeypatch.setattr(gpus, "describe", lambda device: gpus.Gpu("sm_90a", multiprocessors))
    monkeypatch.setattr(torch, "__version__", version)
    assert versus_torch.is_timed(torch.device("cuda")) == timed


@pytest.mark.gpu
def test_the_table(monkeypatch):
    monkeypatch.setattr(versus_torch, "is_timed", lambda device: True)
    monkeypatch.setattr(timing, "race", None)
    assert routed(*random_qkv("cuda"))[1] == ("exact", "the table prefers it")
    assert routed(*random_qkv("cuda"), precision="int8")[1][0] == "int8"
    assert routed(*random_qkv("cuda"), precision="auto")[1][0] == "exact"
    few = random_qkv("cuda", 40, queries=1, keys=200, dim=128, dtype=torch.float32)
    assert routed(*few)[1] == ("torch", "torch is faster on a few fp32 queries")
    assert routed(*random_qkv("cuda", 40, keys=50, dim=512))[1][0] == "torch"


@pytest.mark.gpu
@pytest.mark.parametrize(("times", "kernel"), [([[1], [2]], "exact"), ([[2], [1]], "torch")])
def test_an_untimed_gpu_measures_once_for_similar_sizes(untimed, monkeypatch, times, kernel):
    races = []
    monkeypatch.setattr(timing, "race", lambda *_, **__: (races.append(1), times)[1])
    for length in (200, 201, 256):
        qkv = random_qkv("cuda", queries=length)
        out, route = routed(*qkv)
        assert route == (kernel, "measured as faster")
        assert error(out, in_float64(*qkv)) < 0.005
        planner.forget_plans()
    assert len(races) == 1
    routed(*random_qkv("cuda", queries=257))
    assert len(races) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["first call", "tune", "training", "training dropout"])
def test_a_real_measurement_is_stored(untimed, how):
    q, k, v = random_qkv("cuda")
    q.requires_grad_(how == "training")
    options = {"dropout_p": 0.1 * ("dropout" in how)}
    torch.manual_seed(0)
    first = vk.tune_attention(q, k, v) if how == "tune" else vk.sdpa(q, k, v, **options)
    found = records.recall(torch.cuda.get_device_name(), f"{KEY} {how}" if "train" in how else KEY)
    assert sorted(trial.constants["TORCH"] for trial in found.trials if trial.time) == [False, True]
    torch.manual_seed(0)
    out, (kernel, _) = routed(q, k, v, **options)
    assert kernel == ("torch" if found.constants["TORCH"] else "exact")
    assert how == "tune" or torch.equal(first, out)


@pytest.fixture
def plugged_in():
    assert not versus_torch.flash_is_ours()
    attention.activate_flash_attention_impl("vortex")
    yield
    attention.restore_flash_attention_impl()


def test_our_flash_back_end_is_noticed(plugged_in):
    assert versus_torch.flash_is_ours()


@pytest.mark.gpu
def test_our_flash_back_end_is_not_timed_as_torchs(untimed, plugged_in):
    qkv = random_qkv("cuda")
    assert routed(*qkv)[1] == ("exact", "torch's flash back end is ours too")
    vk.tune_attention(*qkv)
    assert records.recall(torch.cuda.get_device_name(), KEY) is None
    routed(*qkv)
    attention.restore_flash_attention_impl()
    assert routed(*qkv)[1][1] == "measured as faster"


@pytest.mark.gpu
def test_a_measurement_inside_a_checkpoint_is_not_part_of_it(untimed):
    q, k, v = random_qkv("cuda")
    checkpoint(vk.sdpa, q.requires_grad_(), k, v, use_reentrant=False).sum().backward()
    found, q.grad = q.grad, None
    vk.sdpa(q, k, v).sum().backward()
    assert error(found, q.grad.double()) < 0.005


@pytest.mark.gpu
def test_nothing_is_measured_during_graph_capture(untimed):
    qkv, graph = random_qkv("cuda"), torch.cuda.CUDAGraph()
    torch.nn.functional.scaled_dot_product_attention(*qkv)
    with torch.cuda.graph(graph):
        out, route = routed(*qkv)
    graph.replay()
    assert route == ("torch", "not yet measured, and a graph is being captured")
    assert error(out, in_float64(*qkv)) < 0.005
    assert routed(*qkv)[1][1] == "measured as faster"


@pytest.mark.gpu
@pytest.mark.parametrize("timed", [False, True])
def test_a_compile_error_is_not_swallowed(monkeypatch, timed):
    def fail(*_, **__):
        raise vk.CompileError("no compiler")

    monkeypatch.setattr(versus_torch, "is_timed", lambda device: timed)
    monkeypatch.setattr(shipped, "bind", fail)
    for attend in (vk.sdpa, vk.ModelNew()):
        with pytest.raises(vk.CompileError, match="no compiler"):
            attend(*random_qkv("cuda"))
