// The little that native code here uses of Python and of torch, declared so that it needs neither's
// headers and one binary serves all their versions: CPython's stable ABI, and DLPack's exchange
// table.
#pragma once

#include <cstdint>

struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, int64_t count);
  int flags;
  const char* doc;
};

// Weak, because they come from the running interpreter and not from a library that is linked.
#define FROM_PYTHON extern "C" __attribute__((weak, visibility("default")))
FROM_PYTHON char* PyBytes_AsString(PyObject*);
FROM_PYTHON int PyBytes_AsStringAndSize(PyObject*, char**, int64_t*);
FROM_PYTHON PyObject* PyBytes_FromStringAndSize(const char*, int64_t);
FROM_PYTHON PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
FROM_PYTHON PyObject* PyDict_New();
FROM_PYTHON int PyDict_SetItem(PyObject*, PyObject*, PyObject*);
FROM_PYTHON void PyErr_Clear();
FROM_PYTHON void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
FROM_PYTHON void PyErr_NormalizeException(PyObject**, PyObject**, PyObject**);
FROM_PYTHON PyObject* PyErr_Occurred();
FROM_PYTHON void PyErr_SetObject(PyObject*, PyObject*);
FROM_PYTHON void PyEval_RestoreThread(void*);
FROM_PYTHON void* PyEval_SaveThread();
FROM_PYTHON double PyFloat_AsDouble(PyObject*);
FROM_PYTHON PyObject* PyFloat_FromDouble(double);
FROM_PYTHON PyObject* PyImport_ImportModule(const char*);
FROM_PYTHON PyObject* PyList_New(int64_t);
FROM_PYTHON int PyList_Append(PyObject*, PyObject*);
FROM_PYTHON long long PyLong_AsLongLong(PyObject*);
FROM_PYTHON unsigned long long PyLong_AsUnsignedLongLong(PyObject*);
FROM_PYTHON void* PyLong_AsVoidPtr(PyObject*);
FROM_PYTHON PyObject* PyLong_FromLongLong(long long);
FROM_PYTHON PyObject* PyLong_FromUnsignedLongLong(unsigned long long);
FROM_PYTHON PyObject* PyNumber_Long(PyObject*);
FROM_PYTHON PyObject* PyObject_Call(PyObject*, PyObject*, PyObject*);
FROM_PYTHON PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
FROM_PYTHON PyObject* PyObject_CallNoArgs(PyObject*);
FROM_PYTHON PyObject* PyObject_GetAttr(PyObject*, PyObject*);
FROM_PYTHON PyObject* PyObject_GetAttrString(PyObject*, const char*);
FROM_PYTHON int PyObject_IsInstance(PyObject*, PyObject*);
FROM_PYTHON int PyObject_IsTrue(PyObject*);
FROM_PYTHON PyObject* PyObject_Type(PyObject*);
FROM_PYTHON PyObject* PySequence_Tuple(PyObject*);
FROM_PYTHON PyObject* PyTuple_GetItem(PyObject*, int64_t);
FROM_PYTHON PyObject* PyTuple_New(int64_t);
FROM_PYTHON PyObject* PyTuple_Pack(int64_t, ...);
FROM_PYTHON int PyTuple_SetItem(PyObject*, int64_t, PyObject*);
FROM_PYTHON int64_t PyTuple_Size(PyObject*);
FROM_PYTHON int PyType_IsSubtype(PyObject*, PyObject*);
FROM_PYTHON PyObject* PyUnicode_DecodeUTF8(const char*, int64_t, const char*);
FROM_PYTHON PyObject* Py_BuildValue(const char*, ...);
FROM_PYTHON void Py_DecRef(PyObject*);
FROM_PYTHON void Py_IncRef(PyObject*);
FROM_PYTHON int Py_IsInitialized();
#undef FROM_PYTHON

constexpr int kPyFastCall = 0x80;  // METH_FASTCALL

namespace vortex_dlpack {

// DLPack's DLTensor. Strides count elements.
struct Tensor {
  char* data;
  int32_t device_type;
  int32_t device;
  int32_t rank;
  uint8_t dtype_code;
  uint8_t dtype_bits;
  uint16_t dtype_lanes;
  const int64_t* size;
  const int64_t* stride;
  uint64_t byte_offset;

  int64_t address() const { return reinterpret_cast<int64_t>(data + byte_offset); }
};
constexpr int kCuda = 2, kComplex = 5;

// DLPackExchangeAPI, version 1.
struct Exchange {
  void* header[2];
  void* unused[3];
  int (*view)(PyObject* tensor, Tensor* out);
  int (*current_stream)(int device_type, int32_t device, void** out);
};

}  // namespace vortex_dlpack
