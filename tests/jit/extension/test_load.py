"""`load`: several files, what an edit compiles, and what a build leaves alone."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from tests.jit.support import ECHO, ENDLESS, echoed
from vortex_kernels.jit.build import folder, libraries, toolchain, torch_loader, watchdog
from vortex_kernels.jit.cache import pruning

FILES = {
    "main.cpp": """#include <torch/extension.h>
int one(), two();
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", [] { return one() + two(); }); }""",
    "a/part.cu": '#include "value.h"\nstatic int own = VALUE;\nint one() { return own; }',
    "a/value.h": "#define VALUE 1",
    "b/part.cpp": '#include "value.h"\nstatic int own = VALUE;\nint two() { return own; }',
    "b/value.h": "#define VALUE 20",
}
SOURCES = [name for name in FILES if not name.endswith(".h")]
needs_cutlass = pytest.mark.skipif(not libraries.cutlass_folders(), reason="needs nvidia-cutlass")


def write(files, root="."):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(FILES, root := tmp_path / 'my "é $project')
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def compiled(monkeypatch):
    """The units that each build has compiled."""
    builds, compile_files = [], folder.Folder.compile_files

    def watched(self, *arguments, **named):
        try:
            return compile_files(self, *arguments, **named)
        finally:
            builds.append(sorted(int(name.split(".")[0][-1]) for name in self.made))

    monkeypatch.setattr(folder.Folder, "compile_files", watched)
    return builds


def test_the_signature_is_torchs():
    ours, theirs = (
        [(x.name, x.default) for x in inspect.signature(each.load).parameters.values()]
        for each in (vk, torch_loader.public_module())
    )
    assert ours == [*theirs, ("lean", True)]


def test_an_edit_compiles_what_it_reaches(project, cache, compiled, tmp_path):
    first = vk.load("project", SOURCES)
    assert (first.f(), headers_of(first)) == (21, "lean")
    write({"b/value.h": "#define VALUE 30"})
    assert vk.load("project", SOURCES).f() == 31

    write({"b/value.h": "#define VALUE 40 +"})
    for _ in range(2):
        with pytest.raises(vk.CompileError, match=r'my "é \$project/b/part\.cpp:2:.*error'):
            vk.load("project", SOURCES)
    write({"b/value.h": "#define VALUE 40", "a/value.h": "#define VALUE 2"})
    assert vk.load("project", SOURCES).f() == 42
    assert compiled == [[0, 1, 2, 3], [2], [], [1, 2]]

    # Neither a move nor another editor is an edit.
    write({k: f"\ufeff{x}".replace("\n", "\r\n") for k, x in FILES.items()}, tmp_path / "moved")
    assert vk.load("project", [tmp_path / "moved" / name for name in SOURCES]) is first
    assert all(map(pruning.remove, pruning.items(cache)))
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_an_error_does_not_wait_for_the_other_files(project, monkeypatch):
    write({"endless.h": ENDLESS, "slow.cpp": '#include "endless.h"', "bad.cpp": "int x = ;"})
    monkeypatch.setenv("VORTEX_COMPILE_TIMEOUT", "20")
    with pytest.raises(vk.CompileError, match=r"bad\.cpp:1:9: error: expected"):
        vk.load("impatient", ["slow.cpp", "bad.cpp"])


def test_a_damaged_object_is_compiled_again(project, cache, compiled):
    vk.load("damaged", SOURCES)
    next(cache.glob("*/*/lean.runtime-*/*/unit.o")).write_bytes(b"")
    assert vk.load("damaged", SOURCES, extra_ldflags=["-lm"]).f() == 21
    assert vk.load("damaged", SOURCES, extra_ldflags=["-ldl"]).f() == 21
    assert compiled[1:] == [[3], []]


def test_forced_includes_and_those_that_a_macro_names(project):
    write({"b/part.cpp": "#include OTHER\nint two() { return FORCED + VALUE; }"})
    for value in (100, 200):
        write(
            {"b/forced.h": f"#define FORCED {value}", "b/value.h": f"#define VALUE {value // 10}"}
        )
        flags = ["-Ib", "-include", "forced.h", """-DOTHER='"value.h"'"""]
        assert vk.load("forced", SOURCES, flags).f() == 1 + value + value // 10


@pytest.mark.parametrize(
    ("sources", "options", "words"),
    [
        ([], {}, "sources is empty"),
        (["absent.cu"], {}, "'absent.cu', which is not a file"),
        (3, {}, "a list of strings"),
        (SOURCES, {"with_cuda": False}, "with_cuda is False"),
        (SOURCES, {"with_sycl": True}, "SYCL"),
    ],
)
def test_refusals(project, cache, sources, options, words):
    with pytest.raises(vk.UnsupportedInput, match=words):
        vk.load("refused", sources, **options)
    assert not cache.exists()


def test_a_module_of_another_name_is_an_error(project):
    write({"main.cpp": FILES["main.cpp"].replace("TORCH_EXTENSION_NAME", "other")})
    with pytest.raises(vk.CompileError, match="no PYBIND11_MODULE named mine"):
        vk.load("mine", SOURCES)


def test_the_override_covers_it_and_leaves_programs_to_torch(project, monkeypatch):
    module = torch_loader.public_module()
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{toolchain.find_ninja().parent}")
    torchs = module.load
    with vk.override_load_inline():
        assert headers_of(module.load("project", SOURCES)) == "lean"
        options = {"is_python_module": False, "is_standalone": True}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCH_EXTENSIONS_DIR", str(project.parent))
            (program := project.parent / "program.cpp").write_text("int main() { return 3; }")
            path = module.load("program", str(program), **options)
    assert subprocess.run([path]).returncode == 3 and module.load is torchs


def test_a_build_changes_nothing_that_another_thread_sees(cache, monkeypatch):
    public, run, seen = torch_loader.public_module(), watchdog.run, []

    def state():
        return dict(os.environ), dict(vars(public)), sys.modules[public.__name__], os.getcwd()

    monkeypatch.setenv("CXX", "g++ -m64")
    monkeypatch.setattr(watchdog, "run", lambda *x: (seen.append(state()), run(*x))[1])
    assert vk.load_inline("guest", "int f() { return 1; }", functions="f").f() == 1
    assert seen == [state()]


RELOCATED = "__device__ int value(); __global__ void k(int* x) { *x = value(); }\n"


def test_relocatable_device_code_is_linked(project):
    write(
        {
            "a/part.cu": RELOCATED + FILES["a/part.cu"],
            "c.cu": "__device__ int value() { return 1; }",
        }
    )
    flags = ["-rdc=true"]
    assert vk.load("relocated", [*SOURCES, "c.cu"], extra_cuda_cflags=flags).f() == 21
    with pytest.raises(vk.CompileError, match=r"nvlink.*Undefined reference"):
        vk.load("relocated", SOURCES, extra_cuda_cflags=flags)
    source = f"{RELOCATED}__device__ int value() {{ return 1; }}\n{ECHO}"
    assert echoed(vk.Template(source, flags=flags).specialize(VALUE=7)) == 7


def test_line_numbers_name_files_that_last(project, cache):
    write({"k.cuh": "__device__ __noinline__ int g() { return 1; }"})
    text = '#include "k.cuh"\n__global__ void k(int* x) { *x = g(); assert(*x); }\n'
    write({"k.cu": (text := f"#include <cassert>\n{text}")})
    flags = ["-lineinfo"]
    paths = [
        vk.Template.from_file("k.cu", flags=flags).build(),
        vk.Template(text, "cell", flags=flags).build(),
        vk.load("lined", [*SOURCES, "k.cu"], extra_cuda_cflags=flags).__file__,
        vk.load_inline("lined", "int f() { return 0; }", text, None, "f", [], flags).__file__,
    ]
    kept = "", "cell.src.cu", "", "cuda_sources.src.cu"
    for path, name in zip(map(Path, paths), kept, strict=True):
        source = path.with_name(name) if name else project / "k.cu"
        assert source.read_text() == text
        binary = path.read_bytes()
        where = bytes(source.parent) if name else b"/my _"
        assert where in binary and source.name.encode() in binary


CUTE = """#include <cute/tensor.hpp>
int area() { return cute::size(cute::make_layout(cute::make_shape(cute::Int<SIDE>{}, 3))); }
"""


@needs_cutlass
def test_cute_in_a_template_and_in_a_lean_extension():
    source = CUTE + ECHO.replace("VALUE", "area() + sizeof(T)")
    template = vk.Template(source, libraries=["cutlass"])
    assert echoed(template.specialize(SIDE=4, T=torch.float32)) == 16
    flags = ["-DSIDE=5"]
    module = vk.load_inline("cute", "int area();", CUTE, None, "area", extra_cuda_cflags=flags)
    assert (module.area(), headers_of(module)) == (15, "lean")


def test_a_missing_cutlass_has_its_remedy(monkeypatch):
    with pytest.raises(vk.CompileError, match=r'libraries=\["cutlass"\]'):
        vk.Template(CUTE).build(SIDE=1)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(vk.CompileError, match="pip install nvidia-cutlass"):
        vk.Template(CUTE, libraries=["cutlass"]).build(SIDE=1)


def test_a_gpu_gets_all_its_features():
    source = '__global__ void k() { asm volatile("tcgen05.fence::before_thread_sync;"); }'
    if toolchain.find_toolkit().release < (12, 8):
        pytest.skip("sm_100 needs CUDA 12.8")
    assert "for 'sm_100a'" in vk.Template(source).build("sm_100").with_name("ptxas.txt").read_text()
