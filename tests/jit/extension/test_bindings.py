"""PYBIND11_MODULE and TORCH_LIBRARY with the lean headers, against the same with torch's."""

import copy
import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch

import vortex_kernels as vk
from tests.jit.extension.support import headers_of
from tests.jit.extension.test_agreement import outcome
from vortex_kernels.jit.extension import operators

SOURCE = r"""
#include <torch/extension.h>
using torch::Tensor;
using namespace py::literals;

Tensor scale(const Tensor& x, double factor, std::optional<Tensor> bias) {
  const Tensor out = x.mul(factor);
  return bias ? out + *bias : out;
}
std::tuple<Tensor, Tensor> halves(Tensor x, int at) noexcept {
  return {x.slice(0, 0, at).clone(), x.slice(0, at).clone()};
}
void fill(Tensor& out, int64_t value) { out.fill_(value); }
std::string seen(Tensor x, at::IntArrayRef sizes, bool flag, std::string text) {
  return c10::str(x.defined(), sizes, flag, text);
}
void fail(int64_t how) {
  TORCH_CHECK(how != 0, "check");
  TORCH_CHECK_VALUE(how != 1, "value");
  TORCH_CHECK_INDEX(how != 2, "index");
  if (how == 3) throw std::invalid_argument("invalid");
  if (how == 4) throw std::out_of_range("range");
  if (how == 5) throw std::overflow_error("overflow");
  if (how == 6) throw std::runtime_error("runtime");
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "The module.";
  m.def("scale", &scale, "Scales.", py::arg("x"), py::arg("factor") = 2, "bias"_a = py::none())
      .def("halves", halves);
  m.def("fill", &fill, py::arg("out"), py::arg("value") = 7, "Fills.");
  m.def("count", [calls = 0](const std::string& by) mutable { return calls += by.size(); },
        py::arg("by") = "ab");
  m.def("fail", &fail);
  m.def("fail_wrapped", torch::wrap_pybind_function(fail));
}

#define LIBRARY(name, m) TORCH_LIBRARY(name, m)
#define FRAGMENT(name, m) TORCH_LIBRARY_FRAGMENT(name, m)
#define IMPL(name, key, m) TORCH_LIBRARY_IMPL(name, key, m)
IMPL(TORCH_EXTENSION_NAME, CPU, m) { m.impl("scale", &scale); }
LIBRARY(TORCH_EXTENSION_NAME, m) {
  m.def("scale(Tensor x, float factor=3, *, Tensor? bias=None) -> Tensor");
  m.def("inferred", scale).def("fail", TORCH_FN(fail));
  m.def("fill(Tensor(a!) out, int value) -> ()");
  m.impl("fill", torch::kCPU, &fill);
  m.def("elsewhere(Tensor(a!) out, int value) -> ()").impl("elsewhere", torch::kCUDA, fill);
}
FRAGMENT(TORCH_EXTENSION_NAME, m) {
  m.def("seen(Tensor x, int[2] sizes=1, bool flag=True, str text='t') -> str", seen);
  m.def("pair", [](Tensor x) { return std::make_tuple(x + 1, int64_t(2)); });
  m.def("listed", [](std::vector<Tensor> x) { return std::vector<Tensor>{x[1] * 2}; });
}
"""
X = torch.arange(4.0)
CALLS = """
m.scale(X) ; m.scale(X, 3) ; m.scale(bias=X, x=X) ; m.scale(X, bias=None, factor=0.5) ; m.scale()
m.scale(X, x=X) ; m.scale(X, size=1) ; m.scale(X, 1, X, X) ; m.scale(X, "a") ; m.halves(X, 1)
m.halves(X, arg1=1) ; m.halves(X) ; (y := X.clone(), m.fill(y)) ; (m.count(), m.count(by="xyz"))
m.__doc__ ; m.scale.__doc__.strip().endswith("Scales.") ; m.fill.__name__
ops.scale(X) ; ops.scale(X, 3.0, bias=X) ; ops.scale(X, factor=4) ; ops.scale(X, 1, X)
ops.inferred(X, 2, None) ; ops.inferred(X.clone().requires_grad_(), 2, X) ; ops.inferred(X)
(y := X.clone(), ops.fill(y, 5)) ; ops.elsewhere(X, 1) ; ops.seen(X) ; ops.seen(None, 3, text="é")
ops.pair(X) ; ops.listed([X, X + 1]) ; ops.scale(X.clone().requires_grad_())
[str(getattr(ops, x).default._schema) for x in ("scale", "inferred", "fail", "pair", "listed")]
torch.compile(lambda x: ops.inferred(x, 2, x), fullgraph=True, backend="aot_eager")(X)
"""


@pytest.fixture(scope="session")
def both(session_cache, tmp_path_factory):
    (path := tmp_path_factory.mktemp("bound") / "bound.cpp").write_text(SOURCE)
    modules = [vk.load(f"bound_{x}", [path], lean=x == "lean") for x in ("lean", "torch")]
    assert list(map(headers_of, modules)) == ["lean", "torch"]
    return modules


def test_the_two_agree(both):
    calls = CALLS.strip().replace("\n", " ; ").split(" ; ")
    calls += [f"{x}({i})" for x in ("m.fail", "m.fail_wrapped") for i in range(8)]
    calls += [f"ops.fail({i})" for i in (0, 1, 2, 6, 7)]  # On the rest, torch's versions differ.
    succeeded = 0
    for call in calls:
        names = [globals() | {"m": m, "ops": getattr(torch.ops, m.__name__)} for m in both]
        ours, theirs = (outcome(eval, call, each) for each in names)
        assert str(ours).replace("bound_lean", "bound_torch") == str(theirs), call
        succeeded += not issubclass(ours[0], Exception)
    assert succeeded == 26


class Model(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(1.5))
        self.scale = module.scale.custom_op(like_the_first, backward=of_scale)
        self.halves = module.halves.custom_op(two_parts, backward=of_halves)
        self.fill = module.fill.custom_op(mutates=[0])

    def forward(self, x):
        self.fill(bias := torch.empty_like(x), len(x))
        first, rest = self.halves(self.scale(x * self.weight, 3.0, bias), 1)
        return first.sum() + rest.square().sum()


def like_the_first(x, factor, bias):
    return torch.empty_like(x)


def two_parts(x, at):
    return x.new_empty(at), x.new_empty(len(x) - at)


def of_scale(grad, output, x, factor, bias):
    return grad * factor, None, grad


def of_halves(grads, outputs, x, at):
    return torch.cat(grads), None


@pytest.mark.parametrize("which", [0, 1], ids=["lean", "torch"])
def test_a_model_of_operators_compiles_whole_and_trains(both, which):
    model = pickle.loads(pickle.dumps(copy.deepcopy(Model(both[which]))))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in map(torch.randn, (5, 9)):
        y = 3 * x.double() * model.weight + len(x)
        expected = y[0] + y[1:].square().sum()
        for found in (model(x), compiled(x)):
            pairs = [
                (each, *torch.autograd.grad(each, model.weight, retain_graph=True))
                for each in (found, expected)
            ]
            torch.testing.assert_close(*pairs, check_dtype=False, rtol=1e-5, atol=1e-4)


def test_a_plain_function_under_the_compiler(both):
    def model(x):
        return both[0].scale(x + 1) + 1

    assert torch.compile(model, backend="eager")(X).equal(model(X))
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"function\.custom_op\(fake\)"):
        torch.compile(model, backend="eager", fullgraph=True)(X)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("scale", {}, "fake is None"),
        ("fill", {}, r"mutates is \[\]"),
        ("fill", {"mutates": [1]}, r"positions \[0\]"),
        ("fill", {"mutates": [0], "backward": print}, "if nothing is mutated"),
        ("count", {}, "results that are tensors"),
    ],
)
def test_what_cannot_be_an_operator(both, name, options, words):
    for module in both:
        with pytest.raises(vk.UnsupportedInput, match=words):
            getattr(module, name).custom_op(**options)


def test_a_function_goes_to_another_process(both):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for module in both:
            assert pool.map(module.scale, [X])[0].equal(2 * X)
    make, (_, *rest) = both[0].scale.__reduce__()
    with pytest.raises(vk.UnsupportedInput, match="has version 2; accepted: 1"):
        make(2, *rest)


def test_a_second_binary_with_the_same_library_is_refused(both):
    with pytest.raises(vk.CompileError, match="bound_torch have been loaded before"):
        operators.refuse_a_clash("edited", Path(both[1].__file__))


def operator(body, schema="f(int x) -> int", name="edited"):
    text = f'TORCH_LIBRARY(edited, m) {{ m.def("{schema}", [](int64_t x) {{ return {body}; }}); }}'
    return vk.load_inline(name, text, is_python_module=False)


def test_an_edited_operator_gets_its_new_code_or_an_error():
    operator("x + 1")
    held = torch.ops.edited.f.default
    for step in (2, 1):
        assert Path(operator(f"x + {step}")).is_file()
        assert held(10) == torch.ops.edited.f(10) == 10 + step
    for clash in ({"schema": "f(int y) -> int"}, {"name": "another"}):
        with pytest.raises(vk.CompileError, match="Restart Python"):
            operator("x + 2", **clash)
    assert held(10) == 11


@pytest.mark.thorough
def test_overloads_take_torchs_headers():
    text = """PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
      m.def("f", [](std::string) { return 1; }).def("f", [](int) { return 2; });
    }"""
    module = vk.load_inline("overloaded", text)
    assert (module.f(""), module.f(1), headers_of(module)) == (1, 2, "torch")
