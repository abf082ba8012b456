"""Templates, modules and functions can be copied and saved, and stored names stay valid."""

import copy
import io
import pickle

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed
from tests.support import run_python

SOURCE = ECHO + "__global__ void fill(T* out) { out[threadIdx.x] = VALUE; }\n"


def model():
    holder = torch.nn.Module()
    holder.template = vk.Template(SOURCE, name="held", flags=["-O2"])
    holder.kernels = holder.template.specialize(VALUE=7, T=torch.float32)
    holder.fill = holder.kernels.fill
    holder.op = holder.fill.custom_op()
    holder.launch = holder.kernels.echo.prepare()
    assert holder.kernels.constants["VALUE"] == 7
    return holder


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


WAYS = pytest.mark.parametrize(
    "way",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch],
    ids=["deepcopy", "pickle", "torch.save"],
)


@WAYS
def test_a_model_that_holds_them(way):
    original = model()
    copied = way(original)
    assert echoed(copied.kernels) == 7
    assert copied.kernels.constants == {"VALUE": 7, "T": torch.float32}
    assert copied.fill is copied.kernels.fill
    assert copied.op.op is original.op.op
    assert echoed(copied.template.specialize(VALUE=8, T=torch.float32)) == 8
    with pytest.raises(RuntimeError, match="CUDA error 7"):
        copied.launch()


@pytest.mark.gpu
@WAYS
def test_a_copy_runs(way):
    out = torch.zeros(4, device="cuda")
    way(model()).op(out, grid=1, block=3)
    assert out.tolist() == [7, 7, 7, 0]


def test_another_process_with_an_empty_cache_specialises_again(tmp_path):
    torch.save(model(), tmp_path / "model.pt")
    script = "import torch; torch.load('model.pt', weights_only=False).kernels.echo()"
    done = run_python("-c", script, check=False, cwd=tmp_path, VORTEX_CACHE_DIR=tmp_path / "empty")
    assert "compiling held(VALUE=7" in done.stderr
    assert "echo failed with CUDA error 7" in done.stderr


def test_a_template_from_a_later_release_is_refused():
    template = vk.Template(ECHO)
    with pytest.raises(vk.UnsupportedInput, match="upgrade"):
        copy.copy(template).__setstate__(template.__getstate__() | {"version": 3})


def test_the_names_that_6ac7290_stored(monkeypatch):
    """Exported programs hold operators' names, and tuning files a template's fingerprint."""
    if (torch.version.cuda or "")[:3] != "13." or "90a" not in str(
        vk.Template(ECHO).build(VALUE=7)
    ):
        pytest.skip("they were recorded for sm_90a and CUDA 13")
    source = """#include <vortex/numeric.cuh>
__global__ void first(T* out) { out[0] = T(TILE); }
#if 1
__global__ void second(T* out) {}
#endif
"""
    template = vk.Template(source, name="kept")
    module = template.specialize(T=torch.float32, TILE=3)
    names = [str(each.custom_op().op).split(".")[1] for each in (module.first, module.second)]
    assert names == ["run_first_1b7ce3bd288b5eb4", "run_second_c05b801cd9fb8fd9"]
    digest = "fbbfe6d28b77ebf01fb86db13e871b0ecb01f7cf9d0479cb4ce6735539573208"
    assert template._fingerprint() == [digest, ()]
