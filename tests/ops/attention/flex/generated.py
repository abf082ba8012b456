"""Runs the C++ of a score function alone: on the GPU, or on the CPU under g++'s sanitizer."""

import ctypes
import subprocess

import torch

import vortex_kernels as vk
from vortex_kernels.jit import KERNELS_DIR
from vortex_kernels.ops.attention.variants import cuda

FOLDER = KERNELS_DIR / "attention/flex"
KERNEL = """
extern "C" __global__ void evaluate(const int64_t* views, const float* scores, float* out,
                                    int heads, int side) {
  const auto& variant = *reinterpret_cast<const attention::Variant*>(views);
  for (int i = threadIdx.x; i < heads * side * side; i += blockDim.x) {
    const attention::Place at = {0, i / side / side, i / side % side, i % side};
    out[2 * i] = variant.new_score(scores[i], at);
    out[2 * i + 1] = variant.slope(scores[i], at);
  }
}
"""
# In place of vortex/numeric.cuh, with what nvcc would supply. Of the halves it has only bf16.
FOR_THE_CPU = """
#pragma once
#include <math.h>
#include <algorithm>
#include <bit>
#include <cstdint>
#define VORTEX_JIT
#define __host__
#define __device__
#define __global__
using std::min;
constexpr struct { int x; } threadIdx{0}, blockIdx{0}, blockDim{1};
template <typename T> T __ldg(const T* from) { return *from; }
template <typename T> T rsqrt(T x) { return 1 / sqrt(x); }
namespace vortex {
constexpr float kInfinity = INFINITY;
struct Pair { float x; };
template <typename> Pair unpack_pair(uint32_t bits) { return {std::bit_cast<float>(bits << 16)}; }
template <typename> uint32_t pack_pair(float x, float) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
}
"""


def run(program, tensors, scores, folder):
    """The new scores and their slopes, for `[heads, side, side]` scores on either device."""
    source = cuda.header(program, None, ()) + KERNEL
    tensors = [torch.atleast_1d(x.to(scores.device)) for x in tensors]
    words = [word for x in tensors for word in (x.data_ptr(), *x.shape, *x.stride())]
    out = torch.full((*scores.shape, 2), torch.nan, device=scores.device)
    arguments = torch.tensor([*words, 0], device=scores.device), scores, out
    if scores.is_cuda:
        includes = "#include <vortex/numeric.cuh>\n"
        template = vk.Template(includes + source, include_dirs=[FOLDER], allow_spills=True)
        template.specialize().evaluate(*arguments, *scores.shape[:2], grid=1, block=256)
    else:
        pointers = (ctypes.c_void_p(x.data_ptr()) for x in arguments)
        for_the_cpu(source, folder).evaluate(*pointers, *scores.shape[:2])
    return out.cpu().unbind(-1)


def for_the_cpu(source, folder):
    (folder / "vortex").mkdir()
    (folder / "vortex/numeric.cuh").write_text(FOR_THE_CPU)
    (folder / "function.cpp").write_text("#include <vortex/numeric.cuh>\n" + source)
    flags = ["-std=c++20", "-shared", "-fPIC", "-fsanitize=undefined", "-o", "function.so"]
    includes = [f"-I{each}" for each in (folder, FOLDER, KERNELS_DIR / "include")]
    subprocess.run(["g++", *flags, *includes, "function.cpp"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "function.so"))
