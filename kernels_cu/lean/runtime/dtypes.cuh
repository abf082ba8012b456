// Translates dtypes between C++, Python and DLPack.
#pragma once

#include "python.cuh"

namespace vortex_python {

struct KnownDtype {
  vortex_lean::ScalarType type;
  const char *name, *python_name, *cpp_name;
  int code, bits;
  PyObject* object;
};

#define VORTEX_ROW(name, number, python_name, code, bits, cpp_name) \
  {vortex_lean::ScalarType::name, #name, #python_name, cpp_name, code, bits},
KnownDtype known_dtypes[] = {VORTEX_DTYPES(VORTEX_ROW)};
#undef VORTEX_ROW

KnownDtype& about(vortex_lean::ScalarType type) {
  for (KnownDtype& known : known_dtypes)
    if (known.type == type) return known;
  static KnownDtype undefined{type, "UNKNOWN_SCALAR", "", "nullptr (uninitialized)"};
  return undefined;
}

Object::Object(vortex_lean::ScalarType type) {
  TORCH_CHECK(type != vortex_lean::ScalarType::Undefined, "an undefined tensor has no dtype");
  KnownDtype& known = about(type);
  if (!known.object) known.object = call("runtime.dtype", {known.python_name}).release();
  Py_IncRef(object_ = known.object);
}

Object dtype_in(const vortex_lean::TensorOptions& options) {
  return options.has_dtype() ? Object(options.dtype().toScalarType()) : Object();
}

Object device_in(const vortex_lean::TensorOptions& options) {
  return options.has_device() ? Object(options.device()) : Object();
}

}  // namespace vortex_python

namespace vortex_lean {

const char* toString(ScalarType type) { return vortex_python::about(type).name; }

size_t elementSize(ScalarType type) {
  TORCH_CHECK(type != ScalarType::Undefined, "an undefined tensor has no dtype");
  return vortex_python::about(type).bits / 8;
}

TypeMeta TensorOptions::dtype() const {
  return TypeMeta(dtype_ ? *dtype_
                         : vortex_python::operation("torch.empty", {IntArrayRef()}).scalar_type());
}

}  // namespace vortex_lean
