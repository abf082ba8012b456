// Defines what tensor.cuh declares. Nothing is kept between reads, since Python may resize a
// tensor.
#pragma once

#include "errors.cuh"

namespace vortex_python {

const vortex_dlpack::Exchange& exchange() {
  static const void* const table = PyLong_AsVoidPtr(given().exchange);
  return *static_cast<const vortex_dlpack::Exchange*>(table);
}

[[noreturn]] void refuse(PyObject* tensor) {
  PyErr_Clear();
  throw vortex_lean::Error(call("runtime.refusal", {Object::borrowed(tensor)}));
}

vortex_dlpack::Tensor viewed(const Object& tensor) {
  static const int64_t nothing = 0;
  vortex_dlpack::Tensor view = {nullptr, 0, 0, 1, 0, 0, 0, &nothing, &nothing};  // if undefined
  if (tensor.get() && exchange().view(tensor.get(), &view) != 0) refuse(tensor.get());
  return view;
}

int64_t wrapped(int64_t axis, int64_t rank) {
  TORCH_CHECK_INDEX(rank > 0, "Dimension specified as ", axis, " but tensor has no dimensions");
  TORCH_CHECK_INDEX(-rank <= axis && axis < rank,
                    "Dimension out of range (expected to be in range of [", -rank, ", ", rank - 1,
                    "], but got ", axis, ")");
  return axis < 0 ? axis + rank : axis;
}

vortex_lean::Tensor operation(const char* what, Arguments arguments) {
  return vortex_lean::Tensor::from_python(call(what, arguments));
}

void* current_stream(int device) {
  void* stream;
  if (exchange().current_stream(vortex_dlpack::kCuda, device, &stream) != 0) throw_pythons_error();
  return stream;
}

}  // namespace vortex_python

namespace vortex_lean {

Tensor Tensor::from_python(Object object) {
  Tensor tensor;
  tensor.object_ = static_cast<Object&&>(object);
  return tensor;
}

int64_t Tensor::dim() const { return viewed(object_).rank; }

int64_t Tensor::numel() const {
  const auto view = viewed(object_);
  int64_t count = 1;
  for (int axis = 0; axis < view.rank; ++axis) count *= view.size[axis];
  return count;
}

int64_t Tensor::size(int64_t axis) const {
  const auto view = viewed(object_);
  return view.size[vortex_python::wrapped(axis, view.rank)];
}

int64_t Tensor::stride(int64_t axis) const {
  const IntArrayRef all = strides();
  return all[vortex_python::wrapped(axis, all.size())];
}

IntArrayRef Tensor::sizes() const {
  const auto view = viewed(object_);
  return IntArrayRef(view.size, view.rank);
}

IntArrayRef Tensor::strides() const {
  TORCH_CHECK(defined(), "strides() called on an undefined Tensor");
  const auto view = viewed(object_);
  return IntArrayRef(view.stride, view.rank);
}

bool Tensor::is_contiguous(MemoryFormat format) const {
  if (format != MemoryFormat::Contiguous)
    return defined() &&
           vortex_python::call("Tensor.is_contiguous memory_format", {*this, format}).truth();
  const auto view = viewed(object_);
  bool packed = true;
  int64_t elements = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    packed &= view.size[axis] == 1 || view.stride[axis] == elements;
    elements *= view.size[axis];
  }
  return packed || elements == 0;
}

// Channels are last if the axes lie ever farther apart in that order. A tie goes to Contiguous.
MemoryFormat Tensor::suggest_memory_format() const {
  const auto view = viewed(object_);
  if ((view.rank != 4 && view.rank != 5) || !view.stride[1] || !numel())
    return MemoryFormat::Contiguous;
  int64_t extent = view.stride[1] * view.size[1];
  for (int axis = view.rank - 1; axis > 1; --axis) {
    if (view.stride[axis] < extent) return MemoryFormat::Contiguous;
    extent = view.stride[axis] * view.size[axis];
  }
  if (view.stride[0] < extent || extent == view.stride[1]) return MemoryFormat::Contiguous;
  return view.rank == 4 ? MemoryFormat::ChannelsLast : MemoryFormat::ChannelsLast3d;
}

ScalarType Tensor::scalar_type() const {
  if (!defined()) return ScalarType::Undefined;
  const auto view = viewed(object_);
  for (const auto& known : vortex_python::known_dtypes)
    if (known.code == view.dtype_code && known.bits == view.dtype_bits) return known.type;
  vortex_python::refuse(object_.get());
}

DeprecatedTypeProperties Tensor::type() const {
  const auto is = [&](const char* what) { return defined() && ask(what).truth(); };
  TORCH_CHECK(!is("Tensor.is_neg"), "Unrecognized tensor type ID: Negative");
  TORCH_CHECK(!is("Tensor.is_conj"), "Unrecognized tensor type ID: Conjugate");
  return {is_cuda() ? kCUDA : kCPU, scalar_type()};
}

DeviceType DeprecatedTypeProperties::device_type() const {
  TORCH_CHECK(type_ != ScalarType::Undefined, "Undefined backend is not a valid device type");
  return device_;
}

Device Tensor::device() const {
  TORCH_CHECK(defined(), "tensor does not have a device");
  const auto view = viewed(object_);
  return view.device_type == vortex_dlpack::kCuda ? Device(kCUDA, view.device) : Device(kCPU);
}

void* Tensor::data_ptr() const {
  TORCH_CHECK(defined(), "Cannot access data pointer of Tensor that doesn't have storage");
  return reinterpret_cast<void*>(viewed(object_).address());
}

void* Tensor::data_of(ScalarType type) const {
  TORCH_CHECK(scalar_type() == type, "expected scalar type ", type, " but found ", scalar_type());
  void* const address = data_ptr();
  return address ? address : reinterpret_cast<void*>(ask("runtime.address_of_empty").integer());
}

Scalar Tensor::item() const {
  Scalar value;
  value.number_ = ask("Tensor.item");
  return value;
}

#define VORTEX_EACH(name)                                                          \
  std::tuple<Tensor, Tensor> Tensor::name(int64_t axis, bool keep) const {         \
    const Object pair = vortex_python::call("Tensor." #name, {*this, axis, keep}); \
    return {from_python(pair.item(0)), from_python(pair.item(1))};                 \
  }
VORTEX_EACH(max)
VORTEX_EACH(min)
#undef VORTEX_EACH

}  // namespace vortex_lean
