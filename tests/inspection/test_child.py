"""A call reaches the child process whole, and whatever ends it spares the caller."""

import ctypes
import sys
import time

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed
from vortex_kernels.inspection import launch
from vortex_kernels.jit import target


@pytest.fixture(autouse=True)
def any_machine(monkeypatch):
    monkeypatch.setattr(target, "require_gpu", lambda command: None)


def in_a_child(function, *inputs, timeout=300):
    with launch.packed("test", function, inputs, timeout) as folder:
        return launch.run([], folder, "once", timeout)


def test_modules_extensions_and_inputs_arrive():
    module, linear = vk.Template(ECHO, "echo").specialize(VALUE=7), torch.nn.Linear(3, 2)
    extension = vk.load_inline("sent", "int five() { return 5; }", functions=["five"])
    five, whole = extension.five, torch.randn(4, 3)

    def report(whole, view):
        view += 1
        raise ValueError(
            echoed(module), extension.five() + five(), view.stride(), linear(whole).sum().item()
        )

    ending = in_a_child(report, whole, whole.T)
    assert ending.error == f"ValueError: (7, 10, (1, 3), {linear(whole + 1).sum().item()})"
    assert ["echo.src.cu", "echo.cu", ECHO] in ending.sources


def test_a_crash_and_a_hang():
    assert "ended early, with status -11" in in_a_child(lambda: ctypes.string_at(0)).error
    assert in_a_child(lambda: time.sleep(600), timeout=1).error == "it was still running after 1 s"


def test_refusals(monkeypatch):
    with pytest.raises(vk.UnsupportedInput, match="tool is 'valgrind'; accepted: memcheck"):
        vk.sanitize(print, tool="valgrind")
    with pytest.raises(vk.UnsupportedInput, match=r"cannot be sent: .*generator"):
        vk.profile(print, (x for x in ()))
    monkeypatch.setattr(launch, "find_tool", lambda name: None)
    with pytest.raises(vk.UnsupportedInput, match=r"pip install 'cuda-toolkit\[sanitizer\]"):
        vk.sanitize(print)
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(vk.UnsupportedInput, match="pip install cloudpickle"):
        vk.profile(print)
