// Checks one call of an entry point against its C++ signature, packs it, and makes it.
//
// The checks are here, and the words of each refusal in jit/binding/function.py and parameters.py.
#pragma once

#include <alloca.h>

#include <cmath>
#include <cstring>

#include "python.cuh"

namespace launcher {

enum Kind {
  kUnsupported,
  kSwitch,
  kInteger,
  kReal,
  kVector,
  kStruct,
  kPointer,
  kDense,
  kView,
  kOptionalView
};
enum Refusal {
  kAccepted,
  // Faults of the call. The detail is a parameter, a device, or the entry point's status.
  kCount,
  kGeometry,
  kSharedBytes,
  kGrid,
  kBlock,
  kThreads,
  kDevice,
  kArch,
  kFailed,
  // Faults of the parameter that the detail names.
  kValue,
  kOverflow,
  kClass,
  kDtype,
  kNotPlain,
  kRank,
  kNotContiguous,
  kNotDense,
  kOtherOrder,
  kPartVector,
  kMisaligned,
};

struct Parameter {
  int64_t kind;
  PyObject* dtype;        // None for any
  int64_t element_bytes;  // 0 for any
  int64_t rank;
  int64_t writable;
  int64_t lanes;
  int64_t alignment;
  int64_t lowest;
  uint64_t highest;
  double largest;
};

struct Function {
  Call call;
  int64_t is_kernel;
  int64_t count;
  const Parameter* parameters;
  int64_t fixed_words;
  uint64_t devices;            // one bit for each that has the architecture
  int64_t latest[kHeadWords];  // The head of the last call that reached the entry point.
};

inline bool read_integer(PyObject* value, int64_t lowest, uint64_t highest, int64_t& word) {
  if (!has_class(value, given.int_class)) {
    if (!is_instance(value, given.integral)) return false;
    const Owned number(PyNumber_Long(value));
    return !raised() && read_integer(number, lowest, highest, word);
  }
  word = lowest < 0 ? PyLong_AsLongLong(value) : PyLong_AsUnsignedLongLong(value);
  if (word == -1 && raised()) return false;
  return lowest < 0 ? word >= lowest && word <= int64_t(highest)
                    : uint64_t(word) >= uint64_t(lowest) && uint64_t(word) <= highest;
}

inline bool read_dims(PyObject* value, int lowest, const uint64_t (&limits)[3], int64_t* dims) {
  dims[1] = dims[2] = 1;
  if (has_class(value, given.int_class) || !is_instance(value, given.sequence)) {
    return read_integer(value, lowest, limits[0], dims[0]);
  }
  const Owned items(PySequence_Tuple(value));
  const int64_t count = raised() ? 0 : PyTuple_Size(items);
  bool valid = count >= 1 && count <= 3;
  for (int i = 0; valid && i < count; ++i) {
    valid = read_integer(PyTuple_GetItem(items, i), lowest, limits[i], dims[i]);
  }
  return valid;
}

// `head` is the device, the grid, the block and the shared bytes.
inline Refusal read_geometry(const Function& function, PyObject* grid, PyObject* block,
                             PyObject* shared_bytes, int64_t* head) {
  if (!function.is_kernel) {
    const bool absent = grid == given.none && block == given.none && !PyObject_IsTrue(shared_bytes);
    return !raised() && absent ? kAccepted : kGeometry;
  }
  if (!read_integer(shared_bytes, 0, INT32_MAX, head[7])) return kSharedBytes;
  if (!read_dims(grid, 0, {INT32_MAX, 65535, 65535}, head + 1)) return kGrid;
  if (!read_dims(block, 1, {1024, 1024, 64}, head + 4)) return kBlock;
  return head[4] * head[5] * head[6] > 1024 ? kThreads : kAccepted;
}

inline Refusal read_scalar(const Parameter& parameter, PyObject* value, int64_t& word) {
  if (parameter.kind == kInteger) {
    return read_integer(value, parameter.lowest, parameter.highest, word) ? kAccepted : kValue;
  }
  if (parameter.kind == kSwitch) {
    word = value == given.yes;
    return word || value == given.no ? kAccepted : kValue;
  }
  if (parameter.kind != kReal ||
      !(has_class(value, given.float_class) || is_instance(value, given.real))) {
    return kValue;
  }
  const double real = PyFloat_AsDouble(value);
  std::memcpy(&word, &real, sizeof(real));
  return raised() || (std::fabs(real) > parameter.largest && !std::isinf(real)) ? kOverflow
                                                                                : kAccepted;
}

// Python has packed a vector or a struct.
inline Refusal read_bytes(const Parameter& parameter, PyObject* value, int64_t*& word) {
  char* bytes;
  int64_t count;
  if (PyBytes_AsStringAndSize(value, &bytes, &count) != 0 || count != parameter.element_bytes)
    return kValue;
  std::memcpy(word, bytes, count);
  word += (count + 7) / 8;
  return kAccepted;
}

inline int64_t elements_of(const Tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= tensor.size[axis];
  return count;
}

// Whether the axes can be put in an order that makes it contiguous.
inline bool is_dense(const Tensor& tensor) {
  for (int64_t covered = 1, all = elements_of(tensor); covered < all;) {
    int axis = 0;
    while (axis < tensor.rank && (tensor.size[axis] == 1 || tensor.stride[axis] != covered)) ++axis;
    if (axis == tensor.rank) return false;
    covered *= tensor.size[axis];
  }
  return true;
}

inline bool differ_in_order_alone(const Tensor& one, const Tensor& other) {
  bool differ = false;
  if (one.rank != other.rank || elements_of(one) == 0) return false;
  for (int axis = 0; axis < one.rank; ++axis) {
    if (one.size[axis] != other.size[axis]) return false;
    differ |= one.size[axis] > 1 && one.stride[axis] != other.stride[axis];
  }
  return differ;
}

// The arguments before `index` have been checked.
inline bool has_another_order(const Function& function, PyObject* values, int index,
                              const Tensor& tensor) {
  for (int i = 0; i < index; ++i) {
    PyObject* const value = PyTuple_GetItem(values, i);
    Tensor earlier;
    if (function.parameters[i].kind == kDense && value != given.none &&
        read_plain(value, earlier) && differ_in_order_alone(tensor, earlier))
      return true;
  }
  return false;
}

inline bool is_contiguous(const Tensor& tensor) {
  bool dense = true;
  int64_t step = 1;
  for (int axis = tensor.rank - 1; axis >= 0; step *= tensor.size[axis--]) {
    dense &= tensor.size[axis] == 1 || tensor.stride[axis] == step;
  }
  return dense || step == 0;
}

inline Refusal read_tensor(const Parameter& parameter, PyObject* value, Tensor& tensor) {
  if (!is_ordinary(value)) return kClass;
  const bool typed = parameter.dtype != given.none;
  if (typed && Owned(PyObject_GetAttr(value, given.dtype)) != parameter.dtype) return kDtype;
  if (!read_plain(value, tensor)) return kNotPlain;
  const int bytes = tensor.dtype_bits * tensor.dtype_lanes / 8;
  if (parameter.element_bytes && parameter.element_bytes != bytes) return kDtype;
  if (parameter.kind >= kView) return tensor.rank == parameter.rank ? kAccepted : kRank;
  if (parameter.kind == kPointer && !is_contiguous(tensor)) return kNotContiguous;
  if (parameter.kind == kDense && !is_dense(tensor)) return kNotDense;
  if (parameter.lanes == 1) return kAccepted;
  if (elements_of(tensor) % parameter.lanes) return kPartVector;
  return tensor.address() % parameter.alignment ? kMisaligned : kAccepted;
}

inline PyObject* refuse(Refusal refusal, int64_t detail = 0) {
  PyErr_Clear();
  return Py_BuildValue("(iL)", refusal, static_cast<long long>(detail));
}

// Autograd must learn that a saved tensor has changed.
inline bool mark_written(const Function& function, PyObject* values) {
  for (int i = 0; i < function.count; ++i) {
    PyObject* value = PyTuple_GetItem(values, i);
    if (!function.parameters[i].writable || value == given.none) continue;
    const Owned one(PyTuple_Pack(1, value));
    if (!Owned(PyObject_CallFunctionObjArgs(given.increment_version, (PyObject*)one, nullptr)))
      return false;
  }
  return true;
}

// call(function, values, grid, block, shared_bytes, only_pack, extras). Returns None, or
// (refusal, detail), or with `only_pack` the fixed words. `extras` are as in vortex/bind.cuh.
inline PyObject* call(PyObject*, PyObject* const* arguments, int64_t) {
  Function& function = *static_cast<Function*>(PyLong_AsVoidPtr(arguments[0]));
  PyObject* const values = arguments[1];
  if (PyTuple_Size(values) != function.count) return refuse(kCount);
  const int64_t words = function.fixed_words + 1 + function.count;
  int64_t* const fixed = static_cast<int64_t*>(std::memset(alloca(8 * words), 0, 8 * words));
  int64_t* const live = fixed + function.fixed_words;
  if (const Refusal refusal =
          read_geometry(function, arguments[2], arguments[3], arguments[4], fixed)) {
    return refuse(refusal);
  }
  fixed[7] |= PyLong_AsLongLong(arguments[6]);

  int64_t *word = fixed + kHeadWords, *address = live + 1, device = -1, elsewhere = -1;
  for (int i = 0; i < function.count; ++i) {
    const Parameter& parameter = function.parameters[i];
    PyObject* const value = PyTuple_GetItem(values, i);
    if (parameter.kind < kPointer) {
      const Refusal refusal = parameter.kind < kVector ? read_scalar(parameter, value, *word++)
                                                       : read_bytes(parameter, value, word);
      if (refusal) return refuse(refusal, i);
      continue;
    }
    if (value != given.none || parameter.kind == kView) {
      Tensor tensor;
      if (const Refusal refusal = read_tensor(parameter, value, tensor)) return refuse(refusal, i);
      if (parameter.kind == kDense && has_another_order(function, values, i, tensor))
        return refuse(kOtherOrder, i);
      if (device < 0) device = tensor.device;
      if (elsewhere < 0 && (tensor.device_type != kCuda || tensor.device != device)) elsewhere = i;
      *address = tensor.address();
      std::memcpy(word, tensor.size, 8 * parameter.rank);
      std::memcpy(word + parameter.rank, tensor.stride, 8 * parameter.rank);
    }
    ++address;
    word += 2 * parameter.rank;
  }
  if (elsewhere >= 0) return refuse(kDevice, elsewhere);
  if (device < 0) {
    const Owned current(PyObject_CallFunctionObjArgs(given.current_device, nullptr));
    if (!current) return nullptr;
    device = PyLong_AsLongLong(current);
  }
  if (device >= 64 || (device >= 0 && !(function.devices >> device & 1)))
    return refuse(kArch, device);
  fixed[0] = device;
  if (arguments[5] == given.yes) {
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(fixed), 8 * function.fixed_words);
  }

  if (!read_stream(device, live[0])) return nullptr;
  const int status = on_device(device, [&] { return function.call(fixed, live); });
  if (PyErr_Occurred()) return nullptr;
  std::memcpy(function.latest, fixed, sizeof(function.latest));
  if (status) return refuse(kFailed, status);
  return mark_written(function, values) ? shared(given.none) : nullptr;
}

}  // namespace launcher
