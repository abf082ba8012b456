// The AT_DISPATCH macros: each runs its body with `scalar_t` as the C++ type of a dtype.
#pragma once

#include "checks.cuh"

#define AT_DISPATCH_SWITCH(dtype, name, ...)                                                       \
  [&] {                                                                                            \
    switch (const ::vortex_lean::ScalarType vortex_dtype = dtype) {                                \
      __VA_ARGS__                                                                                  \
      default:                                                                                     \
        ::vortex_python::fail("NotImplementedError",                                               \
                              ::vortex_python::Text() << '"' << name << "\" not implemented for '" \
                                                      << vortex_dtype << "'");                     \
    }                                                                                              \
  }()
#define AT_DISPATCH_CASE(dtype, ...)                                         \
  case dtype: {                                                              \
    using scalar_t [[maybe_unused]] = ::vortex_lean::ElementOf<dtype>::Type; \
    return __VA_ARGS__();                                                    \
  }

#define VORTEX_CASE(name, ...) AT_DISPATCH_CASE(::vortex_lean::ScalarType::name, __VA_ARGS__)
#define VORTEX_FLOATING(...) VORTEX_CASE(Double, __VA_ARGS__) VORTEX_CASE(Float, __VA_ARGS__)
#define VORTEX_INTEGRAL(...)     \
  VORTEX_CASE(Byte, __VA_ARGS__) \
  VORTEX_CASE(Char, __VA_ARGS__) \
  VORTEX_CASE(Short, __VA_ARGS__) VORTEX_CASE(Int, __VA_ARGS__) VORTEX_CASE(Long, __VA_ARGS__)
#define VORTEX_ALL(...) VORTEX_INTEGRAL(__VA_ARGS__) VORTEX_FLOATING(__VA_ARGS__)
#define VORTEX_AND(cases, one, dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, cases(__VA_ARGS__) AT_DISPATCH_CASE(one, __VA_ARGS__))
#define VORTEX_AND2(cases, one, two, dtype, name, ...)                     \
  AT_DISPATCH_SWITCH(dtype, name,                                          \
                     cases(__VA_ARGS__) AT_DISPATCH_CASE(one, __VA_ARGS__) \
                         AT_DISPATCH_CASE(two, __VA_ARGS__))

#define AT_DISPATCH_FLOATING_TYPES(dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, VORTEX_FLOATING(__VA_ARGS__))
#define AT_DISPATCH_INTEGRAL_TYPES(dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, VORTEX_INTEGRAL(__VA_ARGS__))
#define AT_DISPATCH_ALL_TYPES(dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, VORTEX_ALL(__VA_ARGS__))
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, VORTEX_CASE(Half, __VA_ARGS__) VORTEX_CASE(BFloat16, __VA_ARGS__))
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) \
  VORTEX_AND(VORTEX_FLOATING, ::vortex_lean::kHalf, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) VORTEX_AND(VORTEX_FLOATING, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) VORTEX_AND2(VORTEX_FLOATING, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) VORTEX_AND(VORTEX_ALL, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) VORTEX_AND2(VORTEX_ALL, __VA_ARGS__)
