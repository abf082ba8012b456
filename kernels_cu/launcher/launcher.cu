// The native launcher: three Python functions that stand between a call and its entry points.
//
// It holds no kernel. It is built and cached as any template is, and loaded once by
// jit/binding/launcher.py, so that the templates' own libraries know nothing of Python.

#include "checked_call.cuh"
#include "program.cuh"
#include "signature.cuh"

// Returns (call, signature, run).
VORTEX_EXPORT PyObject* vortex_launcher(const launcher::Given* given) {
  static PyMethodDef methods[] = {{"call", launcher::call, kPyFastCall},
                                  {"signature", launcher::signature, kPyFastCall},
                                  {"run", launcher::run, kPyFastCall}};
  launcher::given = *given;
  const auto made = [&](int i) { return PyCFunction_NewEx(methods + i, nullptr, nullptr); };
  return Py_BuildValue("(NNN)", made(0), made(1), made(2));
}
