"""The arguments, the cache and the errors of `load_inline`."""

import ctypes
import inspect
import json
import subprocess
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from tests.jit.support import compiles, kernels_in, start_build
from tests.support import run_python
from vortex_kernels.jit import target
from vortex_kernels.jit.binding import launcher
from vortex_kernels.jit.build import torch_loader

SEVEN = "int seven() { return 7; }"


def load(cpp=SEVEN, cuda=None, functions="seven", name="tiny", **options):
    return vk.load_inline(name, cpp, cuda, functions=functions, **options)


def script(cpp, call):
    loaded = f"vk.load_inline('tiny', {cpp!r}, functions=['f'])"
    return f"import torch, vortex_kernels as vk; m = {loaded}; print({call})"


def test_the_signature_is_torchs():
    def listed(function):
        return [(x.name, x.default) for x in inspect.signature(function).parameters.values()]

    theirs = listed(torch_loader.public_module().load_inline)
    newer = [("gil_not_used", False)]
    assert listed(vk.load_inline) in ([*theirs, ("lean", True)], [*theirs, *newer, ("lean", True)])


@pytest.mark.thorough
def test_gil_not_used_reaches_the_module():
    module = load(gil_not_used=True)
    assert (module.seven(), headers_of(module)) == (7, "torch")
    assert "mod_gil_not_used" in Path(module.__file__).with_name("source.cu").read_text()


THREADS = """
#include <mutex>
torch::Tensor once(int64_t n) {
  static auto kept = torch::ones({n, n}).matmul(torch::ones({n, n}));
  return kept;
}
torch::Tensor locked(torch::Tensor x) {
  static std::mutex mutex;
  std::lock_guard<std::mutex> guard(mutex);
  return x.matmul(x);
}
double shared(torch::Tensor scratch, double value) {
  scratch.fill_(value);
  return scratch.mean().item<double>();
}
"""


def test_threads_take_turns_as_with_torchs_headers():
    """In a child, because what goes wrong is a deadlock."""
    script = f"""
import faulthandler, torch, vortex_kernels as vk
from concurrent.futures import ThreadPoolExecutor
from tests.jit.extension.support import headers_of
m = vk.load_inline("threads", {THREADS!r}, functions=["once", "locked", "shared"])
assert headers_of(m) == "lean"
faulthandler.dump_traceback_later(60, exit=True)
scratch = torch.empty(64, 64)
with ThreadPoolExecutor(4) as pool:
    assert all(x[0, 0] == 500 for x in pool.map(m.once, [500] * 4))
    assert all(x[0, 0] == 64 for x in pool.map(m.locked, [torch.ones(64, 64)] * 200))
    assert list(pool.map(lambda n: m.shared(scratch, n), range(2000))) == list(range(2000))
"""
    run_python("-c", script)


def test_a_manifest_that_lacks_a_field_is_rebuilt(cache):
    manifest = Path(load().__file__).with_name("manifest.json")
    fields = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({name: fields[name] for name in fields.keys() - {"libraries"}}))
    assert load().seven() == 7
    assert "libraries" in json.loads(manifest.read_text())


def test_another_major_version_of_dlpack_is_refused(cache, monkeypatch):
    table, name = (ctypes.c_uint32 * 16)(2), b"dlpack_exchange_api"
    kinds = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    capsule = ctypes.PYFUNCTYPE(*kinds)(("PyCapsule_New", ctypes.pythonapi))(table, name, None)
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", capsule)
    monkeypatch.setattr(launcher, "_given", [])
    for loading in (load, lambda: launcher.load(target.current_arch())):
        with pytest.raises(vk.CompileError, match="DLPack version 2"):
            loading()


def test_sources_functions_and_flags(tmp_path):
    odd = tmp_path / "a b$c'd"
    odd.mkdir()
    (odd / "first.h").write_text("constexpr int kFirst = 1;")
    (tmp_path / "second.h").write_text("constexpr int kSecond = 2;")
    cpp = ['#include "first.h"\nint in_cuda();', "std::string text() { return TEXT; }"]
    cuda = ["#include <second.h>", "int in_cuda() { return kSecond + ADD(PLAIN, 30); }"]
    doc = 'say "é"\n); \\'
    module = vk.load_inline(
        "flags",
        cpp,
        cuda,
        functions={"text": doc, "in_cuda": "other"},
        extra_cflags=["-O2 -Wall", """-DTEXT='"$HOME; `x` a,b"'"""],
        extra_cuda_cflags=["-D", "PLAIN=400", "'-DADD(a,b)=a+b'", f"-I{tmp_path}", "-lineinfo"],
        extra_ldflags=["", "-lm"],
        extra_include_paths=[str(odd), "/no/such/folder"],
    )
    assert (module.text(), module.in_cuda()) == ("$HOME; `x` a,b", 432)
    assert (module.__name__, module.text.__name__, module.text.__doc__) == ("flags", "text", doc)
    assert headers_of(module) == "lean"
    assert len(cpp) == len(cuda) == 2


def test_edits_are_noticed_and_nothing_else_is_built(cache, tmp_path):
    def archive(value):
        (tmp_path / "x.cpp").write_text(f"int linked() {{ return {value}; }}")
        subprocess.run(
            "g++ -fPIC -c x.cpp && ar rc libx.a x.o", shell=True, cwd=tmp_path, check=True
        )

    def current():
        counter = "inline int next() { static int calls; return ++calls; }"
        cpp = f'#include "{header}"\n{counter} int linked();'
        cpp += "auto seven() { return std::make_tuple(VALUE, linked(), next()); }"
        return load(cpp, extra_ldflags=[f"-L{tmp_path}", "-lx"])

    header = tmp_path / "value.h"
    header.write_text("#define VALUE 1")
    archive(10)
    first = current()
    assert first.seven() == (1, 10, 1)
    assert current() is first
    header.write_text("#define VALUE 2")
    assert current().seven() == (2, 10, 1)
    archive(20)
    assert current().seven() == (2, 20, 1)
    assert first.seven() == (1, 10, 2)
    assert len(kernels_in(cache)) == 3


def test_racing_processes_build_once_and_a_warm_one_needs_no_compiler(cache):
    text = script("auto f() { static auto kept = torch::ones({2}); return kept; }", "m.f().sum()")
    results = [x.communicate() for x in [start_build(text) for _ in range(2)]]
    assert [out for out, _ in results] == ["tensor(2.)\n"] * 2
    assert sum(compiles(err) for _, err in results) == 1
    light = "; import sys; assert 'torch.utils.cpp_extension' not in sys.modules"
    assert run_python("-c", text + light, VORTEX_NO_COMPILE=1).stdout == "tensor(2.)\n"
    assert "tiny" in run_python("-m", "vortex_kernels", "cache", "list").stdout


def test_no_compile(cache, monkeypatch):
    monkeypatch.setenv("VORTEX_NO_COMPILE", "1")
    with pytest.raises(vk.CompileError, match=r"tiny for sm_\w+ is not in the cache"):
        load()


def test_a_lean_binary_serves_every_torch(monkeypatch):
    first = load()
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert load() is first


def test_build_directory_and_verbose(cache, tmp_path, capsys):
    (tmp_path / "beside.h").write_text(SEVEN)
    module = load('#include "beside.h"', build_directory=str(tmp_path), verbose=True)
    assert module.seven() == 7
    assert Path(module.__file__).is_relative_to(tmp_path / "vortex_kernels")
    assert not cache.exists()
    assert "c++ " in capsys.readouterr().out


def test_the_target_is_the_users_or_else_ours(monkeypatch):
    def targets(**options):
        cuda = "__global__ void kernel() {}"
        module = load(cuda=cuda, no_implicit_headers=True, **options)
        return Path(module.__file__).with_name("ptxas.txt").read_text()

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert f"for '{vk.jit.target.current_arch()}'" in targets()
    assert "for 'sm_80'" in targets(extra_cuda_cflags=["-arch=sm_80"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a-b"}, "name is 'a-b'"),
        ({"cpp": b"int x;"}, "cpp_sources is a bytes"),
        ({"functions": 3}, "functions is 3"),
        ({"functions": ['x"); evil("']}, "the name of a C\\+\\+ function"),
        ({"functions": None}, "nothing could be called"),
        ({"extra_cflags": "-O3"}, "a list of strings"),
        ({"extra_cflags": ["-DA='"]}, "no closing quotation"),
        ({"extra_cflags": ["-imacros", "x.h"]}, "edits would go unnoticed"),
        ({"extra_cuda_cflags": ["-O3;ls"]}, "holds '-O3;ls'"),
        ({"extra_ldflags": ["'a\nb'"]}, "one line"),
        ({"sycl_sources": "x"}, "SYCL"),
        ({"cuda": "int x;", "with_cuda": False}, "with_cuda is False"),
        ({"build_directory": "/no/such/folder"}, "not a folder"),
    ],
)
def test_refusals(cache, options, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        load(**options)
    assert not cache.exists()


def test_a_link_flag_is_never_run_as_a_command(tmp_path):
    with pytest.raises(vk.CompileError, match="touch"):
        load(extra_ldflags=[f"'$(touch {tmp_path}/ran)'"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("cpp", "cuda", "message"),
    [
        (SEVEN, "\n__global__ void k(int* x) { *x = 1 }", r"cuda_sources\(2\): error: expected"),
        (["", "int seven() {\n torch::Tensor t = tensr; }"], None, r"cpp_sources\[1\]:2:.*tensr"),
        ("int seven();", None, r"undefined reference to `seven\(\)"),
        ("int eight();", None, r"functions.*seven"),
        ('#include "absent.h"', None, r"absent\.h: No such file"),
    ],
)
def test_a_users_error_is_reported_once_at_their_line(cache, cpp, cuda, message):
    with pytest.raises(vk.CompileError, match=message) as error:
        load(cpp, cuda)
    assert len(str(error.value).splitlines()) < 20
    assert len(list(cache.rglob("failure.log"))) == 1
    assert "torch's headers" not in str(error.value)


def test_what_fails_to_compile_lean_is_built_with_torchs_headers_and_remembered(cache):
    text = script("auto f(torch::Tensor x) { return x.tril(); }", "m.f(torch.ones(2, 2)).sum()")
    results = [x.communicate() for x in [start_build(text) for _ in range(2)]]
    assert [out for out, _ in results] == ["tensor(3.)\n"] * 2
    said = "".join(err for _, err in results)
    assert compiles(said) == 2
    assert said.count("compiling tiny for") - said.count("torch's headers, because of `tril`") == 1
    assert run_python("-c", text, VORTEX_NO_COMPILE=1).stderr == ""
    upgraded = text.replace("m = ", "torch.__version__ = '9.9'; m = ")
    assert "not in the cache" in run_python("-c", upgraded, check=False, VORTEX_NO_COMPILE=1).stderr


def test_a_module_of_the_users_own_can_be_edited(cache):
    source = """#include <Python.h>
    #define JOIN(a, b) a##b
    #define INIT(name) JOIN(PyInit_, name)
    PyModuleDef definition = {PyModuleDef_HEAD_INIT, "own", "%s", -1};
    PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }"""
    for doc in ("first", "second"):
        module = vk.load_inline("own", source % doc, no_implicit_headers=True)
        assert (module.__name__, module.__doc__, headers_of(module)) == ("own", doc, "torch")


@pytest.mark.thorough
def test_operators_are_registered_once():
    source = """#include <torch/library.h>
    TORCH_LIBRARY(vortex_test, m) { m.def("twice", [](int64_t x) { return 2 * x; }); }"""
    for _ in range(2):
        path = vk.load_inline("ops", source, is_python_module=False, no_implicit_headers=True)
    assert Path(path).is_file()
    assert torch.ops.vortex_test.twice(21) == 42


def test_override_serves_a_script_that_cannot_be_edited():
    cpp_extension = torch_loader.public_module()
    torchs, names = cpp_extension.load_inline, {}
    text = "from torch.utils.cpp_extension import load_inline\n"
    text += "module = load_inline('scripted', 'int f() { return 8; }', functions=['f'])"
    with pytest.raises(KeyError), vk.override_load_inline():
        with vk.override_load_inline():
            pass
        exec(text, names)
        raise KeyError
    assert cpp_extension.load_inline is torchs
    assert names["module"].f() == 8
    assert headers_of(names["module"]) == "lean"
