"""Refusals. Most come before any GPU is looked for."""

import numpy
import pytest
import torch

import vortex_kernels as vk
from vortex_kernels import probes
from vortex_kernels.jit import target
from vortex_kernels.probes import limits

LAUNCHERS = [
    probes.launch_handoff_probe,
    probes.launch_mbarrier_handoff_probe,
    probes.launch_tensor_issue_probe,
    probes.launch_register_probe,
]


@pytest.mark.parametrize("launch", LAUNCHERS)
@pytest.mark.parametrize(
    ("blocks", "steps", "message"),
    [
        (0, 10, "blocks is 0; accepted: an integer from 1 to 65,536"),
        (-1, 10, "blocks is -1"),
        (2**40, 10, "to 65,536"),
        (1.0, 10, "blocks is 1.0"),
        (True, 10, "blocks is True"),
        (1, 0, "(epochs|iterations) is 0"),
        (1, -5, "(epochs|iterations) is -5"),
        (1, "9", "is '9'"),
        (1, 2**31, "to 10,000,000 with blocks=1,"),
        (50_000, 20_001, "to 20,000 with blocks=50000,"),
    ],
)
def test_counts(launch, blocks, steps, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        launch(blocks, steps, 1)


@pytest.mark.parametrize("launch", LAUNCHERS[:2])
def test_a_handoff_needs_two_epochs_and_larger_slots_get_fewer(launch):
    with pytest.raises(vk.UnsupportedInput, match="epochs is 1; accepted: an integer from 2 to"):
        launch(1, 1, True)
    with pytest.raises(vk.UnsupportedInput, match="to 5,000,000"):
        launch(1, 5_000_001, True, geometry=probes.Geometry(key_bytes=32768))


@pytest.mark.parametrize(
    ("launch", "name"), [*zip(LAUNCHERS, ("payload", "payload", "mode", "role"), strict=True)]
)
@pytest.mark.parametrize("value", [3, -1, "no", None])
def test_the_third_argument(launch, name, value):
    with pytest.raises(vk.UnsupportedInput, match=f"{name} is "):
        launch(1, 2, value)


@pytest.mark.parametrize("device", ["cpu", "cuda:99", 99, -1, "; ls", 1.5])
def test_a_device_that_is_not_a_gpu(device):
    with pytest.raises(vk.UnsupportedInput, match="accepted: a CUDA GPU of this machine"):
        probes.launch_handoff_probe(1, 2, False, device=device)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"slots": 8}, "slots is 8; accepted: an integer from 1 to 7"),
        ({"score_warps": 0}, "score_warps is 0"),
        ({"score_warps": 16, "consumer_warps": 16}, "34 warps; accepted: 32"),
        ({"key_bytes": 100}, "a multiple of 16"),
        ({"value_bytes": "1; }"}, "value_bytes is"),
    ],
)
def test_geometry(fields, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        probes.Geometry(**fields)


def test_the_default_geometry():
    geometry = probes.Geometry(slots=numpy.int64(2))
    assert (geometry.threads, type(geometry.slots)) == (320, int)
    assert 48 * 1024 < geometry.shared_bytes <= 50 * 1024


def test_no_gpu(monkeypatch):
    monkeypatch.setattr(target, "has_gpu", lambda: False)
    with pytest.raises(vk.UnsupportedInput, match="needs a CUDA GPU"):
        probes.probe_kernel_attributes(0)


@pytest.mark.parametrize("mode", [0, 2])
def test_a_gpu_without_fp8_says_so(monkeypatch, mode):
    monkeypatch.setattr(limits, "gpu", lambda device: torch.device("cuda", 0))
    monkeypatch.setattr(target, "device_arch", lambda index: "sm_86")
    with pytest.raises(vk.UnsupportedInput, match="sm_86 has no FP8, which needs sm_89"):
        probes.launch_tensor_issue_probe(1, 1, mode)


@pytest.mark.gpu
def test_shared_memory_past_the_limit():
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    for size in (-1, limit + 1):
        with pytest.raises(vk.UnsupportedInput, match=f"from 0 to {limit:,}"):
            probes.probe_kernel_attributes(size)
    with pytest.raises(vk.UnsupportedInput, match=f"up to {limit:,}"):
        probes.launch_handoff_probe(1, 2, True, geometry=probes.Geometry(key_bytes=2**17))
