// Makes Python functions of the user's. Arguments and results are converted as pybind11 does it.
#pragma once

#include <stdexcept>
#include <utility>

#include "tensors.cuh"

namespace vortex_python {

// `read` returns false for an argument of the wrong type. What is not an exact int or float is
// judged by jit/extension/runtime.py, which answers None for the same.
template <typename Value, typename = void>
struct Convert;

template <>
struct Convert<vortex_lean::Tensor> {
  static bool read(PyObject* object, vortex_lean::Tensor& tensor) {
    PyObject* const type = class_of(object);
    if (type != given().tensor_class && type != given().parameter_class) {
      if (!PyType_IsSubtype(type, given().tensor_class)) return false;
      subclass_seen = true;
    }
    tensor = vortex_lean::Tensor::from_python(Object::borrowed(object));
    return true;
  }
  static Object write(const vortex_lean::Tensor& tensor) {
    return tensor.defined() ? Object(tensor) : Object();
  }
};

template <>
struct Convert<bool> {
  static bool read(PyObject* object, bool& value) {
    Object truth = Object::borrowed(object);
    if (object != given().yes && object != given().no) truth = call("runtime.as_bool", {truth});
    value = truth.truth();
    return truth.get();
  }
  static Object write(bool value) { return value; }
};

template <typename Whole>
struct Convert<Whole, std::enable_if_t<std::is_integral_v<Whole> && !std::is_same_v<Whole, char>>> {
  using Wide = std::conditional_t<std::is_signed_v<Whole>, int64_t, uint64_t>;

  static bool read(PyObject* object, Whole& value) {
    if (class_of(object) != given().int_class) {
      const Object exact = call("runtime.as_int", {Object::borrowed(object)});
      return exact.get() && read(exact.get(), value);
    }
    const Wide wide =
        std::is_signed_v<Whole> ? PyLong_AsLongLong(object) : PyLong_AsUnsignedLongLong(object);
    value = wide;
    if (!PyErr_Occurred()) return Wide(value) == wide;
    PyErr_Clear();
    return false;
  }
  static Object write(Wide value) { return value; }
};

template <typename Real>
struct Convert<Real, std::enable_if_t<std::is_floating_point_v<Real>>> {
  static bool read(PyObject* object, Real& value) {
    if (class_of(object) != given().float_class) {
      const Object exact = call("runtime.as_float", {Object::borrowed(object)});
      return exact.get() && read(exact.get(), value);
    }
    value = PyFloat_AsDouble(object);
    return true;
  }
  static Object write(double value) { return value; }
};

template <>
struct Convert<std::string> {
  static bool read(PyObject* object, std::string& text) {
    const Object bytes = call("runtime.as_bytes", {Object::borrowed(object)});
    if (bytes.get()) text = bytes.text();
    return bytes.get();
  }
  static Object write(const std::string& text) { return text; }
};

template <typename Value>
struct Convert<std::optional<Value>> {
  static bool read(PyObject* object, std::optional<Value>& value) {
    return object == given().none || Convert<Value>::read(object, value.emplace());
  }
  static Object write(const std::optional<Value>& value) {
    return value ? Convert<Value>::write(*value) : Object();
  }
};

template <typename Item>
struct Convert<std::vector<Item>> {
  static bool read(PyObject* object, std::vector<Item>& items,
                   const char* how = "runtime.as_items") {
    const Object tuple = call(how, {Object::borrowed(object)});
    if (!tuple.get()) return false;
    for (int64_t at = 0; at < PyTuple_Size(tuple.get()); ++at) {
      Item item;
      if (!Convert<Item>::read(PyTuple_GetItem(tuple.get(), at), item)) return false;
      items.push_back(std::move(item));
    }
    return true;
  }
  static Object write(const std::vector<Item>& items) {
    Object list = Object::stolen(PyList_New(items.size()));
    for (size_t at = 0; at < items.size(); ++at)
      PyList_SetItem(list.get(), at, new_reference(Convert<Item>::write(items[at])));
    return list;
  }
};

template <typename Tuple, typename... Items>
struct ConvertTuple {
  static bool read(PyObject* object, Tuple& values) {
    const Object tuple = call("runtime.as_sequence", {Object::borrowed(object)});
    if (!tuple.get() || PyTuple_Size(tuple.get()) != sizeof...(Items)) return false;
    int64_t at = 0;
    const auto read_all = [&](Items&... items) {
      return (Convert<Items>::read(PyTuple_GetItem(tuple.get(), at++), items) && ...);
    };
    return std::apply(read_all, values);
  }
  static Object write(const Tuple& values) {
    const auto write_all = [](const Items&... items) {
      const Object objects[] = {Convert<Items>::write(items)..., Object()};
      return tuple_of(objects, sizeof...(Items));
    };
    return std::apply(write_all, values);
  }
};
template <typename... Items>
struct Convert<std::tuple<Items...>> : ConvertTuple<std::tuple<Items...>, Items...> {};
template <typename First, typename Second>
struct Convert<std::pair<First, Second>> : ConvertTuple<std::pair<First, Second>, First, Second> {};

// One call from Python.
struct Call {
  PyObject* name;
  PyObject* const* arguments;
  int64_t count;

  [[noreturn]] void refuse_argument(int64_t at) const {
    throw vortex_lean::Error(call("runtime.wrong_argument",
                                  {Object::borrowed(name), at, Object::borrowed(arguments[at])}));
  }
};

// Holds an argument while the function runs.
template <typename Value>
struct Argument {
  Argument(const Call& call, int64_t at) {
    if (!Convert<Value>::read(call.arguments[at], value)) call.refuse_argument(at);
  }
  Value& get() { return value; }
  Value value;
};

template <>
struct Argument<vortex_lean::IntArrayRef> {
  Argument(const Call& call, int64_t at) {
    if (!Convert<std::vector<int64_t>>::read(call.arguments[at], items, "runtime.as_sizes"))
      call.refuse_argument(at);
  }
  vortex_lean::IntArrayRef get() { return items; }
  std::vector<int64_t> items;
};

template <typename Result, typename... Parameters, size_t... kAt>
Object invoke(Result (*function)(Parameters...), const Call& call, std::index_sequence<kAt...>) {
  if (call.count != sizeof...(kAt)) {
    throw vortex_lean::Error(vortex_python::call(
        "runtime.wrong_count", {Object::borrowed(call.name), call.count, sizeof...(kAt)}));
  }
  // All in one expression, since the result may refer to an argument.
#define VORTEX_RESULT \
  function(static_cast<Parameters&&>(Argument<std::decay_t<Parameters>>(call, kAt).get())...)
  if constexpr (std::is_void_v<Result>) {
    return VORTEX_RESULT, Object();
  } else {
    return Convert<std::decay_t<Result>>::write(VORTEX_RESULT);
  }
#undef VORTEX_RESULT
}

template <typename Result, typename... Parameters>
std::index_sequence_for<Parameters...> indices(Result (*)(Parameters...));

// Keeps other threads out of all lean extensions. With torch's headers a call holds the GIL from
// start to end, and code relies on that. Here each operation of torch's lets go of it.
struct Turn {
  Turn() { Object::stolen(PyObject_CallNoArgs(given().begin_turn)); }
  ~Turn() { Py_DecRef(PyObject_CallNoArgs(given().end_turn)); }
};

// Call it while an exception is being handled.
void raise_in_python() {
  try {
    throw;
  } catch (const vortex_lean::Error& error) {
    error.restore_in_python();
  } catch (const std::out_of_range& error) {
    vortex_lean::Error(exception_of("out_of_range", error.what())).restore_in_python();
  } catch (const std::exception& error) {
    vortex_lean::Error(exception_of("RuntimeError", error.what())).restore_in_python();
  } catch (...) {
    vortex_lean::Error(exception_of("RuntimeError", "Caught an unknown exception!"))
        .restore_in_python();
  }
}

template <auto kFunction>
PyObject* entry(PyObject* name, PyObject* const* arguments, int64_t count) {
  try {
    const Turn turn;
    return new_reference(
        vortex_python::invoke(kFunction, {name, arguments, count}, decltype(indices(kFunction))()));
  } catch (...) {
    raise_in_python();
    return nullptr;
  }
}

// The list ends with an empty definition.
PyObject* functions_of(PyMethodDef* definitions) {
  std::vector<Object> functions;
  for (PyMethodDef* each = definitions; each->name; ++each)
    functions.push_back(Object::stolen(PyCFunction_NewEx(each, Object(each->name).get(), nullptr)));
  return tuple_of(functions.data(), functions.size()).release();
}

}  // namespace vortex_python
