// A reference to a Python object, and the one way in which the lean headers reach torch.
#pragma once

#include <iosfwd>  // for the name std::string, whose own header takes a second to compile

#include "values.cuh"

struct PyObject;

namespace vortex_lean {
class Scalar;
class Tensor;
}  // namespace vortex_lean

namespace vortex_python {

// None is held as a null pointer.
class Object {
 public:
  Object() = default;
  Object(const Object& other);
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object other) noexcept;
  ~Object();

  static Object stolen(PyObject* object);  // Throws Python's error if it is null.
  static Object borrowed(PyObject* object);

  Object(bool value);
  Object(int64_t value);
  Object(uint64_t value);
  Object(double value);
  Object(const char* text);
  Object(const std::string& text);
  Object(const vortex_lean::Tensor& tensor);  // Throws if it is undefined.
  Object(const vortex_lean::Scalar& number);
  Object(vortex_lean::IntArrayRef sizes);
  Object(vortex_lean::ArrayRef<vortex_lean::Tensor> tensors);
  Object(vortex_lean::ScalarType type);
  Object(vortex_lean::Device device);
  Object(vortex_lean::MemoryFormat format);
  template <typename Value>
  Object(const std::optional<Value>& value) : Object(value ? Object(*value) : Object()) {}

  PyObject* get() const { return object_; }
  PyObject* release() noexcept {
    PyObject* const object = object_;
    object_ = nullptr;
    return object;
  }

  static Object tuple(std::initializer_list<Object> items);
  int64_t size() const;  // For these two, the object must be a tuple.
  Object item(int64_t at) const;
  static Object list();
  void append(const Object& item) const;

  bool truth() const;
  int64_t integer() const;
  double real() const;
  std::string text() const;

 private:
  PyObject* object_ = nullptr;
};

using Arguments = std::initializer_list<Object>;

// `what` is a string literal, such as "torch.ones dtype device": a function that `resolve` in
// jit/extension/runtime.py finds, and the keywords of its last arguments.
Object call(const char* what, Arguments arguments);

}  // namespace vortex_python
