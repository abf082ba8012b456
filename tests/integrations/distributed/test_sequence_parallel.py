"""Ranks talk over gloo. On a GPU they share it, and tensors pass through the host."""

from pathlib import Path

import pytest

import vortex_kernels as vk
from tests.jit.support import compiles
from tests.ops.attention.oracle import random_qkv
from tests.support import torchrun


@pytest.mark.parametrize("ranks", [4, 2])
@pytest.mark.halved
def test_under_torchrun(device, ranks):
    done = torchrun(ranks, Path(__file__).with_name("worker.py"), device)
    assert done.stdout.count("passed") == ranks


@pytest.mark.gpu
def test_one_rank_on_nccl():
    assert "passed" in torchrun(1, Path(__file__).with_name("worker.py"), "cuda", "nccl").stdout


@pytest.mark.large
def test_ranks_that_start_on_a_cold_cache_compile_once(device, cache, tmp_path):
    script = tmp_path / "cold.py"
    script.write_text(f"""
import torch, torch.distributed as dist, vortex_kernels as vk
from vortex_kernels.ops.attention.kernels.steps.fp32_parts import SOURCE, constants
from vortex_kernels.ops.shipped import shipped_template
dist.init_process_group("gloo")
dist.barrier()
if {device!r} == "cuda":
    x = torch.randn(1, 4, 100, 64, device="cuda").bfloat16()
    vk.sequence_parallel_attention(x, x, x, causal=True)
else:  # There is no kernel to run, but one can be built.
    shipped_template(SOURCE).build(**constants(32, halves=False))
dist.destroy_process_group()
""")
    assert (
        compiles(torchrun(2, script).stderr)
        == len(list(cache.glob("*/*/attention*/*/module.so")))
        == 1
    )


def test_without_a_process_group():
    with pytest.raises(vk.UnsupportedInput, match="init_process_group"):
        vk.sequence_parallel_attention(*random_qkv("cpu"))
