"""Kernels as people write them, with no thought of this loader."""

import ctypes
import enum
import pickle
import re

import pytest
import torch

import vortex_kernels as vk
from tests.support import Guarded

SOURCE = """
#include <cooperative_groups.h>
#include <stdexcept>
#include <string>

enum class Mode : int8_t { kDown = -1, kUp = 1 };
struct Affine { float scale; double shift; char last; };

// Shows its arguments even with no GPU.
VORTEX_ENTRY cudaError_t show(int3 i, Mode mode, const Affine& affine, float3 f, dim3 d, uchar2 c,
                              const void* absent, double2 wide, int last, cudaStream_t) {
  char text[200];
  snprintf(text, sizeof text, "%d %d %d|%d|%g %g %c|%g %g|%u|%d|%d|%.17g|%d", i.x, i.y, i.z,
           int(mode), affine.scale, affine.shift, affine.last, f.x, f.z, d.z, c.y, !absent, wide.y,
           last);
  throw std::runtime_error(text);
}

__global__ void affine(float4* out, const float4* in, const float* bias, Affine how, int3 at) {
  const float4 x = in[threadIdx.x];
  const float shift = how.shift + (bias ? bias[at.z] : 0);
  out[threadIdx.x] = {x.x * how.scale + shift, x.y * how.scale, x.z, x.w};
}

__global__ void swap_halves(__half2* x) { x[threadIdx.x] = __lowhigh2highlow(x[threadIdx.x]); }

__global__ void add(vortex::Dense<float> out, vortex::Dense<const float> a,
                    vortex::Dense<const float> b, float2 weights) {
  out[blockIdx.x] = weights.x * a[blockIdx.x] + (b ? weights.y * b[blockIdx.x] : 0);
}

__global__ void cluster_ranks(int* out) {
#if __CUDA_ARCH__ >= 900
  out[blockIdx.x] = cooperative_groups::this_cluster().block_rank();
#endif
}

__global__ void count_blocks(int* out, int* counter) {
  atomicAdd(counter, 1);
  cooperative_groups::this_grid().sync();
  out[blockIdx.x] = atomicAdd(counter, 0);
}

__global__ void takes_text(float* out, std::string* text) {}
"""

TEMPLATES = """
template <typename T, int N, bool NEGATE = false>
__global__ void __launch_bounds__(N) fill(T* out, T value) {
  out[threadIdx.x] = NEGATE ? -value : value;
}

#define DEFINE(name, body) template <class T> __global__ void name(T* x) { x[threadIdx.x] body; }
namespace made { DEFINE(twice, *= 2) }
#define PLAIN(name) __global__ void name(int* x) { *x = 1; assert(x); printf("%d", *x); }
PLAIN(one)

template <typename scalar_t> __global__ void unnamed(scalar_t* x) {}
"""

CUBLAS = """
#include <cublas_v2.h>
VORTEX_ENTRY cudaError_t scale(float* x, int n, float factor, cudaStream_t stream) {
  static cublasHandle_t handle;
  if (!handle && cublasCreate(&handle)) return cudaErrorInitializationError;
  const bool failed = cublasSetStream(handle, stream) || cublasSscal(handle, n, &factor, x, 1);
  return failed ? cudaErrorUnknown : cudaSuccess;
}
"""

Mode = enum.IntEnum("Mode", {"DOWN": -1})


class Affine(ctypes.Structure):
    _fields_ = (("scale", ctypes.c_float), ("shift", ctypes.c_double), ("last", ctypes.c_char))


SHOWN = {
    "i": (1, -2, 3),
    "mode": Mode.DOWN,
    "affine": Affine(0.5, 2, b"z"),
    "f": [1.5, 0, 7],
    "d": (1, 1, 9),
    "c": (0, 255),
    "absent": None,
    "wide": (0, 0.1),
    "last": 42,
}


@pytest.fixture(scope="module")
def module():
    return vk.Template(SOURCE, name="ordinary").specialize()


def test_values_arrive_by_position_or_by_name(module):
    expected = re.escape("1 -2 3|-1|0.5 2 z|1.5 7|9|255|1|0.10000000000000001|42")
    values, backwards = list(SHOWN.values()), dict(reversed(list(SHOWN.items())[2:]))
    for call in (
        lambda: module.show(*values),
        lambda: module.show(*values[:2], **backwards),
        lambda: pickle.loads(pickle.dumps(module.show.prepare(**SHOWN)))(0),
    ):
        with pytest.raises(RuntimeError, match=expected):
            call()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"i": (1, 2)}, r"i is \(1, 2\); accepted: 3 numbers that fit torch.int32"),
        ({"i": (1, 2, 0.5)}, "i is .*3 numbers"),
        ({"c": (0, 256)}, "c is .*torch.uint8"),
        ({"f": (1e300, 0, 0)}, "f is .*torch.float32"),
        ({"mode": 128}, "mode is 128; accepted: an integer from -128 to 127"),
        ({"affine": (1, 2, 3)}, "affine is a tuple; accepted: a ctypes.Structure of 24 bytes"),
        ({"affine": (ctypes.c_int * 3)()}, "affine is .*24 bytes"),
        ({"extra": 1}, "extra is not one of its parameters"),
        ({"cluster": 2}, "cluster is not one of its parameters"),
    ],
)
def test_a_wrong_value_is_named(module, changes, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        module.show(**SHOWN | changes)


def test_a_repeated_or_missing_argument_is_named(module):
    with pytest.raises(vk.UnsupportedInput, match="i was given twice"):
        module.show((1, 2, 3), **SHOWN)
    with pytest.raises(vk.UnsupportedInput, match="lacks absent, wide"):
        module.show(*list(SHOWN.values())[:6], last=1)
    with pytest.raises(vk.UnsupportedInput, match="parameter text has a C"):
        module.takes_text(None, None, grid=1, block=1)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(6), "in has 6 elements; accepted: a multiple of 4"),
        (torch.ones(9)[1:], "in starts 4 bytes past a multiple of 16"),
        (torch.ones(8).half(), "in is torch.float16; accepted: torch.float32"),
        (torch.ones(2, 2), "in is on cpu"),
    ],
)
def test_vector_pointers_are_checked(module, x, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        module.affine(None, x, None, Affine(), (0, 0, 0), grid=1, block=1)


def test_dense_means_what_torch_means(module):
    """On random strides. The device is checked last, so that refusal stands for acceptance."""
    verdicts = set()
    for _ in range(300):
        shape, strides = torch.randint(0, 4, (3,)).tolist(), torch.randint(0, 7, (3,)).tolist()
        x = torch.empty_strided(shape, strides)
        offsets = torch.arange(100).as_strided(shape, strides).flatten().sort().values
        is_dense = torch.equal(offsets, torch.arange(x.numel()))
        verdicts.add((is_dense, x.is_contiguous()))
        with pytest.raises(vk.UnsupportedInput, match="on cpu" if is_dense else "no gaps"):
            module.add(x, None, x, (1, 1), grid=1, block=1)
    assert len(verdicts) == 3
    with pytest.raises(vk.UnsupportedInput, match=r"b has strides \(1, 3\), unlike"):
        module.add(torch.ones(3, 3), None, torch.ones(3, 3).T, (1, 1), grid=1, block=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": 0}, "cluster is 0"),
        ({"cluster": (4, 4, 2)}, "at most 16 blocks"),
        ({"cluster": 3}, "grid is 8; accepted: a multiple of cluster|needs sm_90"),
        ({"cooperative": 1}, "cooperative is 1"),
    ],
)
def test_launch_options_are_checked(module, options, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        module.cluster_ranks(None, grid=8, block=1, **options)


def test_template_parameters_are_filled_from_constants():
    template = vk.Template(TEMPLATES)
    module = template.specialize(T=torch.float64, N=64)
    names = {each.name for each in module.resources}
    assert names == {"fill<double, 64, false>", "made::twice<double>", "one"}
    assert "not an entry point" not in str(module)
    with pytest.raises(vk.UnsupportedInput, match=r"x is torch\.float32; accepted: torch\.float64"):
        module.twice(torch.ones(1), grid=1, block=1)
    with pytest.raises(AttributeError, match="give a constant for each"):
        _ = module.unnamed
    negated = template.specialize(T=torch.int32, N=32, NEGATE=True)
    assert "fill<int, 32, true>" in {each.name for each in negated.resources}


def test_a_kernel_that_a_host_entry_launches_is_left_to_it():
    source = """template <int N> __global__ void even() { static_assert(N % 2 == 0); }
    VORTEX_ENTRY cudaError_t run(cudaStream_t) { even<2 * N><<<1, 1>>>(); return cudaSuccess; }"""
    assert [each.name for each in vk.Template(source).specialize(N=3).resources] == ["even<6>"]


def test_a_double_constant_keeps_every_bit():
    source = """#include <stdexcept>
    VORTEX_ENTRY cudaError_t show(cudaStream_t) {
      static_assert(sizeof(STEP) == 8);
      char text[40];
      snprintf(text, sizeof text, "%.17g", STEP);
      throw std::runtime_error(text);
    }"""
    step = ctypes.c_double(0.1)
    with pytest.raises(RuntimeError, match=r"0\.10000000000000001$"):
        pickle.loads(pickle.dumps(vk.Template(source).specialize(STEP=step))).show()
    assert vk.jit.constants.from_text("STEP", str(step)).value == 0.1


def test_half_needs_no_include_and_may_still_name_something_else():
    uses = "__global__ void k(half* x, nv_bfloat16* y) { *x = __float2half(float(*y)); }"
    assert repr(vk.Template(uses).specialize().k) == "k(x, y)"
    assert vk.Template("__device__ int half(int x) { return x / 2; }").build().is_file()


def test_libraries_are_linked_and_saved():
    template = pickle.loads(pickle.dumps(vk.Template(CUBLAS, libraries=["cublas"])))
    assert repr(template.specialize().scale) == "scale(x, n, factor)"
    with pytest.raises(vk.CompileError, match="undefined reference to `cublas"):
        vk.Template(CUBLAS).build()
    with pytest.raises(vk.UnsupportedInput, match="accepted: a list of cublas"):
        vk.Template(CUBLAS, libraries=["blas; ls"])


def test_specialize_inside_a_compiled_function():
    template = vk.Template(TEMPLATES)

    def forward(x):
        module = template.specialize(T=(x + 1).dtype, N=64)
        return x * len(module.resources)

    x = torch.ones(2, dtype=torch.float64)
    assert torch.compile(forward, backend="eager")(x).tolist() == [3, 3]
    torch.compiler.reset()
    with pytest.raises(Exception, match="Call it in __init__"):
        torch.compile(forward, backend="eager", fullgraph=True)(x)


def test_an_operator_takes_none_vectors_names_and_launch_options(module):
    add = module.add.custom_op()

    def forward(x):
        out = torch.empty_like(x)
        add(out, x, b=None, weights=(2.0, 0.0), grid=x.numel(), block=1, cooperative=True)
        return out

    graphs = []
    compiled = torch.compile(forward, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    compiled(torch.ones(4, device="meta"))
    (call,) = (node for node in graphs[0].graph.nodes if "run_add" in str(node.target))
    assert (call.args[2], list(call.args[3]), call.args[-1]) == (None, [2.0, 0.0], True)
    with pytest.raises(vk.UnsupportedInput, match="parameter how is a struct"):
        module.affine.custom_op()


@pytest.mark.gpu
@pytest.mark.parametrize("has_bias", [False, True])
def test_vectors_and_structs_on_the_gpu(module, has_bias):
    x, bias = torch.randn(32, 4, device="cuda"), torch.randn(3, device="cuda")
    out = Guarded(128, torch.float32, "cuda")
    how = Affine(0.5, 2)
    module.affine(out.inside, x, bias if has_bias else None, how, at=(0, 1, 2), grid=1, block=32)
    expected = x.double() * torch.tensor([0.5, 0.5, 1, 1], device="cuda")
    expected[:, 0] += 2 + bias[2].double() * has_bias
    torch.testing.assert_close(out.inside.view(32, 4), expected.float())
    assert out.guards_intact()
    halves = x.half()
    module.swap_halves(halves, grid=1, block=64)
    assert torch.equal(halves.view(-1, 2), x.half().view(-1, 2).flip(1))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_dense_tensors_on_the_gpu(module, compiled):
    add = module.add.custom_op()

    def forward(a, b):
        out = torch.full_like(a, torch.nan)
        add(out, a, b, (2.0, -1.0), grid=a.numel(), block=1)
        return out

    a, b = (torch.randn(2, 5, 7, 3, device="cuda").permute(0, 3, 1, 2) for _ in range(2))
    forward = torch.compile(forward, fullgraph=True) if compiled else forward
    torch.testing.assert_close(forward(a, b), (2 * a.double() - b).float())
    assert torch.equal(forward(a, None), 2 * a)


@pytest.mark.hopper
@pytest.mark.parametrize("blocks", [1, 4, 16])
def test_a_cluster_launch(module, blocks):
    out = torch.full((32,), -1, dtype=torch.int32, device="cuda")
    module.cluster_ranks(out, grid=32, block=1, cluster=blocks)
    assert out.tolist() == list(range(blocks)) * (32 // blocks)


@pytest.mark.gpu
def test_a_cooperative_launch(module):
    out = torch.full((20,), -1, dtype=torch.int32, device="cuda")
    module.count_blocks(out, out.new_zeros(1), grid=20, block=1, cooperative=True)
    assert out.tolist() == [20] * 20
    with pytest.raises(RuntimeError, match="too many blocks"):
        module.count_blocks(None, None, grid=10**6, block=1, cooperative=True)


@pytest.mark.gpu
def test_template_kernels_and_cublas_on_the_gpu():
    module = vk.Template(TEMPLATES).specialize(T=torch.float64, N=64)
    x = torch.full((64,), torch.nan, dtype=torch.float64, device="cuda")
    module.fill(x, 0.1, grid=1, block=64)
    module.twice(x, grid=1, block=64)
    assert x.tolist() == [0.2] * 64
    y = x.float()
    vk.Template(CUBLAS, libraries=["cublas"]).specialize().scale(y, 64, 4.0)
    assert torch.equal(y, 4 * x.float())
