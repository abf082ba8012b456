"""The native launcher: its programs, its checks, and its place in the cache."""

import ctypes
import sys

import numpy
import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, build
from tests.support import run_python
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.binding.program import Program
from vortex_kernels.jit.binding.steps import View, ceil_div, maximum, minimum
from vortex_kernels.jit.cache import entries

# A program does not ask where its tensors are, so host code can run it on the CPU's.
SOURCE = """
VORTEX_ENTRY cudaError_t copy(vortex::View<float, 2> to, vortex::View<const float, 2> from,
                              float factor, int64_t offset, cudaStream_t) {
  if (to.size[0] > 100) return cudaErrorInvalidValue;
  for (int i = 0; i < to.size[0]; ++i) {
    for (int j = 0; j < to.size[1]; ++j) to(i, j) = from(i, j) * factor + offset;
  }
  return cudaSuccess;
}
VORTEX_ENTRY cudaError_t any(const void* data, vortex::View<const vortex::Bytes<1>, 1> bytes,
                             int count, double value, cudaStream_t) {
  return cudaSuccess;
}
"""


@pytest.fixture
def module():
    return vk.Template(SOURCE, name="host").specialize()


@pytest.fixture
def program(module):
    """The transpose of all rows but the first, doubled and shifted, by way of a buffer."""
    x = View.of_input(1, 2, torch.float32)
    rest = x.narrowed(0, 1).axes(1, 0)
    buffer = View.of_buffer(rest.sizes, torch.float32)
    out = View.of_buffer(rest.sizes, torch.float32, order=(1, 0))
    offset = minimum(ceil_div(x.sizes[0], 4), 3) * 10 - maximum(x.sizes[1], 5)
    calls = [
        (module.copy, {"to": buffer, "from": rest, "factor": 2.0, "offset": 0}),
        (module.copy, {"to": out, "from": buffer, "factor": 1.0, "offset": offset}),
    ]
    return Program(calls, [None, out], torch.device("cpu")).run


@pytest.mark.parametrize(("rows", "columns"), [(5, 3), (30, 9), (2, 1)])
def test_one_program_serves_all_sizes_and_strides(program, poisoned_outputs, rows, columns):
    x = torch.randn(rows, 2 * columns)[:, ::2]
    nothing, out = program((None, x))
    assert nothing is None and out.T.is_contiguous()
    assert torch.equal(out, 2 * x[1:].T + (10 * min(-(-rows // 4), 3) - max(columns, 5)))
    assert len(poisoned_outputs) == 2


def test_a_failed_step_is_named_and_a_failed_allocation_raised(program):
    with pytest.raises(RuntimeError, match="copy failed with CUDA error 1"):
        program((None, torch.zeros(3, 101)))
    with pytest.raises(RuntimeError, match="allocate"):
        program((None, torch.zeros(1).expand(2**30, 2**30)))


def test_no_reference_is_kept_or_lost(module, program):
    x, number = torch.randn(5, 3), 10**6 + 1
    held = x, number, torch.float32, torch.Tensor
    before = [sys.getrefcount(each) for each in held], sys.getallocatedblocks()
    for _ in range(5000):
        assert sys.getrefcount(program((None, x))[1]) <= 2
        launcher.signature((x, None, x), None, ((number, 1),))
        launcher.call(module.any._address, (x, x, number, 1.0), None, None, 0, False, 0)
    assert [sys.getrefcount(each) for each in held] == before[0]
    assert sys.getallocatedblocks() < before[1] + 1000


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_tensors_and_numbers_of_any_kind_pass_the_checks(module, dtype):
    one_byte = torch.zeros(4, dtype=torch.uint8).view(getattr(torch, dtype))
    weight = torch.nn.Parameter(torch.zeros(1, 3, 1).transpose(0, 2))
    # The device is checked last.
    with pytest.raises(vk.UnsupportedInput, match="data is on cpu"):
        module.any(weight, one_byte, numpy.int8(3), numpy.float32(2))


ONE = torch.zeros(1, dtype=torch.uint8)
BAD = {
    "bytes is torch.int16; accepted: a dtype of 1 bytes": (ONE, ONE.short(), 1, 1),
    "data is sparse, nested, or a lazily": (torch.ones(2, dtype=torch.complex64).conj(), ONE, 1, 1),
    "bytes is sparse, nested, or a lazily": (ONE, ONE.char()._neg_view(), 1, 1),
    "data is on meta": (ONE.to("meta"), ONE, 1, 1),
    r"count is tensor\(1\)": (ONE, ONE, torch.tensor(1), 1),
    "count is 1000000000000000000000": (ONE, ONE, 10**21, 1),
    "which overflows torch.float64": (ONE, ONE, 1, 10**400),
}


@pytest.mark.parametrize("message", BAD)
def test_refusals(module, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        module.any(*BAD[message])


def test_a_build_puts_the_launcher_in_a_cache_that_is_shipped(tmp_path, monkeypatch):
    monkeypatch.setenv("VORTEX_CACHE_DIR", str(tmp_path))
    build()
    _, library = entries.libraries(tmp_path)
    assert library.parents[1].name.startswith("launcher-")
    assert not {b"libtorch", b"libpython"} & set(library.read_bytes().split(b".so"))
    assert ctypes.CDLL(str(library)).vortex_launcher
    script = f"import vortex_kernels as vk; vk.Template({ECHO!r}).specialize(VALUE=7).echo()"
    assert "CUDA error 7" in run_python("-c", script, check=False, VORTEX_NO_COMPILE=1).stderr
