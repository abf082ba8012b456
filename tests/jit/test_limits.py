"""Sources that are too large, compiles that take too long, and too many variants."""

import signal
import warnings

import pytest

import vortex_kernels as vk
from tests.jit.support import ECHO, ENDLESS, build, build_script, compilers, eventually, start_build
from vortex_kernels.jit import template
from vortex_kernels.jit.build import source


@pytest.fixture
def endless(tmp_path, monkeypatch):
    """A source that never finishes compiling. Builds run under the same folder."""
    (tmp_path / "endless.h").write_text(ENDLESS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    return '#include "endless.h"\n' + ECHO


def test_a_long_compile_is_stopped(endless, cache, tmp_path, monkeypatch):
    """The compiler ignores signals, as nvcc does with an interrupt during one of its steps."""
    (tmp_path / "gcc").write_text('#!/bin/sh\ntrap "" INT TERM\nexec gcc "$@"\n')
    (tmp_path / "gcc").chmod(0o700)
    monkeypatch.setenv("CC", str(tmp_path / "gcc"))
    monkeypatch.setenv("VORTEX_COMPILE_TIMEOUT", "1.5")
    with pytest.raises(vk.CompileError, match=r"stopped after 1\.5 s\. Raise VORTEX_COMPILE_TIME"):
        vk.Template(endless).build(VALUE=7)
    eventually(lambda: not compilers(tmp_path))
    monkeypatch.setenv("VORTEX_COMPILE_TIMEOUT", "inf")
    assert build().exists()


@pytest.mark.parametrize("many", [False, True])
def test_an_interrupt_of_python_alone_ends_the_compiler(endless, cache, tmp_path, many):
    (tmp_path / "slow.cu").write_text(endless)
    batch = (
        "from vortex_kernels.cli import main; print(main(['build', 'slow.cu', '-DVALUE=1,2,3']))"
    )
    builder = start_build(batch if many else build_script(endless))
    eventually(lambda: "cc1plus" in compilers(tmp_path))
    builder.send_signal(signal.SIGINT)  # As a notebook does, and unlike Ctrl-C.
    out, err = builder.communicate(timeout=60)
    assert out == "130\n" if many else "KeyboardInterrupt" in err
    eventually(lambda: not compilers(tmp_path))


@pytest.mark.parametrize("value", ["0", "-1", "soon", "nan"])
def test_a_bad_time_limit(cache, monkeypatch, value):
    monkeypatch.setenv("VORTEX_COMPILE_TIMEOUT", value)
    with pytest.raises(vk.UnsupportedInput, match="VORTEX_COMPILE_TIMEOUT is"):
        build()


def test_a_source_or_header_that_is_too_large(cache, tmp_path):
    text = " " * (source.MAX_SOURCE_BYTES + 1)
    (tmp_path / "large.cu").write_text(text)
    for make in (
        lambda: vk.Template(text),
        lambda: vk.Template.from_file(tmp_path / "large.cu"),
        lambda: vk.Template("#include <large.cu>", include_dirs=[tmp_path]),
    ):
        with pytest.raises(
            vk.UnsupportedInput, match="16,777,217 bytes; accepted: up to 16,777,216"
        ):
            make().build()
    assert not cache.exists()


@pytest.mark.thorough
def test_many_variants_warn_once_and_name_the_constant(cache, monkeypatch):
    monkeypatch.setattr(template, "_MANY_VALUES", 2)
    echo = vk.Template(ECHO.replace("VALUE", "FIXED + VALUE"))
    with pytest.warns(RuntimeWarning, match="3 values of VALUE") as caught:
        for value in (1, 2, 1, 3, 4):
            echo.specialize(FIXED=1, VALUE=value)
    assert [warning.filename for warning in caught] == [__file__]

    monkeypatch.setattr("vortex_kernels.jit.cache.lookup.built", [])  # As in a new process.
    echo = vk.Template(ECHO.replace("VALUE", "FIXED + VALUE"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for value in (1, 2, 3, 4):
            echo.specialize(FIXED=1, VALUE=value)
