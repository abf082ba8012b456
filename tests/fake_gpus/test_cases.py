"""Runs each file of cases in a process whose CUDA runtime is the stand-in of runtime.cpp."""

from pathlib import Path

import pytest
import torch

from tests.fake_gpus.build import build
from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a torch built for CUDA")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fake_gpus"))


@pytest.mark.parametrize("name", sorted(x.name for x in Path(__file__).parent.glob("cases_*.py")))
def test_on_fake_gpus(stand_in, name):
    command = "-m", "pytest", "-q", "--tb=short", "--show-capture=no", f"tests/fake_gpus/{name}"
    # cuDNN cannot start there. torch's other kernels do nothing, as ours do.
    done = run_python(*command, cwd=ROOT, LD_PRELOAD=stand_in, TORCH_CUDNN_SDPA_DEPRIORITIZED=1)
    assert " passed" in done.stdout and " skipped" not in done.stdout
