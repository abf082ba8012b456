"""A linear layer, GELU and a scale, as a KernelBench problem and an answer for inference.

cuBLAS multiplies, and one kernel does the rest in a single pass over the product.
"""

import torch

from vortex_kernels import load_inline  # in place of torch.utils.cpp_extension's

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublas_v2.h>

template <typename T>
__global__ void epilogue(T* y, const T* bias, int columns, float scale) {
  y += int64_t{blockIdx.x} * columns;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    const float sum = float(y[i]) + float(bias[i]);
    y[i] = scale * sum * normcdff(sum);
  }
}

torch::Tensor linear_gelu(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, double scale) {
  TORCH_CHECK(x.is_cuda() && weight.device() == x.device() && bias.device() == x.device(),
              "all tensors must be on one GPU");
  TORCH_CHECK(x.dim() == 2 && x.size(1) == weight.size(1) && bias.numel() == weight.size(0),
              "x is ", x.sizes(), ", weight ", weight.sizes(), " and bias ", bias.sizes());
  const at::cuda::CUDAGuard guard(x.device());
  x = x.contiguous(), weight = weight.contiguous(), bias = bias.contiguous();
  const int m = x.size(0), n = weight.size(0), k = x.size(1);
  auto y = torch::empty({m, n}, x.options());
  if (y.numel() == 0) return y;

  const auto run = [&](auto element, cudaDataType type) {
    using T = decltype(element);
    const float one = 1, zero = 0;
    // cuBLAS stores columns first, so it computes y^T = weight * x^T, on the current stream.
    const cublasStatus_t status = cublasGemmEx(
        at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one,
        weight.data_ptr<T>(), type, k, x.data_ptr<T>(), type, k, &zero, y.data_ptr<T>(), type, n,
        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, cublasGetStatusString(status));
    epilogue<<<m, 256, 0, at::cuda::getCurrentCUDAStream()>>>(y.data_ptr<T>(), bias.data_ptr<T>(),
                                                              n, scale);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  };
  x.dtype() == torch::kBFloat16 ? run(at::BFloat16(), CUDA_R_16BF) : run(0.f, CUDA_R_32F);
  return y;
}
"""
extension = load_inline(
    "linear_gelu",
    "torch::Tensor linear_gelu(torch::Tensor, torch::Tensor, torch::Tensor, double);",
    CUDA,
    functions=["linear_gelu"],
    extra_ldflags=["-lcublas"],
)


class Model(torch.nn.Linear):
    scale = 0.5

    def forward(self, x):
        return torch.nn.functional.gelu(super().forward(x)) * self.scale


class ModelNew(Model):
    def forward(self, x):
        return extension.linear_gelu(x, self.weight, self.bias, self.scale)


def get_init_inputs():
    return [1024, 4096]


def get_inputs():
    return [torch.randn(16384, 1024)]
