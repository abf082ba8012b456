// A stand-in for the CUDA runtime and driver, loaded with LD_PRELOAD.
//
// It has two sm_90 GPUs whose memory is the host's. Kernels do nothing, so no result may be checked
// on it. Real torch makes CUDA tensors there, and our launches are written to a log.
// build.py adds every other function that torch imports, as one that succeeds and does nothing.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>

namespace {

constexpr int kDevices = 2, kMostSharedBytes = 227 * 1024, kSharedBytesUnasked = 48 * 1024;
// The size of a kernel's first argument is not known here. It lies on the stack, so more can be
// read.
constexpr int kLoggedBytes = 2048;
constexpr size_t kMemoryBytes = size_t{80} << 30;

thread_local int current_device = 0;
std::atomic<bool> has_context[kDevices];

// Kernels are registered before main and after it, so this is never destroyed.
struct Registry {
  std::mutex mutex;
  std::map<const void*, std::string> names;
  std::map<std::pair<const void*, int>, size_t> allowed_shared_bytes;  // by kernel and device
  std::map<cudaStream_t, int> stream_devices;
  std::string log;
};
Registry& registry() {
  static Registry* const only = new Registry;
  return *only;
}

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
thread_local Configuration pushed;  // by <<<...>>>

cudaError_t use_device() {
  has_context[current_device] = true;
  return cudaSuccess;
}

template <typename Value, typename Given>
cudaError_t give(Value* to, Given value) {
  *to = Value(value);
  return cudaSuccess;
}

bool is_torchs(const void* kernel) {
  Dl_info library;
  return !dladdr(kernel, &library) || std::strstr(library.dli_fname, "libtorch");
}

// Refuses what a real GPU would: another device's stream, or shared memory that was not asked for.
cudaError_t launch(const void* kernel, void** arguments, size_t shared_bytes, cudaStream_t stream) {
  use_device();
  if (is_torchs(kernel)) return cudaSuccess;
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  if (stream && all.stream_devices[stream] != current_device) return cudaErrorInvalidResourceHandle;
  if (shared_bytes > kSharedBytesUnasked &&
      shared_bytes > all.allowed_shared_bytes[{kernel, current_device}]) {
    return cudaErrorInvalidValue;
  }
  std::ostringstream line;
  line << all.names[kernel] << ' ' << current_device << ' ' << uintptr_t(stream) << ' ';
  line << std::hex << std::setfill('0');
  for (int i = 0; i < kLoggedBytes; ++i) {
    line << std::setw(2) << (arguments ? +static_cast<const unsigned char*>(arguments[0])[i] : 0);
  }
  all.log += line.str() + '\n';
  return cudaSuccess;
}

int do_nothing() { return 0; }

}  // namespace

extern "C" {

// For the tests. The log has a line for each launch since the last call: kernel, device, stream,
// and the bytes from its first argument on.
const char* fake_take_log() {
  static std::string taken;
  const std::lock_guard lock(registry().mutex);
  taken = std::exchange(registry().log, {});
  return taken.c_str();
}
int fake_has_context(int device) { return has_context[device]; }

// Devices and contexts. Since CUDA 12, cudaSetDevice opens the context.
cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return use_device();
}
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, has_context[device].load());
}
int cuCtxGetCurrent(void** context) {
  return give(context, has_context[current_device] ? &has_context[current_device] : nullptr);
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  if (found) *found = cudaDriverEntryPointSuccess;
  void* const own = dlsym(RTLD_DEFAULT, name);
  return give(function, own ? own : reinterpret_cast<void*>(do_nothing));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "Fake GPU");
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->totalGlobalMem = kMemoryBytes;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = kSharedBytesUnasked;
  properties->sharedMemPerBlockOptin = kMostSharedBytes;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxGridSize[axis] = axis == 0 ? INT32_MAX : 65535;
    properties->maxThreadsDim[axis] = axis == 2 ? 64 : 1024;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  static const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrMultiProcessorCount, 132},
      {cudaDevAttrComputeCapabilityMajor, 9},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMostSharedBytes}};
  return give(value, known.count(which) ? known.at(which) : 0);
}

// Memory. Pages that nothing touches cost nothing.
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  return *memory == MAP_FAILED ? cudaErrorMemoryAllocation : use_device();
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  return give(memory, std::calloc(bytes + 1, 1));
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return give(free, *total = kMemoryBytes);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

// Streams and events. Nothing is ever being captured.
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -3);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const std::lock_guard lock(registry().mutex);
  *stream = static_cast<cudaStream_t>(std::malloc(1));
  registry().stream_devices[*stream] = current_device;
  return use_device();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return give(status, cudaStreamCaptureStatusNone);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, std::malloc(1));
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return give(ms, 1); }

// Kernels.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  const std::lock_guard lock(registry().mutex);
  registry().names[kernel] = name;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  return give(handle, kernel);
}
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return use_device();
  if (value > kMostSharedBytes) return cudaErrorInvalidValue;
  const std::lock_guard lock(registry().mutex);
  registry().allowed_shared_bytes[{kernel, current_device}] = value;
  return use_device();
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return use_device();
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return give(blocks, 1);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t bytes, cudaStream_t stream) {
  pushed = {grid, block, bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* bytes,
                                       cudaStream_t* stream) {
  *grid = pushed.grid, *block = pushed.block, *bytes = pushed.shared_bytes;
  return give(stream, pushed.stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t bytes,
                             cudaStream_t stream) {
  return launch(kernel, arguments, bytes, stream);
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t bytes,
                               cudaStream_t stream) {
  return launch(kernel, arguments, bytes, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch(kernel, arguments, config->dynamicSmemBytes, config->stream);
}

}  // extern "C"
