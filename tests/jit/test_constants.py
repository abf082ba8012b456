"""A constant is never ignored: the code sees the given value, or an error names the line."""

import pytest
import torch

import vortex_kernels as vk
from tests.jit.support import ECHO, echoed

pytestmark = pytest.mark.usefixtures("cache")

# Each is on line 2, and would have the code see 256.
HIDING = {
    "macro": "#define VALUE 256",
    "macro after undef": "#undef VALUE\n#define VALUE 256",
    "namespace": "namespace own { constexpr int VALUE = 256; }",
    "member": "struct Tile { static constexpr int VALUE{256}; };",
    "enumerator": "namespace own { enum { OTHER = 255, VALUE }; }",
    "local": "int f() { const auto [VALUE, b] = int2{256, 0}; return VALUE; }",
    "by a macro": "DECLARE(VALUE)",
    "default of a parameter": "template <int VALUE = 256> int f() { return VALUE; }",
    "GPU pass": "__global__ void k(int* x) { GPU_ONLY(const int VALUE = 256;) *x = VALUE; }",
}
MACROS = """#define DECLARE(name) namespace own { constexpr int name = 256; }
#ifdef __CUDA_ARCH__
#define GPU_ONLY(code) code
#else
#define GPU_ONLY(code)
#endif
"""


@pytest.mark.parametrize("how", HIDING)
def test_a_definition_of_the_sources_own_is_an_error_at_its_line(tmp_path, cache, how):
    (tmp_path / "macros.h").write_text(MACROS)
    (tmp_path / "main.cu").write_text(f'#include "macros.h"\n{HIDING[how]}\n{ECHO}')
    with pytest.raises(vk.CompileError, match=r"main\.cu[(:]2\b.*constant VALUE was given as 64"):
        vk.Template.from_file(tmp_path / "main.cu").build(VALUE=64)
    assert not list(cache.rglob("*.so"))


@pytest.mark.parametrize("text", ["#define T float", "namespace own { typedef float T; }"])
@pytest.mark.parametrize("absolute", [False, True])
def test_the_same_in_a_header(tmp_path, text, absolute):
    header = tmp_path / "own.h"
    header.write_text(f"\n\n{text}\n")
    source = f'#include "{header if absolute else header.name}"\nT x;'
    with pytest.raises(vk.CompileError, match=rf"{header}[(:]3\b.*constant T was given"):
        vk.Template(source, include_dirs=[tmp_path]).build(T=torch.int32)


@pytest.mark.parametrize(
    "source",
    ["__global__ void k(int* x, int N) { *x = N; }", "template <int N> int f() { return N; }"],
)
def test_a_parameter_may_not_take_every_use(source):
    with pytest.raises(vk.CompileError, match=r"kernel\.cu\(2\).*constant N was given"):
        vk.Template(f"\n{source}").build(N=64)


def test_names_that_are_shared_and_hide_nothing():
    source = """
#include <array>
template <typename T> T twice(T x) { return x + x; }
template <int VALUE> int plus_one() { return VALUE + 1; }
int same(int VALUE) { return VALUE; }
struct Sizes { int VALUE; };
enum class Kind { VALUE };
namespace own { constexpr int VALUE = 7; using T = ::T; }
#define VALUE 7
#if 0
#define VALUE 256
namespace dead { constexpr int VALUE = 256; }
#endif
VORTEX_ENTRY cudaError_t echo(cudaStream_t) {
  Sizes sizes;
  sizes.VALUE = same(1) * VALUE;
  const std::array<T, VALUE> values = {VALUE, T(1)};
  return cudaError_t(twice<T>(plus_one<VALUE>()) + sizes.VALUE + values[0]);
}
"""
    assert echoed(vk.Template(source).specialize(VALUE=7, T=torch.int32)) == 16 + 7 + 7


def test_a_default_under_ifndef():
    template = vk.Template(f"#ifndef VALUE\n#define VALUE 256\n#endif\n{ECHO}")
    assert [echoed(template.specialize(**given)) for given in ({}, {"VALUE": 64})] == [256, 64]


@pytest.mark.parametrize(
    ("tile", "fast", "expected"), [(128, True, 111), (64, False, 222), (-(2**40), True, 321)]
)
def test_conditions_see_integers_and_booleans(tmp_path, tile, fast, expected):
    (tmp_path / "big.h").write_text(
        "#define ABOVE(x, y) \\\n  (x > y)\n#define BIG ABOVE(TILE, 64)\n"
    )
    source = """#include "big.h"
#include "cuda_fp16.h"
#if defined(FAST) && FAST  /* A comment that
                              goes on. */
constexpr int kOnes = 1;
#else
constexpr int kOnes = 2;
#endif
#if BIG
constexpr int kTens = 10;
#else
constexpr int kTens = 20;
#endif
#if TILE == 128
#define VALUE 100 + kTens + kOnes
#elif -TILE > 0
#define VALUE 300 + kTens + kOnes
#else
#define VALUE 200 + kTens + kOnes
#endif
static_assert(__LINE__ == 21);
"""
    template = vk.Template(source + ECHO, include_dirs=[tmp_path])
    assert echoed(template.specialize(TILE=tile, FAST=fast)) == expected


@pytest.mark.parametrize(
    ("source", "value", "message"),
    [
        ("\n#if X > 1\n#endif", 1.5, "reads constant X, which is 1.5"),
        ("\n#define BIG (X > 1)\n#if BIG\n#endif", 1.5, "reads constant X"),
        ("\n#if X\n#endif", torch.float16, "reads constant X"),
        ("\n#ifdef X\n#endif", False, "Write `#if X`"),
        ("\n#if !defined(X)\nint slow;\n#endif", False, "Write `#if X`"),
    ],
)
def test_conditions_that_would_mislead(cache, source, value, message):
    with pytest.raises(vk.UnsupportedInput, match=rf"kernel\.cu:2: .*{message}"):
        vk.Template(source).build(X=value)
    assert not cache.exists()


def test_defaults_of_every_type():
    source = """
#ifndef ON
#define ON true
#endif
#if !defined(T)
using T = float;
#endif
#ifndef WIDE
#define WIDE T
#endif
static_assert(!ON && sizeof(WIDE) == 8);
"""
    assert vk.Template(source).build(ON=False, T=torch.float64).is_file()


def test_a_macro_of_the_flags_or_of_the_system():
    with pytest.raises(vk.CompileError, match="constant VALUE is already a macro"):
        vk.Template(ECHO, flags=["-DVALUE=256"]).build(VALUE=64)
    with pytest.raises(vk.CompileError, match="a header of the system or the toolkit defines B0"):
        vk.Template("#include <termios.h>\nint x = B0;").build(B0=64)
