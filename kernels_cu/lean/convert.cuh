// Makes a Python function of a C++ one. Arguments and results are converted as pybind11 does it.
#pragma once

#include <utility>

#include "tensor.cuh"

namespace vortex_python {

// Each returns false for an object of the wrong type.
bool read_into(const Object& object, vortex_lean::Tensor& tensor);
bool read_into(const Object& object, bool& value);
bool read_into(const Object& object, int64_t& value);
bool read_into(const Object& object, uint64_t& value);
bool read_into(const Object& object, double& value);
bool read_into(const Object& object, std::string& text);

// `describe` writes a type as an operator's schema does, with a `~` if a schema cannot hold it.
template <typename Value, typename = void>
struct Convert;

template <>
struct Convert<void> {
  static void describe(Text& text) { text << "()"; }
};

template <>
struct Convert<vortex_lean::Tensor> {
  static bool read(const Object& object, vortex_lean::Tensor& x) { return read_into(object, x); }
  static Object write(const vortex_lean::Tensor& x) { return x.defined() ? Object(x) : Object(); }
  static void describe(Text& text) { text << "Tensor"; }
};

template <>
struct Convert<std::string> {
  static bool read(const Object& object, std::string& text) { return read_into(object, text); }
  static Object write(const std::string& text) { return text; }
  static void describe(Text& text) { text << "str"; }
};

template <typename Number>
struct Convert<Number,
               std::enable_if_t<std::is_arithmetic_v<Number> && !std::is_same_v<Number, char>>> {
  static constexpr bool kIsBool = std::is_same_v<Number, bool>;
  static constexpr bool kIsReal = std::is_floating_point_v<Number>;
  using Whole = std::conditional_t<std::is_signed_v<Number>, int64_t, uint64_t>;
  using Wide = std::conditional_t<kIsBool, bool, std::conditional_t<kIsReal, double, Whole>>;

  static bool read(const Object& object, Number& value) {
    Wide wide{};
    return read_into(object, wide) && (Wide(value = wide) == wide || kIsReal);
  }
  static Object write(Wide value) { return value; }
  static void describe(Text& text) {
    text << (std::is_same_v<Number, Wide> && !std::is_same_v<Wide, uint64_t> ? "" : "~");
    text << (kIsBool ? "bool" : kIsReal ? "float" : "int");
  }
};

template <typename Value>
struct Convert<std::optional<Value>> {
  static bool read(const Object& object, std::optional<Value>& value) {
    return !object.get() || Convert<Value>::read(object, value.emplace());
  }
  static Object write(const std::optional<Value>& value) {
    return value ? Convert<Value>::write(*value) : Object();
  }
  static void describe(Text& text) { Convert<Value>::describe(text), text << '?'; }
};

template <typename Item>
struct Convert<std::vector<Item>> {
  static bool read(const Object& object, std::vector<Item>& items,
                   const char* how = "runtime.as_items") {
    const Object tuple = call(how, {object});
    if (!tuple.get()) return false;
    for (int64_t at = 0; at < tuple.size(); ++at) {
      Item item;
      if (!Convert<Item>::read(tuple.item(at), item)) return false;
      items.push_back(std::move(item));
    }
    return true;
  }
  static Object write(const std::vector<Item>& items) {
    const Object list = Object::list();
    for (const Item& item : items) list.append(Convert<Item>::write(item));
    return list;
  }
  static void describe(Text& text) { Convert<Item>::describe(text), text << "[]"; }
};

template <>
struct Convert<vortex_lean::IntArrayRef> {  // It can only be an argument.
  static void describe(Text& text) { text << "int[]"; }
};

template <typename... Items>
void describe_all(Text& text) {
  [[maybe_unused]] int count = 0;
  text << '(';
  ((text << (count++ ? ", " : ""), Convert<std::decay_t<Items>>::describe(text)), ...);
  text << ')';
}

template <typename Tuple, typename... Items>
struct ConvertTuple {
  static bool read(const Object& object, Tuple& values) {
    const Object tuple = call("runtime.as_sequence", {object});
    if (!tuple.get() || tuple.size() != sizeof...(Items)) return false;
    int64_t at = 0;
    const auto read_all = [&](Items&... items) {
      return (Convert<Items>::read(tuple.item(at++), items) && ...);
    };
    return std::apply(read_all, values);
  }
  static Object write(const Tuple& values) {
    const auto write_all = [](const Items&... items) {
      return Object::tuple({Convert<Items>::write(items)...});
    };
    return std::apply(write_all, values);
  }
  static void describe(Text& text) { describe_all<Items...>(text); }
};
template <typename... Items>
struct Convert<std::tuple<Items...>> : ConvertTuple<std::tuple<Items...>, Items...> {};
template <typename First, typename Second>
struct Convert<std::pair<First, Second>> : ConvertTuple<std::pair<First, Second>, First, Second> {};

// One call from Python, which has the right number of arguments.
struct Call {
  const Object& name;
  PyObject* const* arguments;
  bool is_operator;

  Object operator[](int64_t at) const { return Object::borrowed(arguments[at]); }
  [[noreturn]] void refuse(int64_t at) const;
};

// Holds an argument while the function runs.
template <typename Value>
struct Argument {
  Argument(const Call& call, int64_t at) {
    const Object object = call[at];
    // The dispatcher takes None for an undefined tensor.
    if (std::is_same_v<Value, vortex_lean::Tensor> && call.is_operator && !object.get()) return;
    if (!Convert<Value>::read(object, value)) call.refuse(at);
  }
  Value& get() { return value; }
  Value value;
};

template <>
struct Argument<vortex_lean::IntArrayRef> {
  Argument(const Call& call, int64_t at) {
    if (!Convert<std::vector<int64_t>>::read(call[at], items, "runtime.as_sizes")) call.refuse(at);
  }
  vortex_lean::IntArrayRef get() { return items; }
  std::vector<int64_t> items;
};

template <typename Callable>
struct Signature : Signature<decltype(&Callable::operator())> {};

template <typename Result, typename... Parameters>
struct Signature<Result (*)(Parameters...)> {
  static constexpr size_t kCount = sizeof...(Parameters);

  static void describe(Text& text) {
    describe_all<Parameters...>(text);
    Convert<std::decay_t<Result>>::describe(text << " -> ");
  }

  template <typename Callable, size_t... kAt>
  static Object invoke(Callable& callable, const Call& call, std::index_sequence<kAt...>) {
    // All in one expression, since the result may refer to an argument.
#define VORTEX_RESULT \
  callable(static_cast<Parameters&&>(Argument<std::decay_t<Parameters>>(call, kAt).get())...)
    if constexpr (std::is_void_v<Result>) {
      return VORTEX_RESULT, Object();
    } else {
      return Convert<std::decay_t<Result>>::write(VORTEX_RESULT);
    }
#undef VORTEX_RESULT
  }
};
template <typename Result, typename... Parameters>
struct Signature<Result (*)(Parameters...) noexcept> : Signature<Result (*)(Parameters...)> {};
template <typename Result, typename Lambda, typename... Parameters>
struct Signature<Result (Lambda::*)(Parameters...) const> : Signature<Result (*)(Parameters...)> {};
template <typename Result, typename Lambda, typename... Parameters>
struct Signature<Result (Lambda::*)(Parameters...)> : Signature<Result (*)(Parameters...)> {};

// A function or a lambda, with its type erased. It lasts as long as the process.
struct Function {
  template <typename Callable, typename Own = Signature<Callable>>
  explicit Function(Callable given)
      : callable(new Callable(given)), count(Own::kCount), describe(Own::describe) {
    invoke = [](void* callable, const Call& call) {
      return Own::invoke(*static_cast<Callable*>(callable), call,
                         std::make_index_sequence<Own::kCount>());
    };
  }

  // Returns a tuple of the Python function, its count of parameters, and its types as text.
  Object for_python(const char* name, bool is_operator) const;

  void* callable;
  int64_t count;
  void (*describe)(Text& text);
  Object (*invoke)(void* callable, const Call& call);
  bool has_torchs_errors = false;  // Otherwise exceptions are translated as by pybind11.
};

}  // namespace vortex_python
