// Defines what convert.cuh and bindings.cuh declare, and the one function that Python looks up.
#pragma once

#include <new>
#include <stdexcept>

#include "../bindings.cuh"
#include "tensors.cuh"

namespace vortex_python {

bool read_into(const Object& object, vortex_lean::Tensor& tensor) {
  if (!object.get()) return false;
  PyObject* const type = class_of(object.get());
  if (type != given().tensor_class && type != given().parameter_class) {
    if (!PyType_IsSubtype(type, given().tensor_class)) return false;
    subclass_seen = true;
  }
  tensor = vortex_lean::Tensor::from_python(object);
  return true;
}

// Returns an object of that class, or None. One of another class is judged by `convert`.
Object exactly(PyObject* type, const char* convert, const Object& object) {
  return object.get() && class_of(object.get()) == type ? object : call(convert, {object});
}

bool read_into(const Object& object, bool& value) {
  const Object truth = exactly(class_of(given().yes), "runtime.as_bool", object);
  value = truth.truth();
  return truth.get();
}

template <typename Number, typename Read>
bool read_number(const Object& exact, Number& value, Read read) {
  if (!exact.get()) return false;
  value = read(exact.get());
  const bool fits = !PyErr_Occurred();
  PyErr_Clear();
  return fits;
}

bool read_into(const Object& object, int64_t& value) {
  const Object exact = exactly(given().int_class, "runtime.as_int", object);
  return read_number(exact, value, PyLong_AsLongLong);
}

bool read_into(const Object& object, uint64_t& value) {
  const Object exact = exactly(given().int_class, "runtime.as_int", object);
  return read_number(exact, value, PyLong_AsUnsignedLongLong);
}

bool read_into(const Object& object, double& value) {
  const Object exact = exactly(given().float_class, "runtime.as_float", object);
  return read_number(exact, value, PyFloat_AsDouble);
}

bool read_into(const Object& object, std::string& text) {
  const Object bytes = call("runtime.as_bytes", {object});
  if (bytes.get()) text = bytes.text();
  return bytes.get();
}

void Call::refuse(int64_t at) const {
  throw vortex_lean::Error(call("runtime.wrong_argument", {name, at, (*this)[at]}));
}

// Keeps other threads out of all lean extensions. With torch's headers a call holds the GIL from
// start to end, and code relies on that. Here each operation of torch's lets go of it.
struct Turn {
  Turn() { Object::stolen(PyObject_CallNoArgs(given().begin_turn)); }
  ~Turn() { Py_DecRef(PyObject_CallNoArgs(given().end_turn)); }
};

// Returns the class that pybind11 raises for the exception that is being handled.
const char* pybind11s_class() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "MemoryError";
  } catch (const std::out_of_range&) {
    return "IndexError";
  } catch (const std::overflow_error&) {
    return "OverflowError";
  } catch (const std::domain_error&) {
  } catch (const std::invalid_argument&) {
  } catch (const std::length_error&) {
  } catch (const std::range_error&) {
  } catch (...) {
    return "RuntimeError";
  }
  return "ValueError";
}

// Returns what `work` does, or else null with Python's error set.
template <typename Work>
PyObject* guarded(bool has_torchs_errors, Work work) {
  try {
    const Turn turn;
    return new_reference(work());
  } catch (const vortex_lean::Error& error) {
    error.restore_in_python();
  } catch (const std::exception& error) {
    const bool is_range = dynamic_cast<const std::out_of_range*>(&error);
    const char* const torchs_class = is_range ? "out_of_range" : "RuntimeError";
    const char* const kind = has_torchs_errors ? torchs_class : pybind11s_class();
    vortex_lean::Error(exception_of(kind, error.what())).restore_in_python();
  } catch (...) {
    vortex_lean::Error(exception_of("RuntimeError", "Caught an unknown exception!"))
        .restore_in_python();
  }
  return nullptr;
}

struct Bound {
  Function function;
  Object name;
  bool is_operator;
};

PyObject* entry(PyObject* address, PyObject* const* arguments, int64_t count) {
  const Bound& bound = *static_cast<Bound*>(PyLong_AsVoidPtr(address));
  const Function& function = bound.function;
  return guarded(function.has_torchs_errors || bound.is_operator, [&] {
    TORCH_CHECK_TYPE(count == function.count, "expected ", function.count, " arguments");
    return function.invoke(function.callable, {bound.name, arguments, bound.is_operator});
  });
}

Object Function::for_python(const char* name, bool is_operator) const {
  static PyMethodDef definition{"native", entry, kPyFastCall, nullptr};
  const Object address = reinterpret_cast<uint64_t>(new Bound{*this, name, is_operator});
  const Object function = Object::stolen(PyCFunction_NewEx(&definition, address.get(), nullptr));
  Text types;
  describe(types);
  return Object::tuple({function, count, types.written()});
}

std::vector<const Block*>& blocks() {
  static std::vector<const Block*> all;
  return all;
}

Block::Block(const char* kind, const char* name, const char* key, void (*body)(const Object&))
    : kind(kind), name(name), key(key), body(body) {
  blocks().push_back(this);
}

}  // namespace vortex_python

// Returns a list with the kind, the name, the dispatch key and the records of each block.
extern "C" __attribute__((visibility("default"))) PyObject* vortex_blocks() {
  using vortex_python::Object;
  return vortex_python::guarded(false, [] {
    const Object all = Object::list();
    for (const vortex_python::Block* block : vortex_python::blocks()) {
      const Object records = Object::list();
      block->body(records);
      all.append(Object::tuple({block->kind, block->name, block->key, records}));
    }
    return all;
  });
}
