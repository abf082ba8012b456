"""Kernels with one fault each. A comment marks the line that a report must name."""

import functools

import torch

import vortex_kernels as vk

SOURCE = r"""
__global__ void overrun(float* y, const float* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i <= n - !FAULTY) y[i] = x[min(i, n - 1)];  // memcheck
}
__global__ void reverse(float* y, const float* x, int n) {
  __shared__ float row[256];
  row[threadIdx.x] = x[threadIdx.x];  // racecheck
  if (!FAULTY) __syncthreads();
  y[threadIdx.x] = row[255 - threadIdx.x];  // racecheck
}
__global__ void add_to(float* y, const float* x, int n) {
  y[threadIdx.x] = (FAULTY ? y[threadIdx.x] : 0) + x[threadIdx.x];  // initcheck
}
"""
EXTENSION = r"""
__global__ void shift(float* y, const float* x) {
  y[threadIdx.x] = x[threadIdx.x + 1];  // extension
}
torch::Tensor shifted(torch::Tensor x) {
  auto y = torch::empty_like(x);
  shift<<<1, x.numel()>>>(y.data_ptr<float>(), x.data_ptr<float>());
  return y;
}
"""


@functools.cache
def extension():
    declared = "torch::Tensor shifted(torch::Tensor x);"
    return vk.load_inline("shifter", declared, EXTENSION, functions=["shifted"])


def launching(kernel, faulty=True):
    """A function that is sent by value, with its module, as one in a script or a notebook is."""
    launch = getattr(vk.Template(SOURCE).specialize(FAULTY=faulty), kernel)
    blocks = 2 if kernel == "overrun" else 1

    def run(x):
        launch(y := torch.empty_like(x), x, len(x), grid=blocks, block=256)
        return y

    return run
