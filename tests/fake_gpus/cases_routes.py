"""Which of `sdpa`'s calls go to torch: by the rule, and by the verdicts of `tune`."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention

import vortex_kernels as vk
from tests.fake_gpus.support import blank_qkv
from tests.ops.attention.problems import problem_of
from vortex_kernels import timing, tracing
from vortex_kernels.integrations.sdpa import SdpaCall, fallback, rule
from vortex_kernels.jit.tuning import records
from vortex_kernels.jit.tuning.results import Trial, Tuning
from vortex_kernels.ops import shipped
from vortex_kernels.ops.attention.call import gpus, layout
from vortex_kernels.ops.attention.call.tensors import Tensors
from vortex_kernels.ops.attention.planning import forward
from vortex_kernels.ops.attention.planning.plans import PLANS
from vortex_kernels.ops.attention.planning.selection import verdicts

MODEL = "Fake GPU"
OLD_KEY = "sdpa exact bfloat16 rows<=8 queries<=256 keys<=256 group=1 dims=64,64"
KEY = f"{OLD_KEY} torch={torch.__version__}"


@pytest.fixture(autouse=True)
def nothing_compiles_or_is_timed(monkeypatch, tuning_folder, fresh_plans):
    def run(tensors):
        q = tensors.q
        return layout.empty_output(q, tensors.v.shape[-1]), q.new_empty(q.shape[:-1]).float()

    monkeypatch.setattr(forward, "bind", lambda choice, device: run)
    monkeypatch.setattr(PLANS, "baked", set())
    monkeypatch.setattr(timing, "race", None)


def kernel_of(qkv, *rest, compiled=False, precision="exact", attend=None, **options):
    attend = attend or (lambda *x: F.scaled_dot_product_attention(*x, **options))
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    with vk.override_sdpa(precision) as report:
        attend(*qkv, *rest)
    (kernel,) = report.kernels
    assert report.calls.total() == 1
    return kernel


FP32, TRAINED = {"dtype": torch.float32}, {"requires_grad": True}
FEW_FP32 = {"batch": 40, "queries": 1, "keys": 200, "dim": 128, **FP32}
# A call's tensors, and its kernel on sm_80, sm_90, sm_100 and sm_120.
ROUTES = {
    "prefill": ({}, "exact exact torch exact"),
    "training": (TRAINED, "exact exact torch exact"),
    "decoding": ({"queries": 1, "keys": 1500, "kv_heads": 1}, "exact exact exact exact"),
    "speculating": ({"queries": 8, "keys": 1500}, "exact exact exact exact"),
    "head dim 256": ({"dim": 256}, "exact exact exact exact"),
    "head dim 36": ({"dim": 36}, "exact exact exact exact"),
    "fp32": (FP32, "exact exact exact exact"),
    "fp32 training": (FP32 | TRAINED, "torch torch torch torch"),
    "few fp32 queries": (FEW_FP32, "exact torch exact exact"),
    "the same with GQA": (FEW_FP32 | {"kv_heads": 2}, "exact exact exact exact"),
    "wide training": ({"dim": 512} | TRAINED, "exact exact exact exact"),
    "wide with few keys": ({"batch": 40, "keys": 50, "dim": 512}, "exact torch exact exact"),
}


def pretend(monkeypatch, capability):
    monkeypatch.setattr(rule, "capability", tracing.constant_when_compiled(lambda _: capability))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ROUTES)
def test_the_rule(monkeypatch, name, compiled):
    sizes, kernels = ROUTES[name]
    for capability, kernel in zip((80, 90, 100, 120), kernels.split(), strict=True):
        if not compiled or capability in (90, 100):
            pretend(monkeypatch, capability)
            PLANS.forget()
            assert kernel_of(blank_qkv(**sizes), compiled=compiled, enable_gqa=True) == kernel


@pytest.mark.parametrize("compiled", [False, True])
def test_what_stays_ours_where_cudnn_is_faster(monkeypatch, compiled):
    pretend(monkeypatch, 100)
    qkv, mask = blank_qkv(), torch.empty(200, 200, dtype=torch.bool, device="cuda")
    assert kernel_of(qkv, mask, compiled=compiled) == "torch"
    assert kernel_of(qkv, compiled=compiled, attend=vk.ModelNew()) == "exact"
    assert kernel_of(qkv, compiled=compiled, precision="int8") == "int8"
    # torch would give these to its math path.
    assert kernel_of([x[0] for x in qkv], compiled=compiled) == "exact"
    assert kernel_of(qkv, mask.mT, compiled=compiled) == "exact"


@pytest.mark.parametrize("compiled", [False, True])
def test_an_old_gpu_goes_to_torch(monkeypatch, compiled):
    pretend(monkeypatch, 75)
    assert kernel_of(blank_qkv(**TRAINED), compiled=compiled) == "torch"


def test_an_old_gpu_is_refused_by_merge_attention(monkeypatch):
    monkeypatch.setattr(gpus, "describe", lambda device: gpus.Gpu("sm_75", 40))
    parts = torch.stack(blank_qkv())
    with pytest.raises(vk.UnsupportedInput, match="the GPU is sm_75"):
        vk.merge_attention(parts, parts[..., 0].float())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_small_learned_bias_is_ours_where_its_lengths_are_baked_in(compiled):
    bias = torch.empty(1, 6, 49, 49, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for batch, kernel in ((256, "exact"), (2, "torch")):
        assert kernel_of(blank_qkv(batch, 6, queries=49, dim=32), bias, compiled=compiled) == kernel


def test_gqa_never_reaches_torchs_math_path(monkeypatch):
    def choice(call):
        chosen.append(torch._fused_sdp_choice(*call[:6], **call.keywords))
        return call.query

    chosen = []
    monkeypatch.setattr(SdpaCall, "in_torch", choice)
    assert kernel_of(blank_qkv(kv_heads=1, **FP32, **TRAINED), enable_gqa=True) == "torch"
    assert chosen == [int(attention.SDPBackend.EFFICIENT_ATTENTION)]


def test_decoding_while_the_kernel_is_built_takes_no_back_end_that_plans(monkeypatch):
    monkeypatch.setattr(shipped, "are_built", lambda *_: False)
    monkeypatch.setattr(fallback, "in_torch", None)
    with vk.override_sdpa(wait=False) as report:
        out = vk.sdpa(*blank_qkv(kv_heads=2, queries=1, keys=999), enable_gqa=True)
    assert report.calls == {("torch", "its kernel is being built"): 1}
    assert out.shape == (2, 4, 1, 64)


def store(key):
    """As any release writes a verdict for torch."""
    trials = (Trial({"TORCH": True}, timing.Time(1, 1, 1)),)
    records.remember(key, Tuning("sdpa", key, MODEL, {"TORCH": True}, trials, False))


def test_a_verdict_moves_only_calls_without_a_gradient_or_dropout():
    store(KEY)
    assert kernel_of(blank_qkv()) == kernel_of(blank_qkv(), compiled=True) == "torch"
    assert kernel_of(blank_qkv(), dropout_p=0.1) == kernel_of(blank_qkv(**TRAINED)) == "exact"
    assert kernel_of(blank_qkv(queries=257)) == "exact"


def test_a_verdict_of_the_last_release_or_of_another_torch_is_kept_and_does_not_steer(
    tuning_folder,
):
    for key in (OLD_KEY, f"{OLD_KEY} training dropout", f"{OLD_KEY} torch=2.10.0"):
        store(key)
    assert kernel_of(blank_qkv()) == kernel_of(blank_qkv(), dropout_p=0.1) == "exact"
    store("one more")
    assert len(json.loads((tuning_folder / "Fake-GPU.json").read_text())["results"]) == 4


def test_another_process_cannot_move_a_route():
    assert kernel_of(blank_qkv()) == "exact"
    store(KEY)
    PLANS.forget()
    assert kernel_of(blank_qkv()) == "exact"


def test_a_measurement_counts_at_once(monkeypatch):
    qkv = blank_qkv()
    assert kernel_of(qkv) == "exact"
    monkeypatch.setattr(timing, "race", lambda *_, **__: [[2], [1]])
    verdicts.measure(problem_of(*qkv, gpu=gpus.H100), Tensors(*qkv), lambda tensors: None)
    PLANS.forget()
    assert records.keys(MODEL) == [KEY]
    assert kernel_of(qkv) == "torch"


def test_neither_decoding_nor_our_own_flash_back_end_is_measured():
    assert verdicts.can_measure(problem := problem_of(*blank_qkv(), gpu=gpus.H100))
    assert not verdicts.can_measure(problem_of(*blank_qkv(queries=1, keys=999), gpu=gpus.H100))
    attention.activate_flash_attention_impl("vortex")
    try:
        assert not verdicts.can_measure(problem)
    finally:
        attention.restore_flash_attention_impl()
