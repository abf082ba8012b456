// Defines what object.cuh declares. The files in this folder are one unit, which the host compiler
// builds once for each set of flags. Each extension links its own copy.
#pragma once

#include <string>

#include "../../python/abi.cuh"
#include "../tensor.cuh"

namespace vortex_python {

// What `for_native_code` in jit/extension/runtime.py returns, in its order. It is never released.
struct Given {
  PyObject *exchange, *resolve, *none, *yes, *no;
  PyObject *tensor_class, *parameter_class, *int_class, *float_class;
  PyObject *has_function_mode, *without_overrides, *begin_turn, *end_turn;
};

// Found on first use, since a user's global variable may be a tensor.
const Given& given() {
  static Given objects;
  if (!objects.exchange) {
    PyObject* const module = PyImport_ImportModule("vortex_kernels.jit.extension.runtime");
    PyObject* const function = PyObject_GetAttrString(module, "for_native_code");
    PyObject* const tuple = PyObject_CallFunctionObjArgs(function, nullptr);
    for (int64_t at = PyTuple_Size(tuple) - 1; at >= 0; --at)
      reinterpret_cast<PyObject**>(&objects)[at] = PyTuple_GetItem(tuple, at);
  }
  return objects;
}

// Whether any argument so far could have a `__torch_function__`.
bool subclass_seen = false;

PyObject* class_of(PyObject* object) {
  PyObject* const type = PyObject_Type(object);
  Py_DecRef(type);  // The object keeps it alive.
  return type;
}

PyObject* new_reference(const Object& object) {
  PyObject* const pointer = object.get() ? object.get() : given().none;
  Py_IncRef(pointer);
  return pointer;
}

[[noreturn]] void throw_pythons_error() {
  PyObject *kind, *exception, *traceback;
  PyErr_Fetch(&kind, &exception, &traceback);
  PyErr_NormalizeException(&kind, &exception, &traceback);
  Py_DecRef(kind);
  Py_DecRef(traceback);
  throw vortex_lean::Error(Object::stolen(exception));
}

Object Object::stolen(PyObject* object) {
  if (!object) throw_pythons_error();
  Object owner;
  owner.object_ = object;
  if (object == given().none) Py_DecRef(owner.release());
  return owner;
}

Object Object::borrowed(PyObject* object) {
  Py_IncRef(object);
  return stolen(object);
}

Object::Object(const Object& other) : object_(other.object_) { Py_IncRef(object_); }

Object& Object::operator=(Object other) noexcept {
  PyObject* const before = object_;
  object_ = other.object_;
  other.object_ = before;
  return *this;
}

// A user's static tensor outlives the interpreter.
Object::~Object() {
  if (object_ && Py_IsInitialized()) Py_DecRef(object_);
}

template <typename Item>
Object tuple_of(const Item* items, size_t count) {
  Object tuple = Object::stolen(PyTuple_New(count));
  for (size_t at = 0; at < count; ++at) PyTuple_SetItem(tuple.get(), at, new_reference(items[at]));
  return tuple;
}

Object::Object(bool value) : Object(borrowed(value ? given().yes : given().no)) {}
Object::Object(int64_t value) : Object(stolen(PyLong_FromLongLong(value))) {}
Object::Object(uint64_t value) : Object(stolen(PyLong_FromUnsignedLongLong(value))) {}
Object::Object(double value) : Object(stolen(PyFloat_FromDouble(value))) {}
Object::Object(const char* text) : Object(std::string(text)) {}
Object::Object(const std::string& text)
    : Object(stolen(PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr))) {}
Object::Object(const vortex_lean::Scalar& number) : Object(number.number_) {}
Object::Object(vortex_lean::IntArrayRef sizes) : Object(tuple_of(sizes.data(), sizes.size())) {}
Object::Object(vortex_lean::TensorList tensors)
    : Object(tuple_of(tensors.data(), tensors.size())) {}
Object::Object(vortex_lean::MemoryFormat format)
    : Object(call("runtime.memory_format", {int64_t(format)})) {}

Object::Object(const vortex_lean::Tensor& tensor) : Object(tensor.object_) {
  TORCH_CHECK(object_, "Expected a proper Tensor but got None (or an undefined Tensor in C++)");
}

Object::Object(vortex_lean::Device device) {
  static PyObject* known[2][256];
  PyObject*& object = known[device.is_cuda()][uint8_t(device.index())];
  if (!object)
    object = call("runtime.device", {device.is_cuda(), int64_t(device.index())}).release();
  Py_IncRef(object_ = object);
}

Object Object::tuple(Arguments items) { return tuple_of(items.begin(), items.size()); }
Object Object::list() { return stolen(PyList_New(0)); }
void Object::append(const Object& item) const {
  if (PyList_Append(object_, item.get() ? item.get() : given().none) != 0) throw_pythons_error();
}
int64_t Object::size() const { return PyTuple_Size(object_); }
Object Object::item(int64_t at) const { return borrowed(PyTuple_GetItem(object_, at)); }
bool Object::truth() const { return object_ == given().yes; }
int64_t Object::integer() const { return PyLong_AsLongLong(object_); }
double Object::real() const { return PyFloat_AsDouble(object_); }

std::string Object::text() const {
  char* bytes;
  int64_t length;
  if (PyBytes_AsStringAndSize(object_, &bytes, &length) != 0) throw_pythons_error();
  return std::string(bytes, length);
}

struct Resolved {
  const char* what;
  PyObject *function, *keywords;
};

// Remembered under the literal's address. The headers hold far fewer literals than this has places.
const Resolved& resolved(const char* what) {
  constexpr size_t kPlaces = 1021;
  static Resolved table[kPlaces];
  for (size_t at = reinterpret_cast<size_t>(what);; ++at) {
    Resolved& place = table[at % kPlaces];
    if (place.what == what) return place;
    if (place.what) continue;
    const Object found =
        Object::stolen(PyObject_CallFunctionObjArgs(given().resolve, Object(what).get(), nullptr));
    // Another thread may have taken the place meanwhile.
    if (!place.what) place = {what, found.item(0).release(), found.item(1).release()};
    if (place.what == what) return place;
  }
}

Object call(const char* what, Arguments arguments) {
  const Resolved& callee = resolved(what);
  const Object* const values = arguments.begin();
  const int64_t count = arguments.size(), first_named = count - PyTuple_Size(callee.keywords);
  const Object positional = tuple_of(values, first_named);
  PyObject* named = nullptr;
  for (int64_t at = first_named; at < count; ++at) {
    if (!values[at].get()) continue;
    named = named ? named : PyDict_New();
    PyDict_SetItem(named, PyTuple_GetItem(callee.keywords, at - first_named), values[at].get());
  }
  // C++ never sees a `__torch_function__`, whether of a subclass or of a mode.
  const Given& python = given();
  PyObject* const has_mode = PyObject_CallNoArgs(python.has_function_mode);
  Py_DecRef(has_mode);
  PyObject* const result =
      subclass_seen || has_mode == python.yes
          ? PyObject_CallFunctionObjArgs(python.without_overrides, callee.function,
                                         positional.get(), named, nullptr)
          : PyObject_Call(callee.function, positional.get(), named);
  Py_DecRef(named);
  return Object::stolen(result);
}

}  // namespace vortex_python
