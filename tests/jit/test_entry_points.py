"""Users' code cannot kill or mislead the process: exceptions, warnings, and hard sources."""

import concurrent.futures
import warnings

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed

THROWS = """
#include <stdexcept>
#include <vector>
VORTEX_ENTRY cudaError_t fail(int how, cudaStream_t) {
  if (how == 0) throw std::invalid_argument("rows must be even");
  if (how == 1) return cudaError_t(std::vector<int>().at(3));
  if (how == 2) throw "plain text";
  if (how == 3) throw 3;
  return cudaSuccess;
}
"""
HARD = """
#define OPEN(name) namespace name {
#define FILL(name, value) __global__ void name(float* x) { *x = value; }
#ifdef NEVER
__global__ void branches(double* x) {
#else
__global__ void branches(float* x) {
#endif
  *x = 1;
}
__global__ void exp(float* x) { *x = 2; }
namespace a { __global__ void twin(float* x) { *x = 3; } }
namespace b { __global__ void twin(float* x) { *x = 4; } }
OPEN(by_macro) namespace {
using Own = float;
__global__ void max(Own* x, const __grid_constant__ int unused = 0) { *x = 5; }
} }
FILL(made, 6)
namespace c { __global__ void outside(float* x); }
__global__ void c::outside(float* x) { *x = 7; }
VORTEX_ENTRY extern "C" cudaError_t echo(cudaStream_t) { return cudaError_t(8); }
template <int N> __global__ void templated() {}
__global__ void overloaded(int) {}
__global__ void overloaded(float) {}
"""
KERNELS = ["branches", "exp", "a::twin", "b::twin", "max", "made", "outside"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        *enumerate(
            ["std::invalid_argument: rows must be even", "std::out_of_range", "plain text", "int"]
        )
    ],
)
def test_an_exception_becomes_pythons(how, message):
    module = vk.Template(THROWS).specialize()
    with pytest.raises(RuntimeError, match=f"fail threw .*{message}"):
        module.fail(how)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert "rows must be even" in str(pool.submit(module.fail, 0).exception())
    module.fail(4)


def test_warnings_are_shown_at_the_users_line_on_a_compile(cache, tmp_path):
    (tmp_path / "own.h").write_text("\n__device__ int sign(int x) { if (x) return 1; }\n")
    path = tmp_path / "main.cu"
    path.write_text('#include "own.h"\n\n__global__ void k(int* x) { int y; *x = sign(y); }\n')
    with pytest.warns(RuntimeWarning) as caught:
        vk.Template.from_file(path).build()
    ((_, unset, no_return),) = (str(warning.message).splitlines() for warning in caught)
    assert unset.startswith(f"{path}(3): warning") and "before its value is set" in unset
    assert no_return.startswith(f"{tmp_path}/own.h(2): warning") and "missing return" in no_return
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        vk.Template.from_file(path).build()
        vk.Template(ECHO).build(VALUE=1)


@pytest.mark.filterwarnings("error")
def test_every_kernel_is_found_or_named():
    module = vk.Template(HARD).specialize()
    assert [repr(getattr(module, name))[: len(name) + 2] for name in KERNELS] == [
        f"{name}(x" for name in KERNELS
    ]
    assert echoed(module) == 8
    reasons = {
        "twin": r"several namespaces; use getattr\(module, 'a::twin'\) or",
        "templated": r"is a C\+\+ template",
        "overloaded": "is overloaded",
    }
    for name, reason in reasons.items():
        with pytest.raises(AttributeError, match=reason):
            getattr(module, name)


def test_a_kernel_in_a_header_is_named(tmp_path):
    (tmp_path / "own.h").write_text("__global__ void inside() {}\n")
    module = vk.Template(
        '#include "own.h"\n#line 7 "made.cu"\n' + ECHO, include_dirs=[tmp_path]
    ).specialize(VALUE=3)
    assert echoed(module) == 3
    with pytest.raises(AttributeError, match="inside: it is defined in a header"):
        module.inside()


@pytest.mark.gpu
def test_each_name_runs_its_own_kernel():
    module, out = vk.Template(HARD).specialize(), torch.zeros(len(KERNELS), device="cuda")
    for at, name in enumerate(KERNELS):
        getattr(module, name)(out[at:], *[0] * (name == "max"), grid=1, block=1)
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7]
