"""Entry points: what is bound, how arguments are checked, and launches."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

import vortex_kernels as vk

SOURCE = r"""
#include <cstdio>

__global__ void scale(T* __restrict__ out, const T* x, float factor, int64_t n) {
  const int64_t i = int64_t{blockIdx.x} * TILE_ROWS + threadIdx.x;
  if (i < n) out[i] = T(float(x[i]) * factor);
}

namespace outer::inner { namespace {
__global__ void __launch_bounds__(64, (1)) add(vortex::View<float, 2> out,
                                               vortex::OptionalView<const float, 2> extra) {
  const int row = blockIdx.y, column = threadIdx.x;
  if (column < out.size[1]) out(row, column) += extra.data ? extra(row, column) : 1;
}
} }

extern "C" __global__ void reverse(int* values, int count) {
  extern __shared__ int buffer[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) buffer[i] = values[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = buffer[count - 1 - i];
}

VORTEX_ENTRY cudaError_t scale_all(T* out, const T* x, int64_t n, cudaStream_t stream) {
  scale<<<(n + TILE_ROWS - 1) / TILE_ROWS, TILE_ROWS, 0, stream>>>(out, x, 3.f, n);
  return cudaGetLastError();
}

VORTEX_ENTRY cudaError_t show(int8_t a, uint64_t b, float c, double d, bool e, cudaStream_t) {
  printf("%d %lu %g %.17g %d\n", a, b, c, d, e);
  fflush(stdout);
  return cudaSuccess;
}

inline int next_call() { static int calls = 0; return ++calls; }
VORTEX_ENTRY cudaError_t count(cudaStream_t) { return cudaError_t(next_call()); }

// None of the rest can be called, and none of it may break the build.
struct Pair { int a, b; };
__global__ void takes_struct(Pair pair) {}
template <int N> __global__ void templated() {}
__global__ void overloaded(int) {}
__global__ void overloaded(float) {}
__global__ void declared_only(int);
// __global__ void in_comment() {}
const char* text = "__global__ void in_string() {}";
#define MAKE(name) __global__ void name() {}
#if 0
__global__ void left_out() {}
__global__ void either(int no) {}
#else
__global__ void either() {}
#endif
"""
TEMPLATE = vk.Template(SOURCE, name="entries")
GEOMETRY = {"grid": 1, "block": 32}


@pytest.fixture
def module():
    return TEMPLATE.specialize(T=torch.bfloat16, TILE_ROWS=256)


def test_only_plain_definitions_are_entry_points(module):
    expected = {"scale", "add", "reverse", "scale_all", "show", "count", "takes_struct", "either"}
    public = {name for name in dir(module) if not name.startswith("_")}
    assert public == expected | {"template", "constants", "resources", "ptx", "sass"}
    with pytest.raises(AttributeError, match=r"no entry point is named templated.*scale"):
        module.templated()


def test_scalars_arrive_whole(module, capfd):
    module.show(-128, 2**64 - 1, 2, 0.1, True)
    assert capfd.readouterr().out == "-128 18446744073709551615 2 0.10000000000000001 1\n"


def test_specialisations_share_no_statics(module):
    other = TEMPLATE.specialize(T=torch.float32, TILE_ROWS=32)
    for each, calls in ((module, 1), (module, 2), (other, 1)):
        with pytest.raises(RuntimeError, match=f"CUDA error {calls}:"):
            each.count()


X = torch.zeros(4, 4, dtype=torch.bfloat16)
BAD_CALLS = {
    r"scale\(out, x, factor, n\) takes 4 arguments, but 2": lambda m: m.scale(X, X, **GEOMETRY),
    "x is torch.float32; accepted: torch.bfloat16": lambda m: m.scale(
        X, X.float(), 1, 1, **GEOMETRY
    ),
    "out is a list": lambda m: m.scale([], X, 1, 1, **GEOMETRY),
    "a pointer takes a contiguous tensor": lambda m: m.scale(X.T, X, 1, 1, **GEOMETRY),
    "out is on cpu": lambda m: m.scale(X, X, 1, 1, **GEOMETRY),
    "n is 1.5": lambda m: m.scale(X, X, 1, 1.5, **GEOMETRY),
    "factor is '2'": lambda m: m.scale(X, X, "2", 1, **GEOMETRY),
    "overflows torch.float32": lambda m: m.scale(X, X, 1e39, 1, **GEOMETRY),
    "grid is None": lambda m: m.scale(X, X, 1, 1, block=32),
    r"grid is \(1, 65536\)": lambda m: m.scale(X, X, 1, 1, grid=(1, 65536), block=32),
    "at most 1024 threads": lambda m: m.scale(X, X, 1, 1, grid=1, block=(64, 32)),
    "out has 1 axes; accepted: 2": lambda m: m.add(torch.zeros(3), None, **GEOMETRY),
    "shared_bytes is -1": lambda m: m.scale(X, X, 1, 1, **GEOMETRY, shared_bytes=-1),
    "out is a FakeTensor": lambda m: m.scale(FakeTensorMode().from_tensor(X), X, 1, 1, **GEOMETRY),
    "x is sparse": lambda m: m.scale(X, X.to_sparse(), 1, 1, **GEOMETRY),
    "takes no grid": lambda m: m.count(grid=1),
    "a is 128; accepted: an integer from -128 to 127": lambda m: m.show(128, 0, 0, 0, True),
    "b is -1": lambda m: m.show(0, -1, 0, 0, True),
    "e is 1; accepted: True or False": lambda m: m.show(0, 0, 0, 0, 1),
    "accepted: a ctypes.Structure of 8 bytes": lambda m: m.takes_struct(1, **GEOMETRY),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls_are_refused(module, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        BAD_CALLS[message](module)


def test_a_host_entry_point_must_take_the_stream():
    with pytest.raises(vk.CompileError, match="must be a cudaStream_t"):
        vk.Template("VORTEX_ENTRY cudaError_t f(int a) { return cudaSuccess; }").build()


@pytest.mark.gpu
def test_kernels_and_host_functions_run_on_the_current_stream(module):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(5_000_000)
        x = torch.randn(1000, device="cuda").bfloat16()
        twice, thrice = torch.full((2, 1000), math.nan, device="cuda", dtype=x.dtype)
        module.scale(twice, x, 2.0, 1000, grid=4, block=256)
        module.scale_all(thrice, x, 1000)
        module.scale(twice, x, 9.0, 1000, grid=0, block=256)
        assert torch.equal(twice, 2 * x)
        assert torch.equal(thrice, 3 * x)


@pytest.mark.gpu
def test_views_take_any_strides_and_optional_ones_none(module):
    out, extra = torch.zeros(7, 5, device="cuda").T, torch.randn(7, device="cuda").expand(5, 7)
    module.add(out, extra, grid=(1, 5), block=64)
    module.add(out, None, grid=(1, 5), block=64)
    assert torch.equal(out, extra + 1)


@pytest.mark.gpu
def test_shared_memory_past_the_default_limit(module):
    values = torch.arange(15_000, device="cuda", dtype=torch.int32)
    expected = values.flip(0)
    module.reverse(values, 15_000, grid=1, block=256, shared_bytes=60_000)
    assert torch.equal(values, expected)


@pytest.mark.gpu
def test_a_failed_launch_raises_here_and_not_in_torch(module):
    out = torch.zeros(2, 2, device="cuda")
    with pytest.raises(
        vk.UnsupportedInput, match="block has 128 threads; accepted for add: up to 64"
    ):
        module.add(out, None, grid=1, block=(64, 2))
    limit = torch.cuda.get_device_properties().shared_memory_per_block_optin
    with pytest.raises(vk.UnsupportedInput, match=f"shared_bytes is {limit + 1:,}; .* {limit:,}"):
        module.add(out, None, grid=1, block=64, shared_bytes=limit + 1)
    module.add(out, None, grid=(1, 2), block=64, shared_bytes=limit)
    assert (out + 1).sum().item() == 8


@pytest.mark.gpu
def test_tensors_on_two_devices(module):
    with pytest.raises(vk.UnsupportedInput, match="x is on cpu"):
        module.scale(X.cuda(), X, 1, 1, **GEOMETRY)


@pytest.mark.gpu
def test_autograd_learns_of_a_write_and_not_of_a_read(module):
    out, x = X.cuda(), X.cuda()
    module.scale(out, x, 1, 1, **GEOMETRY)
    assert (out._version, x._version) == (1, 0)


@pytest.mark.gpu
def test_a_plain_call_under_torch_compile(module):
    def double(x):
        out = torch.empty_like(x)
        module.scale(out, x + 1, 2.0, len(x), grid=1, block=256)
        return out - 2

    x = torch.arange(50, device="cuda").bfloat16()
    assert torch.equal(torch.compile(double, backend="eager")(x), 2 * x)
