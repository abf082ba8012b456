// The small values that describe tensors: lists of sizes, dtypes, devices and options.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>
#include <vector>

namespace vortex_lean {

using std::nullopt;
using std::optional;

// Points into memory that something else owns.
template <typename Item>
class ArrayRef {
 public:
  constexpr ArrayRef() = default;
  constexpr ArrayRef(const Item& only) : data_(&only), size_(1) {}
  constexpr ArrayRef(const Item* data, size_t size) : data_(data), size_(size) {}
  constexpr ArrayRef(const Item* begin, const Item* end) : data_(begin), size_(end - begin) {}
  constexpr ArrayRef(const std::initializer_list<Item>& items)
      : ArrayRef(items.begin(), items.size()) {}
  ArrayRef(const std::vector<Item>& items) : ArrayRef(items.data(), items.size()) {}
  template <size_t kCount>
  constexpr ArrayRef(const Item (&items)[kCount]) : data_(items), size_(kCount) {}

  constexpr const Item* data() const { return data_; }
  constexpr const Item* begin() const { return data_; }
  constexpr const Item* end() const { return data_ + size_; }
  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const Item& operator[](size_t at) const { return data_[at]; }
  std::vector<Item> vec() const { return {begin(), end()}; }
  const Item& front() const { return checked(0, "front"); }
  const Item& back() const { return checked(size_ - 1, "back"); }

  bool equals(ArrayRef other) const {
    bool same = size_ == other.size_;
    for (size_t at = 0; same && at < size_; ++at) same = data_[at] == other.data_[at];
    return same;
  }
  friend bool operator==(ArrayRef left, ArrayRef right) { return left.equals(right); }
  friend bool operator!=(ArrayRef left, ArrayRef right) { return !left.equals(right); }

 private:
  const Item& checked(size_t at, const char* end) const;  // in checks.cuh

  const Item* data_ = nullptr;
  size_t size_ = 0;
};
using IntArrayRef = ArrayRef<int64_t>;

struct OptionalIntArrayRef {
  OptionalIntArrayRef() = default;
  OptionalIntArrayRef(std::nullopt_t) {}
  OptionalIntArrayRef(const int64_t& only) : items(only) {}
  OptionalIntArrayRef(const std::initializer_list<int64_t>& items) : items(IntArrayRef(items)) {}
  OptionalIntArrayRef(const std::vector<int64_t>& items) : items(items) {}
  OptionalIntArrayRef(IntArrayRef items) : items(items) {}
  optional<IntArrayRef> items;
};

// Each dtype: its name and number in C++, its name in Python, DLPack's code and bits, and the C++
// type as torch prints it.
#define VORTEX_DTYPES(_)                                           \
  _(Byte, 0, uint8, 1, 8, "unsigned char")                         \
  _(Char, 1, int8, 0, 8, "signed char")                            \
  _(Short, 2, int16, 0, 16, "short int")                           \
  _(Int, 3, int32, 0, 32, "int")                                   \
  _(Long, 4, int64, 0, 64, "long int")                             \
  _(Half, 5, float16, 2, 16, "c10::Half")                          \
  _(Float, 6, float32, 2, 32, "float")                             \
  _(Double, 7, float64, 2, 64, "double")                           \
  _(ComplexHalf, 8, complex32, 5, 32, "c10::complex<c10::Half>")   \
  _(ComplexFloat, 9, complex64, 5, 64, "c10::complex<float>")      \
  _(ComplexDouble, 10, complex128, 5, 128, "c10::complex<double>") \
  _(Bool, 11, bool, 6, 8, "bool")                                  \
  _(BFloat16, 15, bfloat16, 4, 16, "c10::BFloat16")                \
  _(Float8_e5m2, 23, float8_e5m2, 12, 8, "c10::Float8_e5m2")       \
  _(Float8_e4m3fn, 24, float8_e4m3fn, 10, 8, "c10::Float8_e4m3fn") \
  _(UInt16, 27, uint16, 1, 16, "short unsigned int")               \
  _(UInt32, 28, uint32, 1, 32, "unsigned int")                     \
  _(UInt64, 29, uint64, 1, 64, "long unsigned int")

#define VORTEX_MEMBER(name, number, ...) name = number,
enum class ScalarType : int8_t { VORTEX_DTYPES(VORTEX_MEMBER) Undefined = 46 };
#undef VORTEX_MEMBER
using Dtype = ScalarType;

constexpr Dtype kByte = Dtype::Byte, kUInt8 = kByte, kU8 = kByte;
constexpr Dtype kChar = Dtype::Char, kInt8 = kChar, kI8 = kChar;
constexpr Dtype kShort = Dtype::Short, kInt16 = kShort, kI16 = kShort;
constexpr Dtype kInt = Dtype::Int, kInt32 = kInt, kI32 = kInt;
constexpr Dtype kLong = Dtype::Long, kInt64 = kLong, kI64 = kLong;
constexpr Dtype kHalf = Dtype::Half, kFloat16 = kHalf, kF16 = kHalf;
constexpr Dtype kFloat = Dtype::Float, kFloat32 = kFloat, kF32 = kFloat;
constexpr Dtype kDouble = Dtype::Double, kFloat64 = kDouble, kF64 = kDouble;
constexpr Dtype kComplexFloat = Dtype::ComplexFloat, kComplexDouble = Dtype::ComplexDouble;
constexpr Dtype kBool = Dtype::Bool, kBFloat16 = Dtype::BFloat16;
constexpr Dtype kFloat8_e5m2 = Dtype::Float8_e5m2, kFloat8_e4m3fn = Dtype::Float8_e4m3fn;
constexpr Dtype kUInt16 = Dtype::UInt16, kUInt32 = Dtype::UInt32, kUInt64 = Dtype::UInt64;

const char* toString(ScalarType type);
size_t elementSize(ScalarType type);

struct Half;  // These two are in half.cuh.
struct BFloat16;

// The type that sums of an element are kept in.
template <typename Element, bool kIsCuda>
using acc_type = std::conditional_t<
    std::is_integral_v<Element>, std::conditional_t<std::is_same_v<Element, bool>, bool, int64_t>,
    std::conditional_t<sizeof(Element) == 8 || (sizeof(Element) == 4 && !kIsCuda), double, float>>;

// The dtypes whose elements have a C++ type here.
// clang-format off
#define VORTEX_ELEMENTS(_)                                                            \
  _(Byte, uint8_t) _(Char, int8_t) _(Short, int16_t) _(Int, int32_t) _(Long, int64_t) \
  _(Half, Half) _(Float, float) _(Double, double) _(Bool, bool) _(BFloat16, BFloat16) \
  _(UInt16, uint16_t) _(UInt32, uint32_t) _(UInt64, uint64_t)
// clang-format on

template <typename Element>
struct CppTypeToScalarType;
template <ScalarType>
struct ElementOf;
#define VORTEX_PAIR(name, Element)                        \
  template <>                                             \
  struct CppTypeToScalarType<Element> {                   \
    static constexpr ScalarType value = ScalarType::name; \
  };                                                      \
  template <>                                             \
  struct ElementOf<ScalarType::name> {                    \
    using Type = Element;                                 \
  };
VORTEX_ELEMENTS(VORTEX_PAIR)
#undef VORTEX_PAIR
#undef VORTEX_ELEMENTS

// What `dtype()` returns. It compares with a ScalarType, but prints as a C++ type.
class TypeMeta {
 public:
  explicit TypeMeta(ScalarType type) : type_(type) {}
  ScalarType toScalarType() const { return type_; }
  size_t itemsize() const { return type_ == ScalarType::Undefined ? 0 : elementSize(type_); }

  friend bool operator==(TypeMeta left, TypeMeta right) { return left.type_ == right.type_; }
  friend bool operator!=(TypeMeta left, TypeMeta right) { return left.type_ != right.type_; }
  friend bool operator==(TypeMeta left, ScalarType right) { return left.type_ == right; }
  friend bool operator!=(TypeMeta left, ScalarType right) { return left.type_ != right; }
  friend bool operator==(ScalarType left, TypeMeta right) { return left == right.type_; }
  friend bool operator!=(ScalarType left, TypeMeta right) { return left != right.type_; }

 private:
  ScalarType type_;
};

enum class DeviceType : int8_t { CPU, CUDA };
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
using DeviceIndex = int8_t;

class Device {
 public:
  Device(DeviceType type, DeviceIndex index = -1) : type_(type), index_(index) {}
  DeviceType type() const { return type_; }
  DeviceIndex index() const { return index_; }
  bool has_index() const { return index_ != -1; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_cpu() const { return type_ == kCPU; }
  bool operator==(const Device& other) const {
    return type_ == other.type_ && index_ == other.index_;
  }
  bool operator!=(const Device& other) const { return !(*this == other); }

 private:
  DeviceType type_;
  DeviceIndex index_;
};

enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };

class TensorOptions {
 public:
  TensorOptions() = default;
  TensorOptions(Device device) : device_(device), has_device_(true) {}
  TensorOptions(DeviceType type) : TensorOptions(Device(type)) {}
  TensorOptions(ScalarType type) : dtype_(type) {}
  TensorOptions(TypeMeta type) : dtype_(type.toScalarType()) {}

  [[nodiscard]] TensorOptions device(Device device) const {
    TensorOptions changed = *this;
    changed.device_ = device;
    changed.has_device_ = true;
    return changed;
  }
  [[nodiscard]] TensorOptions device(DeviceType type, DeviceIndex index) const {
    return device(Device(type, index));
  }
  [[nodiscard]] TensorOptions dtype(ScalarType type) const {
    TensorOptions changed = *this;
    changed.dtype_ = type;
    return changed;
  }
  [[nodiscard]] TensorOptions dtype(TypeMeta type) const { return dtype(type.toScalarType()); }

  Device device() const { return device_; }
  TypeMeta dtype() const;                            // torch's default, if it has none
  [[nodiscard]] TensorOptions with_layout() const {  // As a tensor's own options are.
    TensorOptions changed = *this;
    changed.has_layout_ = true;
    return changed;
  }
  bool has_layout() const { return has_layout_; }
  bool has_device() const { return has_device_; }
  bool has_dtype() const { return dtype_.has_value(); }

 private:
  Device device_ = kCPU;
  bool has_device_ = false, has_layout_ = false;
  optional<ScalarType> dtype_;
};

// What `Tensor::type()` returns.
class DeprecatedTypeProperties {
 public:
  DeprecatedTypeProperties(DeviceType device, ScalarType type) : device_(device), type_(type) {}
  DeviceType device_type() const;
  bool is_cuda() const { return device_type() == kCUDA; }
  ScalarType scalarType() const { return type_; }
  operator TensorOptions() const { return TensorOptions(device_type()).dtype(type_); }
  bool operator==(const DeprecatedTypeProperties& other) const {
    return device_ == other.device_ && type_ == other.type_;
  }
  bool operator!=(const DeprecatedTypeProperties& other) const { return !(*this == other); }

 private:
  DeviceType device_;
  ScalarType type_;
};

inline TensorOptions dtype(ScalarType type) { return type; }
inline TensorOptions dtype(TypeMeta type) { return type; }
inline TensorOptions device(Device device) { return device; }

}  // namespace vortex_lean
