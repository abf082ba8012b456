"""What a module tells of its kernels."""

import copy
import shutil
import warnings

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import echoed
from vortex_kernels.jit import listing

SOURCE = """
namespace { template <int N> __global__ void helper(float* out) { *out = N; } }

__global__ void __launch_bounds__(512) stage(float* out) {
  __shared__ float tile[WORDS];
  tile[threadIdx.x] = __expf(out[threadIdx.x]);
  __syncthreads();
  out[threadIdx.x] = tile[WORDS - 1 - threadIdx.x];
}

VORTEX_ENTRY cudaError_t start(float* out, cudaStream_t stream) {
  helper<3><<<1, 1, 0, stream>>>(out);
  return cudaGetLastError();
}
"""
SPILLING = """
__global__ void __launch_bounds__(1024) crowded(volatile float* data) {
  float live[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) live[i] = data[i];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) data[i] = live[COUNT - 1 - i];
}
"""


@pytest.fixture
def module():
    return vk.Template(SOURCE, name="inspected").specialize(WORDS=1000)


def test_resources_and_constants(module):
    used = {kernel.name: kernel for kernel in module.resources}
    assert {name: kernel.static_shared_bytes for name, kernel in used.items()} == {
        "stage": 4000,
        "helper<3>": 0,
    }
    assert all(0 < kernel.registers < 32 and not kernel.spilled_bytes for kernel in used.values())
    assert module.template.specialize(**module.constants) is module is copy.deepcopy(module)


def test_it_shows_as_a_table_with_escaped_names(module):
    assert "inspected(WORDS=1000) for sm_" in repr(module)
    assert "Entry points: stage(out); start(out)" in repr(module)
    assert "helper<3>" in repr(module)
    assert "helper&lt;3&gt;</td>" in module._repr_html_()


def test_ptx_and_sass_are_those_of_the_loaded_code(cache, tmp_path):
    file = tmp_path / "kernel.cu"
    file.write_text(SOURCE)
    module = vk.Template.from_file(file).specialize(WORDS=1000)
    file.write_text(SOURCE.replace("__expf", "__sinf"))
    shutil.rmtree(cache)
    assert "ex2.approx" in module.ptx()
    assert "MUFU.EX2" in module.sass()
    assert "\n" in repr(module.sass())


def test_a_missing_disassembler_names_the_remedy(module, monkeypatch, tmp_path):
    monkeypatch.setattr(listing, "_search_path", lambda: str(tmp_path))
    with pytest.raises(vk.CompileError, match="pip install nvidia-cuda-cuobjdump"):
        module.sass()


def test_spills_warn_once_unless_they_are_allowed():
    template = vk.Template(SPILLING)
    with pytest.warns(RuntimeWarning, match=r"crowded in kernel\(COUNT=100\).* spills") as caught:
        spilling = template.specialize(COUNT=100)
    assert [warning.filename for warning in caught] == [__file__]
    assert spilling.resources[0].spilled_bytes > 100
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        template.specialize(COUNT=100)
        template.specialize(COUNT=10)
        vk.Template(SPILLING, allow_spills=True).specialize(COUNT=100)


def test_an_entry_point_may_have_an_attributes_name():
    source = """
VORTEX_ENTRY cudaError_t echo(cudaStream_t) { return cudaError_t(3); }
VORTEX_ENTRY cudaError_t constants(cudaStream_t) { return cudaSuccess; }
VORTEX_ENTRY cudaError_t ptx(cudaStream_t) { return cudaSuccess; }
"""
    module = vk.Template(source).specialize()
    assert (module.constants(), module.ptx(), echoed(module)) == (None, None, 3)
    assert "constants()" in repr(module)


def test_a_host_function_has_no_occupancy(module):
    with pytest.raises(vk.UnsupportedInput, match="start is a host function"):
        module.start.occupancy(32)


@pytest.mark.gpu
def test_occupancy(module):
    gpu = torch.cuda.get_device_properties()
    assert module.stage.occupancy(512) == 1
    # Over half of an SM's shared memory leaves room for one block.
    shared = gpu.shared_memory_per_multiprocessor // 2
    assert module.stage.occupancy(100, shared) == 128 / gpu.max_threads_per_multi_processor
    with pytest.raises(vk.UnsupportedInput, match="up to 512"):
        module.stage.occupancy(1024)
    assert "100% at 256 threads" in repr(module)
    module.stage(torch.zeros(64, device="cuda"), grid=1, block=64, shared_bytes=shared)
    assert f"at 64 threads and {shared:,} shared bytes" in repr(module)
