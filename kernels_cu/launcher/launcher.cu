// The native launcher: three Python functions that stand between a call and its entry points.
//
// It holds no kernel. It is built and cached as any template is, and loaded once by
// jit/binding/launcher.py, so that the templates' own libraries know nothing of Python.

#include "checked_call.cuh"
#include "program.cuh"
#include "signature.cuh"

// Returns (call, signature, run).
VORTEX_EXPORT PyObject* vortex_launcher(const launcher::Given* given) {
  constexpr int kFastCall = 0x80;
  static PyMethodDef methods[] = {{"call", launcher::call, kFastCall},
                                  {"signature", launcher::signature, kFastCall},
                                  {"run", launcher::run, kFastCall}};
  launcher::given = *given;
  const auto made = [&](int i) { return PyCFunction_NewEx(methods + i, nullptr, nullptr); };
  return Py_BuildValue("(NNN)", made(0), made(1), made(2));
}
