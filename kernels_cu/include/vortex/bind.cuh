// The C boundary that the loader puts behind every template. Not for use in a template.
//
// Each entry point exports two functions. vortex_describe_N reports its parameter types, so that
// Python can check a call. vortex_call_N takes two arrays of 64-bit words:
// - fixed: device, grid[3], block[3], Extras, then the values and the views' sizes and strides
// - live: stream, then each tensor's address
// A kernel also exports vortex_fit_N, which reports how it fits a GPU.
// The Python half is vortex_kernels/jit/binding.
#pragma once

#include <cxxabi.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include <vortex/bind_parameters.cuh>
#include <vortex/launch.cuh>

// The loader finds entry points in the preprocessed text, so this must leave a trace there that
// changes nothing. See jit/build/text/preprocessed.py.
#undef VORTEX_ENTRY
#define VORTEX_ENTRY _Pragma("GCC diagnostic ignored \"-Wendif-labels\"")

namespace vortex::bind {

// The status of a call that threw, and what it threw. An exception would abort Python.
constexpr int kThrew = INT32_MIN;
inline thread_local char thrown[4096];

inline int note_exception(const char* message) {
  char* type = abi::__cxa_demangle(abi::__cxa_current_exception_type()->name(), 0, 0, 0);
  std::snprintf(thrown, sizeof(thrown), "%s: %s", type ? type : "an exception", message);
  std::free(type);
  return kThrew;
}

template <typename Call>
int catching(const Call& call) {
  try {
    return call();
  } catch (const std::exception& exception) {
    return note_exception(exception.what());
  } catch (const char* message) {
    return note_exception(message);
  } catch (abi::__forced_unwind&) {  // The thread is being ended.
    throw;
  } catch (...) {
    return note_exception("not a std::exception, so it has no message");
  }
}

// The status of a call that did nothing, because its device is not the current one. The caller
// switches through torch, which can switch back without opening a context on the first device.
constexpr int kOtherDevice = INT32_MIN + 1;

// A negative `device` means that the machine has no GPU.
template <typename Call>
int on_device(int device, const Call& call) {
  if (device < 0) return catching(call);
  int current;
  VORTEX_TRY(cudaGetDevice(&current));
  if (current != device) return kOtherDevice;
  const int status = catching(call);
  // A failed launch is reported here. Left set, it would be blamed on torch's next kernel.
  const cudaError_t unreported = cudaGetLastError();
  return status != cudaSuccess ? status : unreported;
}

struct Fit {
  int max_threads;
  int max_shared_bytes;  // dynamic
  int resident_blocks;   // on one SM, for the launch that was asked about; 0 if it is past a limit
};

template <auto Kernel>
int fit(int device, int threads, int shared_bytes, Fit* out) {
  return on_device(device, [&] {
    cudaFuncAttributes kernel;
    int shared_limit;
    VORTEX_TRY(cudaFuncGetAttributes(&kernel, Kernel));
    VORTEX_TRY(
        cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    *out = {kernel.maxThreadsPerBlock, shared_limit - static_cast<int>(kernel.sharedSizeBytes), 0};
    if (threads > out->max_threads || shared_bytes > out->max_shared_bytes) return cudaSuccess;
    VORTEX_TRY(allow_shared_memory<Kernel>(shared_bytes));
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&out->resident_blocks, Kernel, threads,
                                                         shared_bytes);
  });
}

// The last word of a call's head. All but the shared bytes are zero in an ordinary launch.
struct Extras {
  int32_t shared_bytes;
  uint8_t cluster[3];
  bool cooperative;
};

template <auto Kernel, typename... Values>
cudaError_t launch_from(const int64_t* head, cudaStream_t stream, const Values&... values) {
  Extras extras;
  std::memcpy(&extras, head + 7, sizeof(extras));
  const dim3 grid(head[1], head[2], head[3]), block(head[4], head[5], head[6]);
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return cudaSuccess;
  VORTEX_TRY(allow_shared_memory<Kernel>(extras.shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (const auto [x, y, z] = extras.cluster; x != 0) {
    constexpr int kPortableBlocks = 8;
    if (x * y * z > kPortableBlocks)
      VORTEX_TRY(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {x, y, z};
  }
  if (extras.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  }
  const cudaLaunchConfig_t config = {grid,   block,      static_cast<size_t>(extras.shared_bytes),
                                     stream, attributes, count};
  return cudaLaunchKernelEx(&config, Kernel, values...);
}

template <auto Function, bool IsKernel, typename... Types>
struct Binding {
  static int describe(Description* out) {
    if (out) ((*out++ = ParameterFor<Types>::kDescription), ...);
    return sizeof...(Types);
  }

  static int call(const int64_t* fixed, const int64_t* live) {
    if constexpr (((ParameterFor<Types>::kDescription.kind != kUnsupported) && ...)) {
      return on_device(static_cast<int>(fixed[0]), [&] {
        [[maybe_unused]] Words words = {fixed + 8, live + 1};
        // Braces, because only they fix the order in which the arguments are read.
        return Invoke{fixed, reinterpret_cast<cudaStream_t>(live[0]),
                      ParameterFor<Types>::read(words)...}
            .status;
      });
    } else {
      return cudaErrorNotSupported;
    }
  }

 private:
  struct Invoke {
    template <typename... Values>
    Invoke(const int64_t* fixed, cudaStream_t stream, Values... values) {
      if constexpr (IsKernel) {
        status = launch_from<Function>(fixed, stream, values...);
      } else {
        status = Function(values..., stream);
      }
    }
    cudaError_t status;
  };
};

template <auto Kernel, typename... Types>
Binding<Kernel, true, Types...> bind_kernel(void (*)(Types...));

// Moves parameter types from Rest to Taken until only the stream is left.
template <auto Function, typename Taken, typename... Rest>
struct WithoutStream {
  static_assert(sizeof(Taken*) == 0, "the last parameter of a VORTEX_ENTRY must be a cudaStream_t");
};
template <auto Function, typename... Taken>
struct WithoutStream<Function, void(Taken...), cudaStream_t> : Binding<Function, false, Taken...> {
};
template <auto Function, typename... Taken, typename First, typename Second, typename... Rest>
struct WithoutStream<Function, void(Taken...), First, Second, Rest...>
    : WithoutStream<Function, void(Taken..., First), Second, Rest...> {};

template <auto Function, typename Result, typename... Types>
auto bind_host(Result (*)(Types...)) {
  static_assert(std::is_same_v<Result, cudaError_t>, "a VORTEX_ENTRY must return cudaError_t");
  return WithoutStream<Function, void(), Types...>{};
}

}  // namespace vortex::bind

#define VORTEX_EXPORT extern "C" __attribute__((visibility("default")))

#define VORTEX_BIND(index, ...)                                                      \
  VORTEX_EXPORT int vortex_describe_##index(vortex::bind::Description* out) {        \
    return decltype(__VA_ARGS__)::describe(out);                                     \
  }                                                                                  \
  VORTEX_EXPORT int vortex_call_##index(const int64_t* fixed, const int64_t* live) { \
    return decltype(__VA_ARGS__)::call(fixed, live);                                 \
  }
#define VORTEX_BIND_KERNEL(index, name)                                           \
  VORTEX_BIND(index, vortex::bind::bind_kernel<name>(name))                       \
  VORTEX_EXPORT int vortex_fit_##index(int device, int threads, int shared_bytes, \
                                       vortex::bind::Fit* out) {                  \
    return vortex::bind::fit<name>(device, threads, shared_bytes, out);           \
  }
#define VORTEX_BIND_HOST(index, name) VORTEX_BIND(index, vortex::bind::bind_host<name>(name))

// `name` is a constant, and so a macro for its own name, unless a header has defined it anew.
#define VORTEX_TEXT_OF(...) #__VA_ARGS__
#define VORTEX_CHECK_UNCHANGED(name, text)                         \
  static_assert(__builtin_strcmp(VORTEX_TEXT_OF(name), text) == 0, \
                "a header of the system or the toolkit defines " text "; rename the constant");

VORTEX_EXPORT const char* vortex_error_text(int status) {
  if (status == vortex::bind::kThrew) return vortex::bind::thrown;
  return cudaGetErrorString(static_cast<cudaError_t>(status));
}
