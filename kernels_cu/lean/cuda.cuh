// at::cuda and c10::cuda: streams, device guards and error checks, all on torch's own state.
#pragma once

#include <cuda_runtime_api.h>

#include "torch.cuh"

#define C10_CUDA_CHECK(status)           \
  do {                                   \
    ::vortex_python::check_cuda(status); \
  } while (false)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

struct cublasContext;

namespace vortex_python {

void* current_stream(int device);

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that torch's next check does not report it again.
  fail("AcceleratorError", Text() << "CUDA error: " << cudaGetErrorString(status));
}

}  // namespace vortex_python

namespace vortex_lean::cuda {

inline DeviceIndex current_device() {
  return vortex_python::call("torch_c._cuda_getDevice", {}).integer();
}

struct OptionalCUDAGuard : private OptionalDeviceGuard {
  explicit OptionalCUDAGuard(optional<DeviceIndex> index = nullopt)
      : OptionalDeviceGuard(Device(kCUDA, index.value_or(-1))) {}
  explicit OptionalCUDAGuard(optional<Device> device) : OptionalDeviceGuard(device) {
    TORCH_CHECK(!device || device->is_cuda(),
                "CUDAGuardImpl initialized with non-CUDA DeviceType: ", device->type());
  }
};

struct CUDAGuard : private OptionalCUDAGuard {
  explicit CUDAGuard(DeviceIndex index) : OptionalCUDAGuard(optional(index)) {}
  explicit CUDAGuard(Device device) : OptionalCUDAGuard(optional(device)) {}
};

class CUDAStream {
 public:
  CUDAStream(cudaStream_t stream, DeviceIndex device) : stream_(stream), device_(device) {}
  operator cudaStream_t() const { return stream_; }
  cudaStream_t stream() const { return stream_; }
  DeviceIndex device_index() const { return device_; }
  void synchronize() const {
    const CUDAGuard guard(device_);
    C10_CUDA_CHECK(cudaStreamSynchronize(stream_));
  }

 private:
  cudaStream_t stream_;
  DeviceIndex device_;
};

inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) {
  return {nullptr, device == -1 ? current_device() : device};
}

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) {
  device = device == -1 ? current_device() : device;
  return {static_cast<cudaStream_t>(vortex_python::current_stream(device)), device};
}

inline cublasContext* getCurrentCUDABlasHandle() {
  const int64_t handle = vortex_python::call("torch_c._cuda_getCurrentBlasHandle", {}).integer();
  return reinterpret_cast<cublasContext*>(handle);
}

inline cudaDeviceProp* getCurrentDeviceProperties() {
  static cudaDeviceProp known[INT8_MAX];
  const DeviceIndex device = current_device();
  if (!known[device].major) C10_CUDA_CHECK(cudaGetDeviceProperties(&known[device], device));
  return &known[device];
}

}  // namespace vortex_lean::cuda
