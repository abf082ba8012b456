// PYBIND11_MODULE and the TORCH_LIBRARY macros. Their blocks only list what they define, and
// jit/extension/loading.py makes the module and the operators from that.
#pragma once

#include "convert.cuh"

namespace vortex_python {

// One use of a macro. `body` appends a tuple to `records` for each thing that it defines.
struct Block {
  Block(const char* kind, const char* name, const char* key, void (*body)(const Object& records));

  const char *kind, *name, *key;
  void (*body)(const Object& records);
};

}  // namespace vortex_python

namespace pybind11 {

struct none {};

struct arg {
  explicit arg(const char* name) : parts(vortex_python::Object::tuple({name})) {}

  template <typename Value>
  arg operator=(const Value& value) const {
    return with(vortex_python::Convert<Value>::write(value));
  }
  arg operator=(const char* text) const { return with(text); }
  arg operator=(none) const { return with({}); }
  arg operator=(std::nullopt_t) const { return with({}); }
  operator vortex_python::Object() const { return parts; }

 private:
  arg with(const vortex_python::Object& value) const {
    arg copy = *this;
    copy.parts = vortex_python::Object::tuple({parts.item(0), value});
    return copy;
  }
  vortex_python::Object parts;  // The name, and then any default.
};

inline namespace literals {
inline arg operator""_a(const char* name, size_t) { return arg(name); }
}  // namespace literals

class module_ {
 public:
  explicit module_(const vortex_python::Object& records) : records_(records) {}

  // Each of the `extras` is a docstring or an `arg`.
  template <typename Callable, typename... Extras>
  module_& def(const char* name, Callable callable, const Extras&... extras) {
    static_assert(
        ((std::is_same_v<Extras, arg> || std::is_convertible_v<Extras, const char*>) && ...));
    const vortex_python::Object function =
        vortex_python::Function(callable).for_python(name, false);
    records_.append(vortex_python::Object::tuple({name, function, extras...}));
    return *this;
  }

  struct Docstring {
    void operator=(const char* text) const { records.append(text); }
    const vortex_python::Object& records;
  };
  Docstring doc() const { return {records_}; }

 private:
  vortex_python::Object records_;
};
using module = module_;

}  // namespace pybind11

namespace py = pybind11;

namespace vortex_lean {

template <typename Callable>
vortex_python::Function wrap_pybind_function(Callable callable) {
  vortex_python::Function function(callable);
  function.has_torchs_errors = true;
  return function;
}

class Library {
 public:
  explicit Library(const vortex_python::Object& records) : records_(records) {}

  Library& def(const char* schema) { return add("def", schema, {}, {}); }
  template <typename Callable, typename = decltype(vortex_python::Signature<Callable>::kCount)>
  Library& def(const char* name_or_schema, Callable callable) {
    return add("def", name_or_schema, kernel(name_or_schema, callable), {});
  }
  template <typename Callable>
  Library& impl(const char* name, Callable callable) {
    return add("impl", name, kernel(name, callable), {});
  }
  template <typename Callable>
  Library& impl(const char* name, DeviceType device, Callable callable) {
    return add("impl", name, kernel(name, callable), device == kCUDA ? "CUDA" : "CPU");
  }

 private:
  using Object = vortex_python::Object;

  template <typename Callable>
  static Object kernel(const char* name, Callable callable) {
    return vortex_python::Function(callable).for_python(name, true);
  }
  Library& add(const char* verb, const char* text, const Object& kernel, const Object& key) {
    records_.append(Object::tuple({verb, text, kernel, key}));
    return *this;
  }
  Object records_;
};

}  // namespace vortex_lean

#define VORTEX_BLOCK_AT(number, kind, name, key, Type, variable)     \
  static void vortex_body_##number(Type&);                           \
  static const ::vortex_python::Block vortex_block_##number(         \
      kind, #name, key, [](const ::vortex_python::Object& records) { \
        Type argument(records);                                      \
        vortex_body_##number(argument);                              \
      });                                                            \
  void vortex_body_##number([[maybe_unused]] Type& variable)
#define VORTEX_BLOCK(...) VORTEX_BLOCK_AT(__VA_ARGS__)

#define PYBIND11_MODULE(name, m) VORTEX_BLOCK(__COUNTER__, "MODULE", name, "", ::py::module_, m)
#define TORCH_LIBRARY(name, m) VORTEX_BLOCK(__COUNTER__, "DEF", name, "", ::torch::Library, m)
#define TORCH_LIBRARY_FRAGMENT(name, m) \
  VORTEX_BLOCK(__COUNTER__, "FRAGMENT", name, "", ::torch::Library, m)
#define TORCH_LIBRARY_IMPL(name, key, m) \
  VORTEX_BLOCK(__COUNTER__, "IMPL", name, #key, ::torch::Library, m)
#define TORCH_FN(function) function
