// All that a plan may depend on in a call's tensors, as bytes for the key that it is filed under.
#pragma once

#include "python.cuh"

namespace launcher {

constexpr int kMostTensors = 16, kMostAxes = 8, kMostLengths = 4;
constexpr int64_t kHugeStride = int64_t{1} << 39;

// Of one tensor whose lengths are live. As LiveAxes in jit/binding/launcher.py.
struct LiveAxes {
  uint8_t granule;    // Of strides and the last axis, it counts whether they are multiples of this.
  uint8_t length[3];  // For the last axis and the two before it: which length, from 1, or 0.
};

// In place of the stride: what decides whether the tensor can be read as it lies, and its order.
inline int64_t stride_class(const Tensor& tensor, int axis, int granule) {
  const int64_t stride = tensor.stride[axis];
  int outer = 0;
  for (int other = 0; other < tensor.rank; ++other) outer += tensor.stride[other] > stride;
  return (stride == 0) | (stride == 1) << 1 | (stride % granule == 0) << 2 |
         (stride >= kHugeStride) << 3 | outer << 4;
}

// signature(tensors, live_axes) returns (bytes, lengths), or None if one is neither None nor a
// plain tensor. With None for `live_axes`, all sizes and strides are exact. Otherwise the first
// axis that has each length gives it, and the bytes only say that the others agree.
inline PyObject* signature(PyObject*, PyObject* const* arguments, int64_t) {
  const int count = PyTuple_Size(arguments[0]);
  const auto* live = arguments[1] == given.none
                         ? nullptr
                         : reinterpret_cast<const LiveAxes*>(PyBytes_AsString(arguments[1]));
  int64_t words[kMostTensors * (2 + 2 * kMostAxes)], *word = words;
  int64_t lengths[kMostLengths] = {-1, -1, -1, -1};
  int known = 0;
  for (int i = 0; i < count; ++i) {
    PyObject* const value = PyTuple_GetItem(arguments[0], i);
    if (value == given.none) continue;
    Tensor tensor;
    if (i >= kMostTensors || !is_ordinary(value) || !read_plain(value, tensor) ||
        tensor.rank > kMostAxes) {
      PyErr_Clear();
      return shared(given.none);
    }
    const bool needs_gradient = Owned(PyObject_GetAttr(value, given.requires_grad)) != given.no;
    PyErr_Clear();
    *word++ = i | tensor.rank << 8 | (tensor.address() & 15) << 16 | needs_gradient << 20 |
              !has_class(value, given.tensor_class) << 21 | int64_t{tensor.dtype_code} << 24 |
              int64_t{tensor.dtype_bits} << 32;
    *word++ = int64_t{tensor.device_type} << 32 | uint32_t(tensor.device);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      int64_t size = tensor.size[axis];
      const int back = tensor.rank - 1 - axis, which = live && back < 3 ? live[i].length[back] : 0;
      if (which && lengths[which - 1] < 0) lengths[which - 1] = size;
      if (which > known) known = which;
      const bool agrees = which && size > 1 && size == lengths[which - 1];
      *word++ = agrees ? -1 - (back == 0 && size % live[i].granule == 0) : size;
      *word++ = live ? stride_class(tensor, axis, live[i].granule) : tensor.stride[axis];
    }
  }
  PyObject* const bytes =
      PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), 8 * (word - words));
  return Py_BuildValue("(NN)", bytes, tuple_of(lengths, known));
}

}  // namespace launcher
