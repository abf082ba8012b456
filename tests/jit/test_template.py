"""Constants, sources and headers, through the real compiler."""

import enum
import math
import os
import shutil
import time

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, compiles, echoed
from tests.support import run_python
from vortex_kernels.jit import report
from vortex_kernels.jit.build import source

pytestmark = pytest.mark.usefixtures("cache")


def test_compiles_once_for_each_set_of_constants(capfd):
    template = vk.Template(ECHO, name="echo")
    seven, eight = template.specialize(VALUE=7), template.specialize(VALUE=8)
    assert (echoed(seven), echoed(eight)) == (7, 8)
    assert template.specialize(VALUE=7) is seven
    assert echoed(vk.Template(ECHO, name="echo").specialize(VALUE=8)) == 8
    out, err = capfd.readouterr()
    assert out == ""
    assert compiles(err) == 2
    assert "compiling echo(VALUE=7) for sm_" in err


@pytest.mark.parametrize(("level", "lines"), [("WARNING", 0), ("INFO", 1), ("DEBUG", 2)])
def test_the_logging_level_decides_what_a_compile_says(capfd, caplog, level, lines):
    caplog.set_level(level, "vortex_kernels")
    vk.Template(ECHO, name="echo").build(VALUE=7)
    said = [line.split()[1] for line in capfd.readouterr().err.splitlines()]
    assert said == ["compiling", "compiled"][:lines]


def test_constants_arrive_with_their_types():
    checks = {
        "SMALL": (-(2**31), "is<int, decltype(SMALL)> && SMALL == INT32_MIN"),
        "LARGE": (2**31, "is<int64_t, decltype(LARGE)> && LARGE == 1LL << 31"),
        "LOWEST": (-(2**63), "LOWEST == INT64_MIN"),
        "FLAG": (True, "is<bool, decltype(FLAG)> && FLAG"),
        "TENTH": (0.1, "is<float, decltype(TENTH)> && TENTH == 0.1f"),
        "NOT_A_NUMBER": (math.nan, "NOT_A_NUMBER != NOT_A_NUMBER"),
        "BOTTOM": (-math.inf, "BOTTOM < -3.4e38f"),
        "CHOICE": (enum.IntEnum("Choice", "A B").B, "CHOICE == 2"),
        "T": (torch.bfloat16, "is<__nv_bfloat16, T>"),
        "BYTE": (torch.float8_e4m3fn, "is<__nv_fp8_e4m3, BYTE> && sizeof(BYTE) == 1"),
    }
    text = "template <class A, class B> constexpr bool is = std::is_same_v<const A, const B>;\n"
    text += "".join(f"static_assert({claim});\n" for _, claim in checks.values())
    constants = {name: value for name, (value, _) in checks.items()}
    assert vk.Template(text).build(**constants).is_file()
    with pytest.raises(vk.CompileError, match="static assertion failed"):
        vk.Template(text).build(**constants | {"FLAG": 1})


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"VALUE": '1; system("id")'}, "VALUE is a str"),
        ({"VALUE": None}, "VALUE is a NoneType"),
        ({"VALUE": 2**63}, "64-bit"),
        ({"VALUE": 1e39}, "32-bit float"),
        ({"VALUE": torch.complex64}, "accepted dtypes"),
        ({"VALUE": 1, "VALEU": 1}, "VALEU was given, but the template never uses it"),
        ({"VALUE": 1, "COMMENTED": 1}, "COMMENTED was given"),
        ({"VALUE": 1, "TESTED": 1.0}, "Use `if constexpr`"),
        ({"VALUE": 1, "verbose": True}, "UPPER_CASE"),
        ({"VALUE": 1, "A = 0; int B": 1}, "UPPER_CASE"),
        ({"VALUE": 1, "arch": "sm_90; id"}, "arch is"),
    ],
)
def test_bad_constants_are_refused_before_any_build(cache, constants, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.Template(ECHO + "// COMMENTED\n#if TESTED\n#endif").build(**constants)
    assert not cache.exists()


@pytest.mark.parametrize("name", ["../up", "a b", "$(id)", "a;b", "", ".hidden", "-x", "a\n", 3])
def test_bad_names(name):
    with pytest.raises(vk.UnsupportedInput, match="name is"):
        vk.Template(ECHO, name=name)


@pytest.mark.parametrize("flags", [["-DX=$(id)"], ["-O3 -g"], ["-I/x"], ["-arch=sm_80"], "-O3"])
def test_bad_flags(flags):
    with pytest.raises(vk.UnsupportedInput, match="flags"):
        vk.Template(ECHO, flags=flags)


def test_missing_paths(tmp_path):
    with pytest.raises(vk.UnsupportedInput, match="not a file"):
        vk.Template.from_file(tmp_path / "absent.cu")
    with pytest.raises(vk.UnsupportedInput, match="not a folder"):
        vk.Template(ECHO, include_dirs=[tmp_path / "absent"])
    with pytest.raises(vk.UnsupportedInput, match="from_file"):
        vk.Template(tmp_path)


def test_flags_are_part_of_the_key():
    modules = [vk.Template(ECHO, flags=[f"-DVALUE={n}"]).specialize() for n in (4, 5)]
    assert list(map(echoed, modules)) == [4, 5]


def test_how_a_file_was_saved_makes_no_difference(tmp_path):
    text = "// caf\xe9\n#define TWICE(x) \\\n  (2 * x)\n" + ECHO
    saved = [
        text.encode(),
        text.replace("\n", "\r\n").encode(),
        text.encode("utf-8-sig"),
        text.encode("latin-1"),
    ]
    libraries = set()
    for data in saved:
        (tmp_path / "saved.cu").write_bytes(data)
        libraries.add(vk.Template.from_file(tmp_path / "saved.cu").build(VALUE=1))
    assert len(libraries) == 1


def test_edits_to_headers_and_the_template_are_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_STAMP_SETTLES_NS", 0)  # Trust the stamps at once.
    for folder in ("kernels", "library"):
        (tmp_path / folder).mkdir()
    main, inner = tmp_path / "kernels/main.cu", tmp_path / "inner.cuh"
    main.write_text('#include "outer.cuh"\n' + ECHO)
    (tmp_path / "library/outer.cuh").write_text('#include "../inner.cuh"\n')
    inner.write_text("constexpr int VALUE = 3;\n")
    template = vk.Template.from_file(main, include_dirs=[tmp_path / "library"])
    assert echoed(template.specialize()) == 3

    inner.write_text("constexpr int VALUE = 4;\n")
    assert echoed(template.specialize()) == 4
    (tmp_path / "kernels/outer.cuh").write_text("constexpr int VALUE = 5;\n")
    assert echoed(template.specialize()) == 5
    main.write_text(ECHO.replace("VALUE", "6"))
    assert echoed(template.specialize()) == 6


@pytest.mark.thorough
def test_an_edit_that_keeps_size_and_date_is_seen_here_and_in_a_new_process(tmp_path):
    main, header = tmp_path / "main.cu", tmp_path / "value.h"
    main.write_text('#include "value.h"\n' + ECHO)
    header.write_text("#define VALUE 3\n")
    os.utime(header, (0, 0))
    template = vk.Template.from_file(main)
    assert echoed(template.specialize()) == 3
    header.write_text("#define VALUE 4\n")
    os.utime(header, (0, 0))
    script = (
        f"import vortex_kernels as vk; vk.Template.from_file({str(main)!r}).specialize().echo()"
    )
    assert "CUDA error 4" in run_python("-c", script, check=False).stderr
    assert echoed(template.specialize()) == 4


def test_unchanged_files_are_not_read_again(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 2**62)
    template = vk.Template(ECHO)
    module = template.specialize(VALUE=7)
    monkeypatch.setattr(source, "_read", None)
    assert template.specialize(VALUE=7) is module


def test_a_computed_include_is_refused():
    with pytest.raises(vk.CompileError, match=r"kernel\.cu:2:.* a macro names this include"):
        vk.Template('#define WHICH "a.h"\n#include WHICH\n').build()


@pytest.mark.parametrize("name", ["my fólder (it's #1)", "$(touch x); `y`: z"])
def test_awkward_paths_build_and_moving_them_needs_no_recompile(tmp_path, monkeypatch, capfd, name):
    before, after = tmp_path / name, tmp_path / "moved"
    (before / "tmp dir").mkdir(parents=True)
    (before / "ker nél;.cu").write_text('#include "hé ader.h"\n' + ECHO, encoding="utf-8")
    (before / "hé ader.h").write_text("#define VALUE 9\n")
    for folder in (before, after):
        monkeypatch.setattr("tempfile.tempdir", str(folder / "tmp dir"))
        monkeypatch.setenv("VORTEX_CACHE_DIR", str(folder / "cäche"))
        assert echoed(vk.Template.from_file(folder / "ker nél;.cu").specialize()) == 9
        if folder == before:
            shutil.move(before, after)
    assert compiles(capfd.readouterr().err) == 1


def test_a_broken_source_gives_the_compilers_error_every_time(tmp_path, cache):
    (tmp_path / "helper.h").write_text("\nint one = missing_in_header;\n")
    path = tmp_path / "broken.cu"
    path.write_text('#include "helper.h"\n\n__global__ void f() { missing_here = N; }\n')
    template = vk.Template.from_file(path)
    for _ in range(2):
        with pytest.raises(vk.CompileError) as error:
            template.build(N=1)
        message = str(error.value)
        assert f'{path}(3): error: identifier "missing_here"' in message
        assert f'{tmp_path}/helper.h(2): error: identifier "missing_in_header"' in message
        assert str(error.value.log) in message
        assert "missing_here" in error.value.log.read_text()
    assert not list(cache.rglob("*.so"))


def test_an_undefined_function_is_a_compile_error():
    with pytest.raises(vk.CompileError, match=r"undefined reference to .absent"):
        vk.Template("int absent();\n" + ECHO.replace("VALUE", "absent()")).build()


def test_the_target_comes_from_arch_or_the_gpu_and_the_environment_is_kept(monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    monkeypatch.setenv("VORTEX_ARCH", "sm_86")
    before = dict(os.environ), cpp_extension.CUDA_HOME
    template = vk.Template("__global__ void kernel() {}")
    assert "for 'sm_80'" in report.read_report(template.build(arch="sm_80"))
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (8, 6)
    default = report.read_report(template.build())
    assert f"for 'sm_{major}{minor}" in default
    assert "sm_75" not in default
    assert (dict(os.environ), cpp_extension.CUDA_HOME) == before


def test_an_include_that_goes_into_a_folder_and_out_again(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "a.h").write_text("#define VALUE 3\n")
    (tmp_path / "main.cu").write_text('#include "sub/../a.h"\n' + ECHO)
    assert echoed(vk.Template.from_file(tmp_path / "main.cu").specialize()) == 3


def test_two_headers_that_a_link_would_confuse(tmp_path):
    (tmp_path / "far/sub").mkdir(parents=True)
    (tmp_path / "sub").symlink_to(tmp_path / "far/sub")
    (tmp_path / "a.h").write_text("int near;\n")
    (tmp_path / "far/a.h").write_text("int far;\n")
    (tmp_path / "main.cu").write_text('#include "a.h"\n#include "sub/../a.h"\n')
    with pytest.raises(vk.CompileError, match=r"main\.cu:2: this leads to another file"):
        vk.Template.from_file(tmp_path / "main.cu").build()


def test_includes_have_a_stated_limit(tmp_path):
    for depth in range(600):
        (tmp_path / f"{depth}.h").write_text(f'#include "{depth + 1}.h"\n')
    (tmp_path / "600.h").write_text("#define VALUE 3\n")
    with pytest.raises(vk.CompileError, match="nested over 200 deep"):
        vk.Template('#include "0.h"\n' + ECHO, include_dirs=[tmp_path]).build()
    assert vk.Template('#include "410.h"\n' + ECHO, include_dirs=[tmp_path]).build().is_file()
