// torch's free functions and operators on tensors.
#pragma once

#include "tensor.cuh"

namespace vortex_python {
inline Object or_none(const std::optional<vortex_lean::Tensor>& tensor) {
  return tensor && tensor->defined() ? Object(*tensor) : Object();
}
}  // namespace vortex_python

namespace vortex_lean {

#define VORTEX_FUNCTION(what, ...) vortex_python::operation("torch." what, {__VA_ARGS__})
// The device is always named, since `torch.set_default_tensor_type` does not reach C++.
#define VORTEX_NEW(name, format, ...)                              \
  VORTEX_FUNCTION(name " dtype device memory_format", __VA_ARGS__, \
                  vortex_python::dtype_in(options), options.device(), format)
#define VORTEX_LIKE(name, ...)                                          \
  VORTEX_FUNCTION(name "_like dtype device memory_format", __VA_ARGS__, \
                  vortex_python::dtype_in(options), vortex_python::device_in(options), format)

inline Tensor empty(IntArrayRef sizes, TensorOptions options = {},
                    optional<MemoryFormat> format = nullopt) {
  return VORTEX_NEW("empty", format, sizes);
}
inline Tensor full(IntArrayRef sizes, const Scalar& value, TensorOptions options = {}) {
  return VORTEX_NEW("full", {}, sizes, value);
}
inline Tensor arange(const Scalar& end, TensorOptions options = {}) {
  return VORTEX_NEW("arange", {}, end);
}
inline Tensor arange(const Scalar& start, const Scalar& end, TensorOptions options = {}) {
  return VORTEX_NEW("arange", {}, start, end);
}
inline Tensor full_like(const Tensor& like, const Scalar& value, TensorOptions options = {},
                        optional<MemoryFormat> format = nullopt) {
  return VORTEX_LIKE("full", like, value);
}

#define VORTEX_EACH(name)                                             \
  inline Tensor name(IntArrayRef sizes, TensorOptions options = {}) { \
    return VORTEX_NEW(#name, {}, sizes);                              \
  }
VORTEX_EACH(zeros)
VORTEX_EACH(ones)
VORTEX_EACH(rand)
VORTEX_EACH(randn)
#undef VORTEX_EACH

#define VORTEX_EACH(function, name)                                      \
  inline Tensor function(const Tensor& like, TensorOptions options = {}, \
                         optional<MemoryFormat> format = nullopt) {      \
    return VORTEX_LIKE(name, like);                                      \
  }
VORTEX_EACH(empty_like, "empty")
VORTEX_EACH(zeros_like, "zeros")
VORTEX_EACH(ones_like, "ones")
VORTEX_EACH(rand_like, "rand")
VORTEX_EACH(randn_like, "randn")
#undef VORTEX_EACH

#define VORTEX_EACH(name) \
  inline Tensor name(const Tensor& tensor) { return tensor.name(); }
VORTEX_UNARY(VORTEX_EACH)
#undef VORTEX_EACH
#define VORTEX_EACH(name) \
  inline Tensor name(const Tensor& left, const Tensor& right) { return left.name(right); }
VORTEX_BINARY(VORTEX_EACH)
VORTEX_ARITHMETIC(VORTEX_EACH)
#undef VORTEX_EACH
#define VORTEX_EACH(name) \
  inline Tensor name(const Tensor& left, const Scalar& right) { return left.name(right); }
VORTEX_ARITHMETIC(VORTEX_EACH)
#undef VORTEX_EACH

#define VORTEX_EACH(sign, name)                                                \
  inline Tensor operator sign(const Tensor& left, const Tensor& right) {       \
    return left.name(right);                                                   \
  }                                                                            \
  inline Tensor operator sign(const Tensor& left, const Scalar& right) {       \
    return left.name(right);                                                   \
  }                                                                            \
  inline Tensor& operator sign## = (const Tensor& left, const Tensor& right) { \
    return left.name##_(right);                                                \
  }                                                                            \
  inline Tensor& operator sign## = (const Tensor& left, const Scalar& right) { \
    return left.name##_(right);                                                \
  }
VORTEX_EACH(+, add)
VORTEX_EACH(-, sub)
VORTEX_EACH(*, mul)
VORTEX_EACH(/, div)
#undef VORTEX_EACH
inline Tensor operator+(const Scalar& left, const Tensor& right) { return right + left; }
inline Tensor operator*(const Scalar& left, const Tensor& right) { return right * left; }
// Unlike Python's, these two keep the tensor's dtype.
inline Tensor operator-(const Scalar& left, const Tensor& right) {
  return empty_like(right).fill_(left).sub_(right);
}
inline Tensor operator/(const Scalar& left, const Tensor& right) {
  return empty_like(right).fill_(left).div_(right);
}

inline Tensor clamp(const Tensor& tensor, const optional<Scalar>& low,
                    const optional<Scalar>& high = nullopt) {
  return tensor.clamp(low, high);
}
inline Tensor sum(const Tensor& tensor, OptionalIntArrayRef axes, bool keep = false) {
  return tensor.sum(axes, keep);
}
inline Tensor mean(const Tensor& tensor, OptionalIntArrayRef axes, bool keep = false) {
  return tensor.mean(axes, keep);
}
inline std::tuple<Tensor, Tensor> max(const Tensor& tensor, int64_t axis, bool keep = false) {
  return tensor.max(axis, keep);
}
inline std::tuple<Tensor, Tensor> min(const Tensor& tensor, int64_t axis, bool keep = false) {
  return tensor.min(axis, keep);
}
inline Tensor softmax(const Tensor& tensor, int64_t axis) { return tensor.softmax(axis); }
inline Tensor cumsum(const Tensor& tensor, int64_t axis) { return tensor.cumsum(axis); }
inline Tensor flip(const Tensor& tensor, IntArrayRef axes) { return tensor.flip(axes); }
inline Tensor cat(TensorList tensors, int64_t axis = 0) {
  return VORTEX_FUNCTION("cat", tensors, axis);
}
inline Tensor stack(TensorList tensors, int64_t axis = 0) {
  return VORTEX_FUNCTION("stack", tensors, axis);
}
inline Tensor addmm(const Tensor& added, const Tensor& left, const Tensor& right) {
  return VORTEX_FUNCTION("addmm", added, left, right);
}
inline Tensor linear(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias = {}) {
  return vortex_python::operation("torch_nn.linear", {input, weight, vortex_python::or_none(bias)});
}

#define VORTEX_EACH(name)                                                                          \
  inline Tensor name(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias = {}, \
                     IntArrayRef stride = 1, IntArrayRef padding = 0, IntArrayRef dilation = 1,    \
                     int64_t groups = 1) {                                                         \
    return VORTEX_FUNCTION(#name, input, weight, vortex_python::or_none(bias), stride, padding,    \
                           dilation, groups);                                                      \
  }
VORTEX_EACH(conv1d)
VORTEX_EACH(conv2d)
VORTEX_EACH(conv3d)
#undef VORTEX_EACH

inline optional<Device> device_of(const Tensor& tensor) {
  return tensor.defined() ? optional(tensor.device()) : nullopt;
}

struct Context {
  bool deterministicAlgorithms() const {
    return vortex_python::call("torch_c._get_deterministic_algorithms", {}).truth();
  }
};
inline Context& globalContext() {
  static Context context;
  return context;
}

class OptionalDeviceGuard {
 public:
  explicit OptionalDeviceGuard(optional<Device> device = nullopt) {
    if (!device || !device->is_cuda() || !device->has_index()) return;
    const int64_t index = device->index();
    before_ = vortex_python::call("torch_c._cuda_exchangeDevice", {index}).integer();
  }
  OptionalDeviceGuard(const OptionalDeviceGuard&) = delete;
  ~OptionalDeviceGuard() {
    try {
      if (before_ >= 0) vortex_python::call("torch_c._cuda_maybeExchangeDevice", {before_});
    } catch (const Error&) {  // The next CUDA call reports what went wrong.
    }
  }

 private:
  int64_t before_ = -1;
};

struct DeviceGuard : private OptionalDeviceGuard {
  explicit DeviceGuard(Device device) : OptionalDeviceGuard(device) {}
};

#undef VORTEX_FUNCTION
#undef VORTEX_NEW
#undef VORTEX_LIKE

}  // namespace vortex_lean
