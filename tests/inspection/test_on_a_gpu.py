from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.inspection import kernels
from vortex_kernels.inspection import launch

pytestmark = pytest.mark.gpu
LINES = Path(kernels.__file__).read_text().splitlines()


def marked(word):
    return {(kernels.__file__, i, x.strip()) for i, x in enumerate(LINES, 1) if f"// {word}" in x}


def needs(tool):
    return pytest.mark.skipif(not launch.find_tool(tool), reason=f"needs {tool}")


@pytest.fixture
def x():
    return torch.randn(256, device="cuda")


@needs("compute-sanitizer")
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize(
    ("tool", "kernel", "kind"),
    [
        ("memcheck", "overrun", "write of size 4 bytes, past the end of an allocation of 1"),
        ("racecheck", "reverse", "a race"),
        ("initcheck", "add_to", "uninitialized global memory read"),
    ],
)
def test_a_fault_is_found_by_its_line(x, tool, kernel, kind, faulty):
    found = vk.sanitize(kernels.launching(kernel, faulty), x, tool=tool)
    print(found.log)
    assert found.ok != faulty and len(found.findings) == faulty, found
    for finding in found.findings:
        assert kind in finding.kind and finding.kernel == kernel
        assert set(finding.places) == marked(tool)


@needs("compute-sanitizer")
def test_an_extensions_fault(x):
    found = vk.sanitize(kernels.extension().shifted, x)
    assert len(found.findings) == 1, (found.error, found.log)
    (finding,) = found.findings
    assert finding.kernel == "shift" and "read" in finding.kind
    assert str(finding.places[0]).startswith("shifter's cuda_sources, line 3: y[threadIdx.x] = x[")
    assert x.sum().isfinite()  # This process's context lives on.


@pytest.mark.parametrize(
    "inspect", [pytest.param(vk.sanitize, marks=needs("compute-sanitizer")), vk.profile]
)
def test_an_exception_is_reported(x, inspect):
    assert "IndexError" in inspect(lambda x: x[999], x).error


@pytest.mark.parametrize("counters", [pytest.param(True, marks=needs("ncu")), False])
def test_a_profile(monkeypatch, counters):
    def work(a, stream):
        return a @ a, stream.neg(), stream.neg(), a[0, :9].sin()

    if not counters:
        monkeypatch.setattr(launch, "find_tool", lambda name: None)
    a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    found = vk.profile(work, a, torch.randn(2**25, device="cuda"))
    print(found)
    assert sorted(x.launches for x in found.kernels) == [1, 1, 2] and not found.error
    assert all(x.ms > 0 for x in found.kernels)
    if found.missing:
        assert {x.memory for x in found.kernels} == {None} and found.missing in repr(found)
        if counters:  # They may be for administrators, or in use by another test's profiler.
            pytest.skip(found.missing)
    else:
        product, stream = (max(found.kernels, key=lambda x: x[i]) for i in (4, 3))
        assert (product.launches, stream.launches, stream.tensor_cores) == (1, 2, 0)
        assert all(0 < x.occupancy <= 1 and x.bound for x in found.kernels)
