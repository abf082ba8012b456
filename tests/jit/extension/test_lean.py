"""Which sources the lean headers take on."""

import pytest

from vortex_kernels.jit.build.source import File
from vortex_kernels.jit.build.text.scan import Scan
from vortex_kernels.jit.extension import lean


def files(text):
    return [File("source", Scan(text))]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}", "PYBIND11_MODULE"),
        ("torch::nn::Linear layer;", "torch::nn::Linear"),
        ("struct F : torch :: autograd::Function<F> {};", "torch::autograd::Function"),
        ("#include <ATen/cuda/Atomic.cuh>", "ATen/cuda/Atomic.cuh"),
        ("#if TORCH_VERSION_MAJOR >= 2\n#endif", "TORCH_VERSION_MAJOR"),
        ("#pragma omp parallel for", "#pragma omp"),
        ("std::thread worker;", "std::thread"),
        ('// torch::nn\nauto text = "at::native";', None),
        ("#define AT_MOST 3\nint x = AT_MOST; mine::at::thing y;", None),
        ("auto stream = at::cuda::getCurrentCUDAStream(); TORCH_CHECK(true);", None),
        ("#define NAME TORCH_EXTENSION_NAME", None),
    ],
)
def test_what_the_text_shows(text, name):
    assert lean.obstacle(files(text)) == name


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ('s(1): error: class "vortex_lean::Tensor" has no member "tril"\n  x.tril()', "tril"),
        ('s(1): error: namespace "std" has no member "deque"\n  std::deque<int> x;', "deque"),
        (
            's(1): error: identifier "gpuAtomicAdd" is undefined\n  gpuAtomicAdd(p, 1);',
            "gpuAtomicAdd",
        ),
        ('s(1): error: identifier "uint" is undefined\n  uint x;', "uint"),
        ('s(1): error: identifier "idx" is undefined\n  out[idx] = 0;', None),
        ('s(1): error: expected a ";"\n  int x', None),
        ("ptxas error   : Entry function 'k' uses too much shared data", None),
        ("ld: undefined reference to `omp_get_thread_num'", "omp_get_thread_num"),
    ],
)
def test_what_a_failure_shows(error, name):
    assert lean.obstacle_in(f"\n{error}", files("")) == name


def test_any_name_may_be_torchs_once_its_namespace_is_open():
    error = '\ns(1): error: identifier "idx" is undefined\n  out[idx] = 0;'
    assert lean.obstacle_in(error, files("using namespace at;")) == "idx"
