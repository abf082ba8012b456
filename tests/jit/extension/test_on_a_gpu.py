"""Projects, operators and CuTe, with kernels that run."""

import runpy

import pytest
import torch

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from tests.jit.extension.test_load import needs_cutlass, write
from tests.support import ROOT
from vortex_kernels.integrations import notebook

PROJECT = {
    "twice.cu": "__device__ float twice(float x) { return 2 * x; }",
    "kernel.cu": """#include <torch/library.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/core/DeviceGuard.h>
__device__ float twice(float x);
__global__ void kernel(float* y, const float* x) { y[threadIdx.x] = twice(x[threadIdx.x]); }
void run(const at::Tensor& x, at::Tensor& y) {
  const c10::DeviceGuard guard(x.device());
  kernel<<<1, x.numel(), 0, at::cuda::getCurrentCUDAStream()>>>(y.data<float>(), x.data<float>());
}
TORCH_LIBRARY_IMPL(on_a_gpu, CUDA, m) { m.impl("run", run); }""",
    "schema.cpp": """#include <torch/library.h>
TORCH_LIBRARY(on_a_gpu, m) { m.def("run(Tensor x, Tensor(a!) y) -> ()"); }""",
}

GEMM = """#include <cute/tensor.hpp>
using namespace cute;

// c = a b^T, where TILE divides m and n, and 16 divides k.
__global__ void multiply(float* c, const half* a, const half* b, int m, int n, int k) {
  const auto tiles = [&](const half* x, int rows, int tile) {
    const auto data = make_gmem_ptr(reinterpret_cast<const half_t*>(x));
    const auto whole = make_tensor(data, make_shape(rows, k), make_stride(k, _1{}));
    return local_tile(whole, Shape<Int<TILE>, _16>{}, make_coord(tile, _));
  };
  const auto left = tiles(a, m, blockIdx.x), right = tiles(b, n, blockIdx.y);
  auto whole = make_tensor(make_gmem_ptr(c), make_shape(m, n), make_stride(n, _1{}));
  auto out = local_tile(whole, Shape<Int<TILE>, Int<TILE>>{}, make_coord(blockIdx.x, blockIdx.y));

  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_2, _2, _1>>{});
  auto mine = mma.get_slice(threadIdx.x);
  auto rows = mine.partition_fragment_A(left(_, _, 0));
  auto columns = mine.partition_fragment_B(right(_, _, 0));
  auto sums = mine.partition_fragment_C(out);
  clear(sums);
  for (int step = 0; step < k / 16; ++step) {
    copy(mine.partition_A(left(_, _, step)), rows);
    copy(mine.partition_B(right(_, _, step)), columns);
    gemm(mma, rows, columns, sums);
  }
  copy(sums, mine.partition_C(out));
}
"""


@pytest.mark.gpu
def test_an_operator_of_three_files_in_a_cuda_graph(tmp_path):
    write(PROJECT, tmp_path)
    paths = [tmp_path / name for name in PROJECT]
    vk.load("on_a_gpu", paths, extra_cuda_cflags=["-rdc=true"], is_python_module=False)
    x, y = torch.randn(99, device="cuda"), torch.full([99], torch.nan, device="cuda")
    torch.ops.on_a_gpu.run(x, y)
    assert y.equal(2 * x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ops.on_a_gpu.run(x, y)
    x.normal_()
    graph.replay()
    assert y.equal(2 * x)


@pytest.mark.gpu
def test_a_norm_compiles_whole_and_trains():
    extension = runpy.run_path(str(ROOT / "examples/kernelbench/rms_norm.py"))["extension"]
    assert headers_of(extension) == "lean"
    gradients = extension.backward.custom_op(
        lambda dy, x, weight, scales: [x.new_empty(x.shape), torch.empty_like(weight)]
    )
    norm = extension.forward.custom_op(
        lambda x, weight, eps: [x.new_empty(x.shape), x.new_empty(len(x))],
        backward=lambda dy, y, x, weight, eps: [*gradients(dy[0], x, weight, y[1]), None],
    )
    compiled = torch.compile(
        lambda x, w: norm(x.sin(), w, 1e-5)[0] + x, fullgraph=True, dynamic=True
    )
    for rows in (5, 70):
        x, weight, dy = (torch.randn(s, device="cuda") for s in ((rows, 300), 300, (rows, 300)))
        narrow = [each.requires_grad_() for each in (x, weight)]
        wide = [each.detach().double().requires_grad_() for each in narrow]
        exact = torch.nn.functional.rms_norm(wide[0].sin(), [300], wide[1], 1e-5) + wide[0]
        found = [y := compiled(*narrow), *torch.autograd.grad(y, narrow, dy)]
        expected = [exact, *torch.autograd.grad(exact, wide, dy.double())]
        torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


@needs_cutlass
@pytest.mark.parametrize("runs", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_cute_gemm_in_a_cell(runs):
    module = notebook._run_cell("gemm TILE=64 -lcutlass", GEMM, {})
    assert [kernel.name for kernel in module.resources] == ["multiply"]
    if runs:
        a, b = (torch.randn(rows, 272, device="cuda").half() for rows in (128, 192))
        c = torch.full((128, 192), torch.nan, device="cuda")
        module.multiply(c, a, b, 128, 192, 272, grid=(2, 3), block=128)
        torch.testing.assert_close(c.double(), a.double() @ b.double().T, rtol=1e-4, atol=1e-3)
