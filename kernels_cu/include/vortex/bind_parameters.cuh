// How each type of parameter is described to Python, and read from a call's words. Part of
// bind.cuh.
#pragma once

#include <vector_types.h>

#include <cstring>
#include <type_traits>

#include <vortex/dense.cuh>
#include <vortex/view.cuh>

// Declared here because their headers take longer to compile than a small kernel does.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace vortex::bind {

enum Kind { kUnsupported, kScalar, kPointer, kView, kOptionalView, kDense, kVector, kStruct };

struct Description {
  const char* dtype;  // torch's name for it, or null for any
  int kind;
  int element_bytes;  // 0 for any. For a vector or a struct, all of its bytes.
  int rank;
  int writable;
  int lanes;      // A vector type has several, and any other 1.
  int alignment;  // A pointer to a vector type has one, and any other 1.
};

template <typename Type>
constexpr const char* dtype_name() {
  if constexpr (std::is_same_v<Type, bool>) {
    return "bool";
  } else if constexpr (std::is_integral_v<Type>) {
    if (sizeof(Type) > 8) return nullptr;
    constexpr const char* kNames[2][4] = {{"uint8", "uint16", "uint32", "uint64"},
                                          {"int8", "int16", "int32", "int64"}};
    return kNames[std::is_signed_v<Type>][sizeof(Type) >= 8 ? 3 : sizeof(Type) / 2];
  } else {
    return std::is_same_v<Type, float>           ? "float32"
           : std::is_same_v<Type, double>        ? "float64"
           : std::is_same_v<Type, __half>        ? "float16"
           : std::is_same_v<Type, __nv_bfloat16> ? "bfloat16"
           : std::is_same_v<Type, __nv_fp8_e4m3> ? "float8_e4m3fn"
           : std::is_same_v<Type, __nv_fp8_e5m2> ? "float8_e5m2"
                                                 : nullptr;
  }
}

template <typename Type>
constexpr int kOpaqueBytes = 0;
template <int Size>
constexpr int kOpaqueBytes<Bytes<Size>> = Size;

// CUDA's vector types, such as float4. Any other type is its own only lane.
template <typename Type>
struct Lanes {
  using Lane = Type;
  static constexpr int kCount = 1, kAlignment = 1;
};
#define VORTEX_LANES(Vector, Each, count, alignment)             \
  template <>                                                    \
  struct Lanes<Vector> {                                         \
    using Lane = Each;                                           \
    static constexpr int kCount = count, kAlignment = alignment; \
  };
#define VORTEX_VECTOR(Vector, count) \
  VORTEX_LANES(Vector, decltype(Vector::x), count, alignof(Vector))
#define VORTEX_VECTORS(name) \
  VORTEX_VECTOR(name##2, 2) VORTEX_VECTOR(name##3, 3) VORTEX_VECTOR(name##4, 4)
// CUDA 13 deprecates double4 and long4.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1444
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
// clang-format off
VORTEX_VECTORS(char) VORTEX_VECTORS(uchar) VORTEX_VECTORS(short) VORTEX_VECTORS(ushort)
VORTEX_VECTORS(int) VORTEX_VECTORS(uint) VORTEX_VECTORS(long) VORTEX_VECTORS(ulong)
VORTEX_VECTORS(longlong) VORTEX_VECTORS(ulonglong) VORTEX_VECTORS(float) VORTEX_VECTORS(double)
VORTEX_VECTOR(dim3, 3) VORTEX_LANES(__half2, __half, 2, 4) VORTEX_LANES(__nv_bfloat162, __nv_bfloat16, 2, 4)
#pragma GCC diagnostic pop
#pragma nv_diagnostic pop
#undef VORTEX_VECTORS
#undef VORTEX_VECTOR
#undef VORTEX_LANES
    // clang-format on

    template <typename Element>
    constexpr Description describe_tensor(Kind kind, int rank) {
  using Vector = Lanes<std::remove_cv_t<Element>>;
  using Lane = typename Vector::Lane;
  // A view's strides count single elements.
  const bool known = (dtype_name<Lane>() || kOpaqueBytes<Lane> || std::is_void_v<Lane>) &&
                     (rank == 0 || Vector::kCount == 1);
  return {dtype_name<Lane>(),        known ? kind : kUnsupported,
          kOpaqueBytes<Lane>,        rank,
          !std::is_const_v<Element>, Vector::kCount,
          Vector::kAlignment};
}

template <typename Type>
constexpr Description describe_value() {
  using Lane = typename Lanes<Type>::Lane;
  if constexpr (std::is_enum_v<Type>) {
    return describe_value<std::underlying_type_t<Type>>();
  } else if constexpr (dtype_name<Type>() != nullptr) {
    return {dtype_name<Type>(), kScalar};
  } else if constexpr (std::is_arithmetic_v<Lane> && Lanes<Type>::kCount > 1) {
    return {dtype_name<Lane>(), kVector, sizeof(Type), 0, false, Lanes<Type>::kCount};
  } else if constexpr (std::is_class_v<Type> || std::is_union_v<Type>) {
    return {nullptr, std::is_trivially_copyable_v<Type> ? kStruct : kUnsupported, sizeof(Type)};
  } else {
    return {nullptr, kUnsupported};
  }
}

struct Words {
  const int64_t* fixed;
  const int64_t* live;
};

template <typename Type>
struct Parameter {
  static constexpr Description kDescription = describe_value<Type>();
  static Type read(Words& words) {
    if constexpr (std::is_integral_v<Type> || std::is_enum_v<Type>) {
      return static_cast<Type>(*words.fixed++);
    } else if constexpr (kDescription.kind != kScalar) {
      alignas(Type) char bytes[sizeof(Type)];  // The type may have no default constructor.
      void* const value = std::memcpy(bytes, words.fixed, sizeof(Type));
      words.fixed += (sizeof(Type) + 7) / 8;
      return *static_cast<Type*>(value);
    } else {
      double value;
      std::memcpy(&value, words.fixed++, sizeof(value));
      return static_cast<Type>(value);
    }
  }
};

template <typename Element>
struct Parameter<Element*> {
  static constexpr Description kDescription = describe_tensor<Element>(kPointer, 0);
  static Element* read(Words& words) { return reinterpret_cast<Element*>(*words.live++); }
};

template <typename Element>
struct Parameter<Dense<Element>> {
  static constexpr Description kDescription = describe_tensor<Element>(kDense, 0);
  static Dense<Element> read(Words& words) { return {Parameter<Element*>::read(words)}; }
};

template <typename Element, int Rank>
struct Parameter<View<Element, Rank>> {
  static constexpr Description kDescription = describe_tensor<Element>(kView, Rank);
  static View<Element, Rank> read(Words& words) {
    View<Element, Rank> view;
    view.data = Parameter<Element*>::read(words);
    for (int64_t& size : view.size) size = *words.fixed++;
    for (int64_t& stride : view.stride) stride = *words.fixed++;
    return view;
  }
};

template <typename Element, int Rank>
struct Parameter<OptionalView<Element, Rank>> {
  static constexpr Description kDescription = describe_tensor<Element>(kOptionalView, Rank);
  static OptionalView<Element, Rank> read(Words& words) {
    return {Parameter<View<Element, Rank>>::read(words)};
  }
};

template <typename Type>
using ParameterFor = Parameter<std::remove_cv_t<std::remove_reference_t<Type>>>;

}  // namespace vortex::bind
