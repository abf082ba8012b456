// Runs all the steps of one call: works out the sizes, allocates, and calls each entry point.
//
// jit/binding/program.py writes a program as 64-bit words: a Head, then for each value an Operation
// and its operands, then the calls. An operand that is a value is the place of an earlier one.
#pragma once

#include <alloca.h>

#include <algorithm>

#include "python.cuh"
#include "signature.cuh"

namespace launcher {

enum Operation {
  kConstant,  // the number
  kAddress,   // the tensor
  kSize,      // the tensor, the axis
  kStride,    // the same
  kAdd,
  kMultiply,
  kDivide,
  kMinimum,
  kMaximum,   // two values
  kAllocate,  // the buffer, a dict of keywords, the rank, the sizes, the strides; gives the address
};

struct Head {
  int64_t device;
  int64_t values;
  int64_t
      calls;  // Each: the function, the counts of its fixed and live words, and a value for each.
  int64_t outputs;  // The first buffers are returned. Those that were never allocated are None.
  int64_t most_words;
};

constexpr int kMostBuffers = 16, kMostInputs = 74;

// Returns null after a Python error.
inline PyObject* allocate(PyObject* allocator, const int64_t*& code, const int64_t* values) {
  PyObject* const keywords = reinterpret_cast<PyObject*>(*code++);
  const int rank = *code++;
  int64_t numbers[2 * kMostAxes];
  for (int i = 0; i < 2 * rank; ++i) numbers[i] = values[*code++];
  const Owned layout(
      pair_of(Owned(tuple_of(numbers, rank)), Owned(tuple_of(numbers + rank, rank))));
  return layout ? PyObject_Call(allocator, layout, keywords) : nullptr;
}

// run(program, tensors, allocator) returns the outputs, or [which call failed, its status]. It
// checks nothing: the tensors' signature must be the one that the program was made for.
inline PyObject* run(PyObject*, PyObject* const* arguments, int64_t) {
  const Head& head = *reinterpret_cast<const Head*>(PyBytes_AsString(arguments[0]));
  const int64_t* code = reinterpret_cast<const int64_t*>(&head + 1);
  Tensor tensors[kMostInputs];
  for (int i = 0, count = PyTuple_Size(arguments[1]); i < count; ++i) {
    PyObject* const value = PyTuple_GetItem(arguments[1], i);
    if (value != given.none && given.exchange->view(value, &tensors[i])) return nullptr;
  }

  Owned buffers[kMostBuffers];
  int64_t* const values = static_cast<int64_t*>(alloca(8 * (head.values + head.most_words)));
  for (int64_t* value = values; value < values + head.values; ++value) {
    const int64_t operation = *code++, a = *code++;
    switch (operation) {
      case kConstant:
        *value = a;
        break;
      case kAddress:
        *value = tensors[a].address();
        break;
      case kSize:
        *value = tensors[a].size[*code++];
        break;
      case kStride:
        *value = tensors[a].stride[*code++];
        break;
      case kAdd:
        *value = values[a] + values[*code++];
        break;
      case kMultiply:
        *value = values[a] * values[*code++];
        break;
      case kDivide:
        *value = values[a] / values[*code++];
        break;
      case kMinimum:
        *value = std::min(values[a], values[*code++]);
        break;
      case kMaximum:
        *value = std::max(values[a], values[*code++]);
        break;
      case kAllocate:
        Tensor buffer;
        buffers[a].reset(allocate(arguments[2], code, values));
        if (!buffers[a] || given.exchange->view(buffers[a], &buffer)) return nullptr;
        *value = buffer.address();
    }
  }

  int64_t stream, *const words = values + head.values;
  if (!read_stream(head.device, stream)) return nullptr;
  int at = 0;
  const int status = on_device(head.device, [&] {
    const int64_t* next = code;
    for (at = 0; at < head.calls; ++at) {
      const Call call = reinterpret_cast<Call>(*next++);
      const int64_t fixed = *next++, live = *next++;
      for (int i = 0; i < fixed + live; ++i) words[i] = values[*next++];
      words[fixed] = stream;
      if (const int failure = call(words, words + fixed)) return failure;
    }
    return 0;
  });
  if (PyErr_Occurred()) return nullptr;
  if (status) return Py_BuildValue("[ii]", at, status);
  PyObject* const outputs = PyTuple_New(head.outputs);
  for (int i = 0; outputs && i < head.outputs; ++i) {
    PyTuple_SetItem(outputs, i, shared(buffers[i] ? buffers[i] : given.none));
  }
  return outputs;
}

}  // namespace launcher
