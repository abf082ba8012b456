// A torch::Tensor that holds the Python tensor. It reads sizes and addresses through DLPack, and
// hands every operation to torch itself. The overloads are ATen's, so that a call picks the same.
#pragma once

#include <tuple>
#include <type_traits>

#include "accessor.cuh"
#include "checks.cuh"

namespace vortex_python {
vortex_lean::Tensor operation(const char* what, Arguments arguments);  // `call`, for a tensor
Object dtype_in(const vortex_lean::TensorOptions& options);  // These give None for what is not set.
Object device_in(const vortex_lean::TensorOptions& options);
}  // namespace vortex_python

namespace vortex_lean {

class Scalar {
 public:
  Scalar() : Scalar(0) {}
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Scalar(Number value) {
    using Whole = std::conditional_t<std::is_signed_v<Number>, int64_t, uint64_t>;
    using Wide = std::conditional_t<std::is_integral_v<Number>, Whole, double>;
    number_ = std::conditional_t<std::is_same_v<Number, bool>, bool, Wide>(value);
  }

  // Throws, as torch does, for a value that the type cannot hold.
  template <typename Number>
  Number to() const {
    static_assert(std::is_arithmetic_v<Number> && !std::is_same_v<Number, uint64_t>);
    const vortex_python::Object value =
        vortex_python::call("runtime.converted", {number_, CppTypeToScalarType<Number>::value});
    return std::is_floating_point_v<Number> ? Number(value.real()) : Number(value.integer());
  }
  double toDouble() const { return to<double>(); }
  float toFloat() const { return to<float>(); }
  int toInt() const { return to<int>(); }
  int64_t toLong() const { return to<int64_t>(); }
  bool toBool() const { return to<bool>(); }

 private:
  friend class Tensor;
  friend class vortex_python::Object;
  vortex_python::Object number_;
};

// Each of these is a method and a function.
// clang-format off
#define VORTEX_UNARY(_)                                                                   \
  _(abs) _(cos) _(detach) _(erf) _(exp) _(log) _(max) _(mean) _(min) _(neg) _(reciprocal) \
  _(relu) _(rsqrt) _(sigmoid) _(sin) _(sqrt) _(square) _(squeeze) _(sum) _(t) _(tanh)
// clang-format on
#define VORTEX_BINARY(_) _(bmm) _(matmul) _(max) _(maximum) _(min) _(minimum) _(mm)
#define VORTEX_ARITHMETIC(_) _(add) _(sub) _(mul) _(div) _(pow)

class Tensor {
  using Object = vortex_python::Object;
  using Format = optional<MemoryFormat>;

 public:
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  // Not for a temporary, where torch's `x[0] = y` copies the values.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;

  static Tensor from_python(Object object);

  bool defined() const { return object_.get(); }
  int64_t dim() const;
  int64_t ndimension() const { return dim(); }
  int64_t numel() const;
  int64_t size(int64_t axis) const;
  int64_t stride(int64_t axis) const;
  IntArrayRef sizes() const;
  IntArrayRef strides() const;
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  ScalarType scalar_type() const;
  TypeMeta dtype() const { return TypeMeta(scalar_type()); }
  int64_t element_size() const { return elementSize(scalar_type()); }
  size_t nbytes() const { return numel() * element_size(); }
  Device device() const;
  DeviceIndex get_device() const { return device().index(); }
  bool is_cuda() const { return defined() && device().is_cuda(); }
  bool is_cpu() const { return defined() && device().is_cpu(); }
  TensorOptions options() const {
    return TensorOptions(device()).dtype(scalar_type()).with_layout();
  }
  DeprecatedTypeProperties type() const;
  bool is_non_overlapping_and_dense() const {
    return !defined() || ask("torch_ops.is_non_overlapping_and_dense.default").truth();
  }
  MemoryFormat suggest_memory_format() const;
  bool is_floating_point() const { return defined() && ask("Tensor.is_floating_point").truth(); }
  bool requires_grad() const { return defined() && ask("Tensor.requires_grad.__get__").truth(); }
  int64_t storage_offset() const { return defined() ? ask("Tensor.storage_offset").integer() : 0; }

  void* data_ptr() const;
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return data_ptr(); }
  template <typename Element>
  Element* data_ptr() const {
    return static_cast<Element*>(data_of(CppTypeToScalarType<Element>::value));
  }
  template <typename Element>
  Element* data() const {
    return data_ptr<Element>();
  }
  template <typename Element>
  Element* mutable_data_ptr() const {
    return data_ptr<Element>();
  }
  template <typename Element>
  const Element* const_data_ptr() const {
    return data_ptr<std::remove_const_t<Element>>();
  }

  template <typename Element, size_t kRank>
  TensorAccessor<Element, kRank> accessor() const& {
    return accessed<TensorAccessor<Element, kRank>, Element>(kRank);
  }
  template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits>
  PackedTensorAccessor32<Element, kRank, Traits> packed_accessor32() const& {
    TORCH_CHECK(numel() <= INT32_MAX,
                "numel needs to be smaller than int32_t max; otherwise, please use "
                "packed_accessor64");
    return accessed<PackedTensorAccessor32<Element, kRank, Traits>, Element>(kRank);
  }
  template <typename Element, size_t kRank, template <typename> class Traits = DefaultPtrTraits>
  PackedTensorAccessor64<Element, kRank, Traits> packed_accessor64() const& {
    return accessed<PackedTensorAccessor64<Element, kRank, Traits>, Element>(kRank);
  }

  Scalar item() const;
  template <typename Number>
  Number item() const {
    return item().to<Number>();
  }

#define VORTEX_METHOD(what, ...) vortex_python::operation("Tensor." what, {*this, ##__VA_ARGS__})
#define VORTEX_IN_PLACE(what, ...) (VORTEX_METHOD(what, ##__VA_ARGS__), const_cast<Tensor&>(*this))

  // Copies and conversions.
  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const {
    return is_contiguous(format) ? *this : VORTEX_METHOD("contiguous memory_format", format);
  }
  Tensor clone(Format format = nullopt) const {
    return VORTEX_METHOD("clone memory_format", format);
  }
  Tensor to(TensorOptions options = {}, bool non_blocking = false, bool copy = false,
            Format format = nullopt) const {
    return VORTEX_METHOD("to device dtype non_blocking copy memory_format",
                         vortex_python::device_in(options), vortex_python::dtype_in(options),
                         non_blocking, copy, format);
  }
  Tensor to(Device device, ScalarType type, bool non_blocking = false, bool copy = false) const {
    return to(TensorOptions(device).dtype(type), non_blocking, copy);
  }
  Tensor to(const Tensor& like, bool non_blocking = false, bool copy = false) const {
    return to(like.options(), non_blocking, copy);
  }
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor type_as(const Tensor& like) const { return to(like); }
  Tensor cpu() const { return to(kCPU); }
  Tensor cuda() const { return to(kCUDA); }
  Tensor repeat(IntArrayRef times) const { return VORTEX_METHOD("repeat", times); }
  Tensor new_empty(IntArrayRef sizes, TensorOptions options = {}) const {
    return VORTEX_METHOD("new_empty dtype device", sizes, vortex_python::dtype_in(options),
                         vortex_python::device_in(options));
  }
  Tensor new_zeros(IntArrayRef sizes, TensorOptions options = {}) const {
    return VORTEX_METHOD("new_zeros dtype device", sizes, vortex_python::dtype_in(options),
                         vortex_python::device_in(options));
  }

  // Views.
  Tensor view(IntArrayRef sizes) const { return VORTEX_METHOD("view", sizes); }
  Tensor view(ScalarType type) const { return VORTEX_METHOD("view", type); }
  Tensor view_as(const Tensor& like) const { return view(like.sizes()); }
  Tensor reshape(IntArrayRef sizes) const { return VORTEX_METHOD("reshape", sizes); }
  Tensor reshape_as(const Tensor& like) const { return reshape(like.sizes()); }
  Tensor expand(IntArrayRef sizes) const { return VORTEX_METHOD("expand", sizes); }
  Tensor expand_as(const Tensor& like) const { return expand(like.sizes()); }
  Tensor permute(IntArrayRef axes) const { return VORTEX_METHOD("permute", axes); }
  Tensor transpose(int64_t one, int64_t other) const {
    return VORTEX_METHOD("transpose", one, other);
  }
  Tensor flatten(int64_t first = 0, int64_t last = -1) const {
    return dim() == 1 && first == 0 && last == -1 ? *this : VORTEX_METHOD("flatten", first, last);
  }
  Tensor squeeze(int64_t axis) const { return VORTEX_METHOD("squeeze", axis); }
  Tensor squeeze(IntArrayRef axes) const { return VORTEX_METHOD("squeeze", axes); }
  Tensor unsqueeze(int64_t axis) const { return VORTEX_METHOD("unsqueeze", axis); }
  Tensor select(int64_t axis, int64_t at) const { return VORTEX_METHOD("select", axis, at); }
  Tensor operator[](int64_t at) const { return select(0, at); }
  Tensor narrow(int64_t axis, int64_t start, int64_t length) const {
    return VORTEX_METHOD("narrow", axis, start, length);
  }
  Tensor slice(int64_t axis = 0, optional<int64_t> start = nullopt, optional<int64_t> end = nullopt,
               int64_t step = 1) const {
    return vortex_python::operation("torch_ops.slice.Tensor", {*this, axis, start, end, step});
  }

  // Writes.
  Tensor& zero_() const { return VORTEX_IN_PLACE("zero_"); }
  Tensor& fill_(const Scalar& value) const { return VORTEX_IN_PLACE("fill_", value); }
  Tensor& copy_(const Tensor& source, bool non_blocking = false) const {
    return VORTEX_IN_PLACE("copy_", source, non_blocking);
  }
  Tensor& relu_() const { return VORTEX_IN_PLACE("relu_"); }

  // Arithmetic.
#define VORTEX_EACH(name) \
  Tensor name() const { return VORTEX_METHOD(#name); }
  VORTEX_UNARY(VORTEX_EACH)
#undef VORTEX_EACH
#define VORTEX_EACH(name) \
  Tensor name(const Tensor& other) const { return VORTEX_METHOD(#name, other); }
  VORTEX_BINARY(VORTEX_EACH)
#undef VORTEX_EACH
#define VORTEX_EACH(name)                                                                  \
  Tensor name(const Tensor& other) const { return VORTEX_METHOD(#name, other); }           \
  Tensor name(const Scalar& other) const { return VORTEX_METHOD(#name, other); }           \
  Tensor& name##_(const Tensor& other) const { return VORTEX_IN_PLACE(#name "_", other); } \
  Tensor& name##_(const Scalar& other) const { return VORTEX_IN_PLACE(#name "_", other); }
  VORTEX_ARITHMETIC(VORTEX_EACH)
#undef VORTEX_EACH
  Tensor operator-() const { return neg(); }
  Tensor clamp(const optional<Scalar>& low, const optional<Scalar>& high = nullopt) const {
    return VORTEX_METHOD("clamp", low, high);
  }
  Tensor clamp_min(const Scalar& low) const { return VORTEX_METHOD("clamp_min", low); }
  Tensor clamp_max(const Scalar& high) const { return VORTEX_METHOD("clamp_max", high); }

  // Along axes.
  Tensor sum(OptionalIntArrayRef axes, bool keep = false, optional<Dtype> type = nullopt) const {
    return VORTEX_METHOD("sum dtype", axes.items, keep, type);
  }
  Tensor mean(OptionalIntArrayRef axes, bool keep = false, optional<Dtype> type = nullopt) const {
    return VORTEX_METHOD("mean dtype", axes.items, keep, type);
  }
  Tensor softmax(int64_t axis) const { return VORTEX_METHOD("softmax", axis); }
  Tensor cumsum(int64_t axis) const { return VORTEX_METHOD("cumsum", axis); }
  Tensor flip(IntArrayRef axes) const { return VORTEX_METHOD("flip", axes); }
  std::tuple<Tensor, Tensor> max(int64_t axis, bool keep = false) const;
  std::tuple<Tensor, Tensor> min(int64_t axis, bool keep = false) const;

#undef VORTEX_METHOD
#undef VORTEX_IN_PLACE

 private:
  friend class vortex_python::Object;

  Object ask(const char* what) const { return vortex_python::call(what, {*this}); }
  void* data_of(ScalarType type) const;
  template <typename Accessor, typename Element>
  Accessor accessed(int64_t rank) const {
    TORCH_CHECK(dim() == rank, "TensorAccessor expected ", rank, " dims but tensor has ", dim());
    return {data_ptr<std::remove_const_t<Element>>(), sizes().data(), strides().data()};
  }

  Object object_;
};

using TensorList = ArrayRef<Tensor>;

}  // namespace vortex_lean
