"""When a source takes torch's headers, and when its error comes at once."""

import os
import re
import subprocess
import sysconfig

import pytest

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from vortex_kernels.jit.build import toolchain, torch_loader
from vortex_kernels.jit.extension import job, lean

KERNEL = "__global__ void k(float* x, int n) { x[0] = n; }\n"


class SecondBuild(Exception):
    pass


@pytest.fixture(autouse=True)
def one_build(monkeypatch):
    def because_of(self, cause):
        raise SecondBuild(cause)

    monkeypatch.setattr(job.Job, "because_of", because_of)


def build(body, before="", cuda=False, **options):
    text = f"{before}\n{KERNEL * cuda}int f(torch::Tensor x) {{\n{body}\nreturn 0;\n}}"
    sources = ["int f(torch::Tensor x);", text] if cuda else [text]
    return vk.load_inline("lean", *sources, functions="f", **options)


def on_both(*cases):
    """Each case runs in nvcc and in the host compiler, but for those with a launch."""
    both = [(*x, cuda) for x in cases for cuda in (True, False) if cuda or "<<<" not in x[0]]
    return pytest.mark.parametrize(("body", "words", "cuda"), both)


@pytest.mark.halved
@on_both(
    ("auto y = torch::empty_like(x)", "expected"),
    ("int n = x.numel()\nint m = n;", "expected"),
    ("int n = BLOCK;", "BLOCK"),
    ("int n = idx + 1;", "idx"),
    ("__syncthread();", "__syncthread"),
    ("x.data_pointer<float>();", "data_pointer"),
    ("x.shape[0];", "shape"),
    ("x.options().sizes();", "sizes"),
    ("torch::Tesnor y;", "Tesnor"),
    ("torch::zeroslike(x);", "zeroslike"),
    ("std::vectr<int> y;", "vectr"),
    ('TORCH_CHEK(true, "");', "TORCH_CHEK"),
    ("C10_CUDA_KERNEL_LAUNCH_CHECK();", "C10_CUDA_KERNEL_LAUNCH_CHECK"),
    ("at::cuda::getCurrentCUDAStream();", "getCurrentCUDAStream"),
    ("float* p = x;", "conver"),
    ("int n = 1; int n = x.size(0);", "declar"),
    ("k<<<1, 1>>>(x, 1);", "conversion"),
    ("k<<<1, 1>>>(x.data_ptr<int>(), x.size(0));", "incompatible"),
    ("k<<<1, 1>>>(x.data_ptr<float>());", "too few"),
    ("k<<<1, 1>>>(x.data_ptr<float>(), x.size(0),\n x.size(1));", "too many"),
    ("kk<<<1, 1>>>(x.data_ptr<float>(), 1);", "kk"),
    ("k<<<1, 1>>(x.data_ptr<float>(), 1);", "expected"),
    ("#include <ATen/cuda/CUDAContxt.h>", "No such file"),
)
def test_a_typo_is_reported_after_one_build(body, words, cuda):
    with pytest.raises(vk.CompileError, match=rf"(?s)_sources\W\d+.*error.*{words}"):
        build(body, cuda=cuda)


@pytest.mark.halved
@on_both(
    ("x.tril();", "tril"),
    ("tril(x);", "tril"),
    ("torch::tril(x);", "tril"),
    ("torch::nn::Linear layer(1, 2);", "nn"),
    ("x.index({torch::indexing::None});", "index"),
    ("x.options().requires_grad(true);", "requires_grad"),
    ("torch::arange(0, 9, 2);", ""),
    ("x.softmax(0, torch::kFloat);", ""),
    ("x.fill_(x[0]);", ""),
    ("x = x > 0;", ""),
    ("x[0] = x[1];", ""),
    ('TORCH_WARN("hm");', "TORCH_WARN"),
    ('AT_DISPATCH_COMPLEX_TYPES(x.scalar_type(), "f", [&] { scalar_t y; });', ""),
    ("CUDA_KERNEL_ASSERT(true);", "CUDA_KERNEL_ASSERT"),
    ("c10::complex<float> z;", "complex"),
    ("std::deque<int> y;", "deque"),
    ("std::chrono::seconds y;", "chrono"),
    ("usleep(1);", "usleep"),
    ("#include <ATen/Parallel.h>", "ATen/Parallel.h"),
    ("#include <Python.h>", "Python.h"),
    ("#ifdef C10_LIKELY\n#endif", "C10_LIKELY"),
    ("#if __has_include(<ATen/Parallel.h>)\n#endif", "ATen/Parallel.h"),
)
def test_what_torch_has_leads_to_its_headers(body, words, cuda):
    with pytest.raises(SecondBuild, match=re.escape(words) or None):
        build(body, cuda=cuda)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("before", "body", "flags", "words"),
    [
        ("#include <thread>", "std::thread([] {}).join();", [], "std::thread"),
        ("", "thread_local torch::Tensor kept;", [], "thread_atexit"),
        ("", "#pragma omp parallel\nx.dim();", ["-fopenmp"], "GOMP"),
        ("using namespace at;", "Layout y;", [], "Layout"),
        ("TORCH_META_FUNC(mine)(int x) {}", "", [], "TORCH_META_FUNC"),
        ("void g(torch::Generator) {}", "", [], "Generator"),
    ],
)
def test_threads_and_other_lacks(before, body, flags, words):
    with pytest.raises(SecondBuild, match=words):
        build(body, before, extra_cflags=flags)


def test_what_the_compiler_skips_does_not_count():
    before = """
    #include <ATen/cuda/CUDADataType.h>
    #include <ATen/cuda/CUDAApplyUtils.cuh>
    #include <c10/macros/Macros.h>
    #define UNUSED thread_local at::native::thing
    #if TORCH_VERSION_MAJOR < 2
    #include <ATen/hip/HIPContext.h>
    std::thread other;
    #endif
    """
    old = ["-std=c++14"]
    body = "AT_CUDA_CHECK(cudaSuccess); x.data<float>(); x.type();"
    module = build(body, before, True, extra_cflags=old, extra_cuda_cflags=old)
    assert headers_of(module) == "lean"


def test_no_other_header_of_torchs_brings_its_cuda_names():
    """Or else an error that we report at once would not be torch's too."""
    names = [theirs for theirs, ours in lean.HEADERS.items() if ours != "cuda.cuh"]
    folders = [*torch_loader.public_module().include_paths(), sysconfig.get_path("include")]
    folders.append(toolchain.find_toolkit().home / "include")
    command = ["c++", "-std=c++20", "-M", "-x", "c++", "-", *(f"-I{x}" for x in folders)]
    text = "".join(f"#include <{name}>\n" for name in names)
    read = subprocess.run(command, input=text, text=True, capture_output=True, check=True).stdout
    files = set(map(os.path.basename, read.split()))
    assert "extension.h" in files
    assert not files & {"CUDAException.h", "CUDAStream.h", "CUDAGuard.h", "CUDAContextLight.h"}
