"""RMSNorm with a backward pass, as a KernelBench problem and an answer in its own CUDA."""

import torch

from vortex_kernels import load_inline  # in place of torch.utils.cpp_extension's

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

constexpr int kThreads = 256, kRowsPerBlock = 16;

// The sum over a block, for all of its threads.
__device__ float block_sum(float value) {
  __shared__ float warps[kThreads / 32];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  __syncthreads();  // An earlier sum may still be being read.
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (float each : warps) value += each;
  return value;
}

template <typename T>
__global__ void normalise(T* y, float* scales, const T* x, const T* weight, int width, float eps) {
  x += int64_t{blockIdx.x} * width, y += int64_t{blockIdx.x} * width;
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += kThreads) squares += float(x[i]) * float(x[i]);
  const float scale = rsqrtf(block_sum(squares) / width + eps);
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  for (int i = threadIdx.x; i < width; i += kThreads) y[i] = float(x[i]) * scale * float(weight[i]);
}

// Each block adds up its rows' share of the weight's gradient, so that no atomics are needed.
template <typename T>
__global__ void differentiate(T* dx, float* shares, const T* dy, const T* x, const T* weight,
                              const float* scales, int64_t rows, int width) {
  const int64_t first = int64_t{blockIdx.x} * kRowsPerBlock;
  shares += int64_t{blockIdx.x} * width;
  for (int64_t row = first; row < rows && row < first + kRowsPerBlock; ++row) {
    const int64_t at = row * width;
    const float scale = scales[row];
    float dot = 0;
    for (int i = threadIdx.x; i < width; i += kThreads)
      dot += float(dy[at + i]) * float(weight[i]) * float(x[at + i]);
    const float pull = block_sum(dot) * scale * scale / width;
    for (int i = threadIdx.x; i < width; i += kThreads) {
      const float gradient = dy[at + i], input = x[at + i];
      dx[at + i] = scale * (gradient * float(weight[i]) - input * pull);
      shares[i] += gradient * input * scale;
    }
  }
}

#define DISPATCH(x, ...) \
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "norm", __VA_ARGS__)

std::vector<torch::Tensor> forward(torch::Tensor x, torch::Tensor weight, double eps) {
  TORCH_CHECK(x.is_cuda() && weight.device() == x.device(), "x and weight must be on one GPU");
  TORCH_CHECK(x.size(-1) == weight.numel(), "x is ", x.sizes(), " and weight ", weight.sizes());
  const at::cuda::CUDAGuard guard(x.device());
  x = x.contiguous(), weight = weight.contiguous();
  const int64_t width = x.size(-1), rows = x.numel() / width;
  auto y = torch::empty_like(x), scales = torch::empty({rows}, x.options().dtype(torch::kFloat));
  if (rows == 0) return {y, scales};
  DISPATCH(x, [&] {
    normalise<<<rows, kThreads, 0, at::cuda::getCurrentCUDAStream()>>>(
        y.data_ptr<scalar_t>(), scales.data_ptr<float>(), x.data_ptr<scalar_t>(),
        weight.data_ptr<scalar_t>(), width, eps);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {y, scales};
}

std::vector<torch::Tensor> backward(torch::Tensor dy, torch::Tensor x, torch::Tensor weight,
                                    torch::Tensor scales) {
  const at::cuda::CUDAGuard guard(x.device());
  dy = dy.contiguous(), x = x.contiguous(), weight = weight.contiguous();
  const int64_t width = x.size(-1), rows = scales.numel(), blocks = rows / kRowsPerBlock + 1;
  auto dx = torch::empty_like(x), shares = torch::zeros({blocks, width}, scales.options());
  DISPATCH(x, [&] {
    differentiate<<<blocks, kThreads, 0, at::cuda::getCurrentCUDAStream()>>>(
        dx.data_ptr<scalar_t>(), shares.data_ptr<float>(), dy.data_ptr<scalar_t>(),
        x.data_ptr<scalar_t>(), weight.data_ptr<scalar_t>(), scales.data_ptr<float>(), rows, width);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {dx, shares.sum(0).to(weight.dtype())};
}
"""
DECLARATIONS = """
using torch::Tensor;
std::vector<Tensor> forward(Tensor x, Tensor weight, double eps);
std::vector<Tensor> backward(Tensor dy, Tensor x, Tensor weight, Tensor scales);
"""
extension = load_inline("rms_norm", DECLARATIONS, CUDA, functions=["forward", "backward"])


class Model(torch.nn.RMSNorm):
    def __init__(self, width):
        super().__init__(width, eps=1e-5)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        y, scales = extension.forward(x, weight, eps)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return *extension.backward(dy, *ctx.saved_tensors), None


class ModelNew(Model):
    def forward(self, x):
        return Norm.apply(x, self.weight, self.eps)


def get_init_inputs():
    return [4096]


def get_inputs():
    return [torch.randn(8, 2048, 4096)]
