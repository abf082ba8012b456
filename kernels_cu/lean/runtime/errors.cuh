// Defines what checks.cuh declares.
#pragma once

#include <cstdio>

#include "dtypes.cuh"

namespace vortex_python {

template <typename Number>
Text& print(Text& text, const char* format, Number value) {
  char digits[32];
  std::snprintf(digits, sizeof digits, format, value);
  return text << digits;
}

Text::Text() : written_(new std::string) {}
Text::~Text() { delete written_; }
const char* Text::c_str() const { return written_->c_str(); }

Text& Text::operator<<(const char* value) { return *written_ += value, *this; }
Text& Text::operator<<(const std::string& value) { return *written_ += value, *this; }
Text& Text::operator<<(char value) { return *written_ += value, *this; }
Text& Text::operator<<(long long value) { return print(*this, "%lld", value); }
Text& Text::operator<<(unsigned long long value) { return print(*this, "%llu", value); }
Text& Text::operator<<(double value) { return print(*this, "%g", value); }
Text& Text::operator<<(vortex_lean::ScalarType type) { return *this << toString(type); }
Text& Text::operator<<(vortex_lean::TypeMeta type) {
  return *this << about(type.toScalarType()).cpp_name;
}
Text& Text::operator<<(vortex_lean::DeviceType type) {
  return *this << (type == vortex_lean::kCUDA ? "cuda" : "cpu");
}
Text& Text::operator<<(vortex_lean::Device device) {
  *this << device.type();
  return device.has_index() ? *this << ':' << int(device.index()) : *this;
}
Text& Text::operator<<(vortex_lean::TensorOptions options) {
  const auto mark = [](bool is_set) { return is_set ? "" : " (default)"; };
  return *this << "TensorOptions(dtype=" << options.dtype() << mark(options.has_dtype())
               << ", device=" << options.device() << mark(options.has_device())
               << ", layout=Strided" << mark(options.has_layout())
               << ", requires_grad=false (default), pinned_memory=false (default), "
                  "memory_format=(nullopt))";
}
Text& Text::operator<<(vortex_lean::IntArrayRef sizes) {
  *this << '[';
  for (size_t at = 0; at < sizes.size(); ++at) *this << (at ? ", " : "") << sizes[at];
  return *this << ']';
}

Object exception_of(const char* kind, const std::string& message) {
  const Object bytes = Object::stolen(PyBytes_FromStringAndSize(message.data(), message.size()));
  return call("runtime.exception", {kind, bytes});
}

void fail(const char* kind, const Text& message) {
  throw vortex_lean::Error(exception_of(kind, message.written()));
}

}  // namespace vortex_python

vortex_lean::Error::Error(vortex_python::Object exception)
    : exception_(exception), message_(vortex_python::call("runtime.message", {exception})) {}

const char* vortex_lean::Error::what() const noexcept { return PyBytes_AsString(message_.get()); }

void vortex_lean::Error::restore_in_python() const {
  PyErr_SetObject(vortex_python::class_of(exception_.get()), exception_.get());
}
