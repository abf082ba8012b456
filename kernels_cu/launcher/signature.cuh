// All that a plan may depend on in a call's tensors and options, as the key that it is filed under.
#pragma once

#include "python.cuh"

namespace launcher {

constexpr int kMostTensors = 24, kMostAxes = 8, kMostLengths = 4, kMostTypes = 48;
constexpr int64_t kHugeStride = int64_t{1} << 39;

// Marks the length axes of one tensor, as LiveAxes in jit/binding/launcher.py does.
struct LiveAxes {
  uint8_t granule;    // The key says if strides are multiples of this. With 0, it holds them.
  uint8_t length[3];  // For the last axis and the two before it: which length, from 1, or 0.
};

inline bool is_multiple(int64_t number, int power_of_two) { return !(number & (power_of_two - 1)); }

// TMA can read 16-bit elements in runs of eight, so that counts as well as the granule.
inline int alignment_class(const Tensor& tensor, int64_t number, int granule) {
  return is_multiple(number, granule) + (tensor.dtype_bits == 16 && is_multiple(number, 8));
}

// In place of the stride: what decides whether the tensor can be read as it lies, and its order.
inline int64_t stride_class(const Tensor& tensor, int axis, int granule) {
  const int64_t stride = tensor.stride[axis];
  int outer = 0;
  for (int other = 0; other < tensor.rank; ++other) outer += tensor.stride[other] > stride;
  return (stride == 0) | (stride == 1) << 1 | alignment_class(tensor, stride, granule) << 2 |
         (stride >= kHugeStride) << 4 | outer << 5;
}

// From a tensor's first byte to the end of its last. As `extent` in ops/overlap.py.
struct Extent {
  int64_t begin, end;
};

inline Extent extent_of(const Tensor& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.size[axis] == 0) return {};
    last += (tensor.size[axis] - 1) * tensor.stride[axis];
  }
  const int bytes = tensor.dtype_bits * tensor.dtype_lanes / 8;
  return {tensor.address(), tensor.address() + (last + 1) * bytes};
}

inline bool needs_gradient(PyObject* tensor) {
  return Owned(PyObject_GetAttr(tensor, given.requires_grad)) != given.no &&
         Owned(PyObject_CallFunctionObjArgs(given.is_grad_enabled, nullptr)) != given.no;
}

// 1 == 1.0 == True, but not all three are accepted everywhere, so a key holds the types too. Their
// addresses will do, as it also holds the values. False if there are too many.
inline bool write_types(PyObject* tuple, int64_t*& word, const int64_t* end) {
  for (int i = 0, count = PyTuple_Size(tuple); i < count; ++i) {
    PyObject* const value = PyTuple_GetItem(tuple, i);
    if (word == end) return false;
    *word++ = 0;
    if (value == given.none || value == given.no) continue;  // Most are, and this saves two calls.
    const Owned type(PyObject_Type(value));
    word[-1] = reinterpret_cast<int64_t>(static_cast<PyObject*>(type));
    if (type == given.tuple_class && !write_types(value, word, end)) return false;
  }
  return true;
}

// signature(tensors, live_axes, *options) returns (key, lengths), or (None, None) if a tensor is
// not plain. With None for `live_axes`, all sizes and strides are exact, and the key says which
// extents meet. Otherwise the first axis that has each length gives it, and the key only says that
// the others agree. Each of the `options` is a tuple.
inline PyObject* signature(PyObject*, PyObject* const* arguments, int64_t argument_count) {
  const int count = PyTuple_Size(arguments[0]);
  const auto* live = arguments[1] == given.none
                         ? nullptr
                         : reinterpret_cast<const LiveAxes*>(PyBytes_AsString(arguments[1]));
  int64_t words[kMostTensors * (2 + 2 * kMostAxes) + kMostTypes], *word = words;
  int64_t lengths[kMostLengths] = {-1, -1, -1, -1};
  Extent extents[kMostTensors] = {};
  int known = 0;
  for (int i = 0; i < count; ++i) {
    PyObject* const value = PyTuple_GetItem(arguments[0], i);
    if (value == given.none) continue;
    Tensor tensor;
    if (i >= kMostTensors || !is_ordinary(value) || !read_plain(value, tensor) ||
        tensor.rank > kMostAxes) {
      PyErr_Clear();
      return PyTuple_Pack(2, given.none, given.none);
    }
    int64_t meets = 0;
    if (!live) {
      const auto [begin, end] = extents[i] = extent_of(tensor);
      for (int j = 0; j < i; ++j) meets |= (begin < extents[j].end && extents[j].begin < end) << j;
    }
    *word++ = i | tensor.rank << 8 | (tensor.address() & 15) << 16 | needs_gradient(value) << 20 |
              !has_class(value, given.tensor_class) << 21 | int64_t{tensor.dtype_code} << 24 |
              int64_t{tensor.dtype_bits} << 32 | meets << 40;
    *word++ = int64_t{tensor.device_type} << 32 | uint32_t(tensor.device);
    for (int axis = 0; axis < tensor.rank; ++axis) {
      int64_t size = tensor.size[axis];
      const int back = tensor.rank - 1 - axis, which = live && back < 3 ? live[i].length[back] : 0;
      if (which && lengths[which - 1] < 0) lengths[which - 1] = size;
      if (which > known) known = which;
      const bool agrees = which && size > 1 && size == lengths[which - 1];
      *word++ =
          agrees ? -1 - (back == 0 ? alignment_class(tensor, size, live[i].granule) : 0) : size;
      const int granule = live ? live[i].granule : 0;
      *word++ = granule ? stride_class(tensor, axis, granule) : tensor.stride[axis];
    }
  }

  const Owned key(PyTuple_New(argument_count - 1));
  if (!key || PyErr_Occurred()) return nullptr;
  const int64_t* const end = word + kMostTypes;
  for (int at = 2; at < argument_count; ++at) {
    PyTuple_SetItem(key, at - 1, shared(arguments[at]));
    if (!write_types(arguments[at], word, end)) return PyTuple_Pack(2, given.none, given.none);
  }
  PyTuple_SetItem(key, 0,
                  PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), 8 * (word - words)));
  return pair_of(key, Owned(tuple_of(lengths, known)));
}

}  // namespace launcher
