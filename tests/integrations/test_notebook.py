"""The %%cuda cell and the example notebook, in a real Jupyter kernel."""

import collections
import contextlib
import json
import sys
import threading

import pytest

from tests.jit.support import ECHO, ENDLESS, compilers, eventually
from tests.support import ROOT, environment
from vortex_kernels.inspection import launch

jupyter_client = pytest.importorskip(
    "jupyter_client", reason="needs ipykernel, from the test extra"
)


@contextlib.contextmanager
def jupyter(folder):
    """A kernel of this Python, whatever the user's own "python3" is."""
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(folder / "ipc"))
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel", "-f", "{connection_file}"]
    manager.start_kernel(cwd=folder, env=environment(TMPDIR=folder, IPYTHONDIR=folder / "ipython"))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def execute(client, code):
    """What the cell shows, by kind: stdout, stderr, error, or a MIME type."""
    shown = collections.defaultdict(str)

    def collect(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            shown[content["name"]] += content["text"]
        elif message["msg_type"] == "error":
            shown["error"] = "\n".join(content["traceback"])
        for kind, data in content.get("data", {}).items():
            shown[kind] += data

    client.execute_interactive(code, output_hook=collect, stop_on_error=False, timeout=600)
    return shown


def run_notebook(name, folder):
    """All that its cells show, by kind."""
    cells = json.loads((ROOT / "examples" / name).read_text(encoding="utf-8"))["cells"]
    own_results = (
        "import pathlib; from vortex_kernels.jit.tuning import records\n"
        "records._folder = lambda: pathlib.Path('tuning')"
    )
    shown = collections.defaultdict(str)
    with jupyter(folder) as (_, client):
        for code in [
            own_results,
            *("".join(c["source"]) for c in cells if c["cell_type"] == "code"),
        ]:
            for kind, text in execute(client, code).items():
                shown[kind] += text
            assert not shown["error"]
    print(shown["text/plain"], shown["stderr"], sep="\n")
    return shown


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nb")
    with jupyter(folder) as (manager, client):
        setup = "%load_ext vortex_kernels\nfrom tests.jit.support import echoed"
        assert not execute(client, setup)["error"]
        yield manager, client, folder


@pytest.fixture
def cell(kernel):
    return lambda code: execute(kernel[1], code)


def test_an_edit_runs_the_new_code_and_no_edit_builds_nothing(cell):
    first = cell(f"%%cuda one VALUE=11\n{ECHO}")
    assert "one(VALUE=11)" in first["text/html"]
    assert cell("kept = one; echoed(one)")["text/plain"] == "11"
    assert not cell(f"%%cuda one VALUE=11\n{ECHO}")["stderr"]
    assert cell("one is kept")["text/plain"] == "True"
    cell(f"%%cuda one VALUE=11\n{ECHO.replace('(VALUE)', '(VALUE + 1)')}")
    assert cell("echoed(one), echoed(kept)")["text/plain"] == "(12, 11)"


def test_variables_dtypes_headers_and_flags(cell, kernel):
    (kernel[2] / "my {headers} $HOME").mkdir()
    (kernel[2] / "my {headers} $HOME/extra.h").write_text("constexpr int kExtra = 100;")
    cell("size = 20; headers = 'expanded'")
    source = ECHO.replace("VALUE", "sizeof(T) + SIZE + kExtra + MACRO")
    line = "%%cuda größe T=bfloat16 SIZE=size -I 'my {headers} $HOME' -DMACRO=3"
    assert not cell(f"{line}\n#include <extra.h>\n{source}")["error"]
    assert cell("echoed(größe)")["text/plain"] == "125"


def test_a_library_is_linked(cell):
    head = "#include <cublas_v2.h>\n"
    head += "int version() { int x; cublasGetProperty(MAJOR_VERSION, &x); return x; }"
    assert not cell(f"%%cuda blas -lcublas -lm\n{head}\n{ECHO.replace('VALUE', 'version()')}")[
        "error"
    ]
    assert int(cell("echoed(blas)")["text/plain"]) >= 12


def test_a_cell_of_tensor_functions(cell):
    source = """
    using torch::Tensor;
    __global__ void kernel(torch::PackedTensorAccessor32<float, 1> x) {}
    static Tensor helper(Tensor x, const float* unused) { return x * FACTOR; }
    // Tensor commented(Tensor x) {
    std::vector<torch::Tensor> both(const Tensor& x, std::string label = "};") {
      return {helper(x, nullptr), x + label.size()};
    }"""
    assert not cell(f"%%cuda tensors -DFACTOR=3\n{source}")["error"]
    shown = cell("import torch; tensors.both(torch.ones(1), 'four'), hasattr(tensors, 'helper')")
    assert shown["text/plain"] == "([tensor([3.]), tensor([5.])], False)"
    assert "write -DFACTOR=VALUE" in cell(f"%%cuda tensors FACTOR=3\n{source}")["error"]
    assert "cuda_sources(5)" in cell(f"%%cuda tensors -DFACTOR=absent\n{source}")["error"]
    assert "no function to call" in cell("%%cuda tensors\ntorch::Tensor kept;")["error"]


def test_an_error_is_short_and_has_the_cells_own_line(cell):
    shown = cell("%%cuda broken\n\n__global__ void f() {\n  missing();\n}")
    assert 'broken.cu(4): error: identifier "missing" is undefined' in shown["error"]
    assert shown["error"].startswith("CompileError: ")
    assert len(shown["error"].splitlines()) < 10
    assert "ninja" not in "".join(shown.values())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the first line is ''"),
        ("a 'b", "the first line is"),
        ("VALUE=1", "cannot name a variable"),
        ("a device=0", "holds 'device=0'"),
        ("a VALUE=1 VALUE=2", "each constant once"),
        ("a VALUE=print(1)", "cannot give VALUE the value 'print(1)'"),
        ("a VALUE=1 -I", "not a folder"),
    ],
)
def test_a_bad_first_line(cell, line, message):
    shown = cell(f"%%cuda {line}\n{ECHO}")
    assert shown["error"].startswith("UnsupportedInput: ") and message in shown["error"]


@pytest.mark.parametrize(
    "code",
    [
        f'%%cuda slow VALUE=5\n#include "endless.h"\n{ECHO}',
        "import vortex_kernels as vk\n"
        f"""template = vk.Template('#include "endless.h"\\n' + {ECHO!r})\n"""
        "vk.autotune(template, {'VALUE': range(40)}, print, [], reference=None)",
    ],
    ids=["cell", "autotune"],
)
def test_an_interrupt_leaves_nothing_stuck(cell, kernel, code):
    manager, _, folder = kernel
    (folder / "endless.h").write_text(ENDLESS)

    def interrupt():
        eventually(lambda: "cc1plus" in compilers(folder))
        manager.interrupt_kernel()

    thread = threading.Thread(target=interrupt)
    thread.start()
    assert "KeyboardInterrupt" in cell(code)["error"]
    thread.join()
    eventually(lambda: not compilers(folder))
    (folder / "endless.h").write_text("")
    cell(f'%%cuda slow VALUE=5\n#include "endless.h"\n{ECHO}')
    assert cell("echoed(slow)")["text/plain"] == "5"


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.hopper)])
def test_the_example(gpu, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("nb")
    if not gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    shown = run_notebook("first_kernel.ipynb", folder)
    assert "mul.f32" in shown["stdout"] and "rms_norm" in shown["text/html"]
    if gpu:
        assert "[0.0, 2.0, 4.0, 6.0, 8.0]" in shown["stdout"]
        assert shown["text/html"].count("winner") == 2
        assert shown["text/html"].count("does not compile") == 1
        assert "model_new matches model" in shown["text/html"]
        assert shown["image/png"]
    else:
        assert "no kernel will run" in shown["stdout"]


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_notebook_on_debugging(gpu, tmp_path_factory, monkeypatch):
    if not gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif not launch.find_tool("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    shown = run_notebook("debug_a_kernel.ipynb", tmp_path_factory.mktemp("nb"))["text/plain"]
    steps = "line 13: const float total", "racecheck found nothing", "occupancy", "winner"
    steps += "model_new matches model", "WRONG: output is wrong"
    assert all(words in shown for words in (steps if gpu else ["fixed(THREADS=256)"]))


def test_the_notebook_on_variants(tmp_path_factory):
    shown = run_notebook("attention_variant.ipynb", tmp_path_factory.mktemp("nb"))
    assert shown["image/png"]
    assert "bool shows(" in shown["stdout"] and "Relative error" in shown["stdout"]
