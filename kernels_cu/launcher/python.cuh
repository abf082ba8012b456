// How the launcher reads Python's objects and torch's tensors.
#pragma once

#include <vortex/bind.cuh>

#include "../python/abi.cuh"

namespace launcher {

using namespace vortex_dlpack;

// Objects that Python hands over once, and keeps alive. As in jit/binding/launcher.py.
struct Given {
  const Exchange* exchange;
  PyObject *none, *yes, *no;
  PyObject *tensor_class, *plain_dispatch, *int_class, *float_class, *tuple_class, *integral, *real,
      *sequence;
  PyObject *increment_version, *current_device, *is_grad_enabled, *is_neg, *is_conj;
  PyObject *enter_device, *leave_device;
  PyObject *dtype, *requires_grad, *dispatch;  // names of attributes
};
inline Given given;

// Owns one reference, or none after a Python error.
class Owned {
 public:
  explicit Owned(PyObject* object = nullptr) : object_(object) {}
  Owned(const Owned&) = delete;
  ~Owned() { Py_DecRef(object_); }
  operator PyObject*() const { return object_; }
  void reset(PyObject* object) {
    Py_DecRef(object_);
    object_ = object;
  }

 private:
  PyObject* object_;
};

inline PyObject* shared(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// Whether the last conversion raised. The launcher answers with a refusal of its own.
inline bool raised() {
  if (!PyErr_Occurred()) return false;
  PyErr_Clear();
  return true;
}

inline bool has_class(PyObject* object, PyObject* exact) {
  return Owned(PyObject_Type(object)) == exact;
}

inline bool is_instance(PyObject* object, PyObject* classes) {
  const bool answer = PyObject_IsInstance(object, classes) > 0;
  return !raised() && answer;
}

inline PyObject* tuple_of(const int64_t* values, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i)
    PyTuple_SetItem(tuple, i, PyLong_FromLongLong(values[i]));
  return tuple;
}

inline PyObject* pair_of(PyObject* first, PyObject* second) {
  return first && second ? PyTuple_Pack(2, first, second) : nullptr;
}

// A tensor, of a class whose memory is its own.
inline bool is_ordinary(PyObject* value) {
  const Owned type(PyObject_Type(value));
  if (type == given.tensor_class) return true;
  return is_instance(value, given.tensor_class) &&
         Owned(PyObject_GetAttr(type, given.dispatch)) == given.plain_dispatch;
}

// False for one that is sparse or nested, or whose values are lazily negated or conjugated.
inline bool read_plain(PyObject* value, Tensor& tensor) {
  const auto is_not = [&](PyObject* question) {
    return Owned(PyObject_CallFunctionObjArgs(question, value, nullptr)) == given.no;
  };
  const bool plain = given.exchange->view(value, &tensor) == 0 && is_not(given.is_neg) &&
                     (tensor.dtype_code != kComplex || is_not(given.is_conj));
  return !raised() && plain;
}

// A negative device means that the machine has no GPU. Returns false after a Python error.
inline bool read_stream(int64_t device, int64_t& stream) {
  stream = 0;
  return device < 0 ||
         given.exchange->current_stream(kCuda, device, reinterpret_cast<void**>(&stream)) == 0;
}

// Lets other threads run, because an entry point may wait for the GPU.
struct WithoutTheGil {
  void* const thread = PyEval_SaveThread();
  ~WithoutTheGil() { PyEval_RestoreThread(thread); }
};

// Returns the status of `work`, which calls entry points of `device`. Check for a Python error.
template <typename Work>
int on_device(int64_t device, const Work& work) {
  const auto unlocked = [&] { return WithoutTheGil(), work(); };
  int status = unlocked();
  if (status != vortex::bind::kOtherDevice) return status;
  const Owned index(PyLong_FromLongLong(device));
  const Owned before(PyObject_CallFunctionObjArgs(given.enter_device, (PyObject*)index, nullptr));
  if (!before) return status;
  status = unlocked();
  const Owned ignored(PyObject_CallFunctionObjArgs(given.leave_device, (PyObject*)before, nullptr));
  return status;
}

// A template's vortex_call_N; see vortex/bind.cuh.
using Call = int (*)(const int64_t* fixed, const int64_t* live);
constexpr int kHeadWords = 8;

}  // namespace launcher
