"""The lean headers against torch's own, on the same source."""

import collections
import decimal
import fractions
import gc
import re
import sys

import numpy
import pytest
import torch

from tests.jit.extension.sources import CASES, TYPES


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise AssertionError("C++ never calls this")


class LoudMode(torch.overrides.TorchFunctionMode):
    __torch_function__ = Loud.__torch_function__


def inputs(device):
    """Each makes a new tensor, because some cases write to theirs."""

    def new(*shape, dtype=torch.float32):
        return (torch.randn(shape, device=device) * 3).to(dtype)

    return {
        "plain": lambda: new(3, 4),
        "transposed": lambda: new(4, 3).t(),
        "sliced": lambda: new(5, 9)[1:4, 1::2],
        "expanded": lambda: new(1, 4).expand(3, 4),
        "one row": lambda: new(3, 9)[1:2, :4],
        "empty": lambda: new(0, 4),
        "empty slice": lambda: new(3, 4)[2:2],
        "number": lambda: new(),
        "channels last": lambda: new(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "needs grad": lambda: new(3, 4).requires_grad_(),
        "parameter": lambda: torch.nn.Parameter(new(3, 4)),
        "negated": lambda: new(3, 4)._neg_view(),
        "subclass": lambda: new(3, 4).as_subclass(Loud),
        "undefined": lambda: new(3, 4),
        **{
            name: lambda name=name: new(3, 4, dtype=getattr(torch, name))
            for name in ("float64", "float16", "bfloat16", "int64", "int8", "bool")
        },
    }


def described(value, x=None):
    if isinstance(value, list | tuple):
        return type(value), [described(each, x) for each in value]
    if not isinstance(value, torch.Tensor):
        return type(value), repr(value)
    with torch._C.DisableTorchFunction():
        shares = x is not None and value.untyped_storage() is x.untyped_storage()
        layout = value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
        # Python's `x + 2` records AddBackward0, and C++'s the same formula as AddBackward1.
        node = type(value.grad_fn).__name__.rstrip("01")
        history = value.requires_grad, node, (x is None or shares) and value._version
        return type(value), value is x, shares, layout, history, repr(value.tolist())


def outcome(function, *arguments, x=None):
    try:
        return described(function(*arguments), x)
    except Exception as error:
        text = str(error).partition("\n")[0]
        # pybind11 goes on with its signatures, and some checks name their place and time.
        return type(error), re.sub(r'(?<=function arguments\.).*|at ".*":\d+|^\[F.*\] ', "", text)


def differences(lean, real, kind, device):
    for name, make in inputs(device).items():
        for i, case in enumerate(CASES[kind]):
            outcomes = []
            for module in (lean, real):
                torch.manual_seed(i)
                x, y = make(), torch.randn(3, 4, device=device)
                function = getattr(module, f"{kind}_case")
                result = outcome(function, i, x, y, name == "undefined", x=x)
                # torch has many ways to say that a tensor is undefined.
                is_error = name == "undefined" and issubclass(result[0], Exception)
                outcomes.append((Exception if is_error else result, described(x)))
            if outcomes[0] != outcomes[1]:
                yield f"{case} of {name}: {outcomes[0][0]}, but torch gives {outcomes[1][0]}"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["tensor", "text"])
def test_every_expression_on_every_kind_of_tensor(lean, real, kind, device):
    assert list(differences(lean, real, kind, device)) == []


@pytest.mark.parametrize("kind", ["tensor", "text"])
def test_nearly_every_expression_succeeds_on_some_tensor(lean, kind):
    """Or else the test above would only compare errors."""
    function, y = getattr(lean, f"{kind}_case"), torch.randn(3, 4)
    makers = inputs("cpu").values()
    always_fail = {
        case
        for i, case in enumerate(CASES[kind])
        if all(issubclass(outcome(function, i, x(), y, False)[0], Exception) for x in makers)
    }
    meant_to = {"x.transpose(0, 7)", "x.unsqueeze(9)", "x[99]", "x.slice(5)", "torch::empty({-1})"}
    meant_to |= {"x.stride(5)", "(x.sum() / 0).item<int>()", "at::Scalar(1e10).toInt()"}
    assert always_fail <= meant_to


def test_the_names_of_dtypes(lean, real):
    names = "uint8 int16 int32 uint16 uint32 uint64 complex64 complex128 float8_e5m2 float8_e4m3fn"
    for name in names.split():
        x = torch.zeros(2, dtype=getattr(torch, name))
        for case in ("x.dtype()", "x.scalar_type()", "x.element_size()"):
            arguments = CASES["text"].index(case), x, x, False
            assert lean.text_case(*arguments) == real.text_case(*arguments)


def test_checks_and_exceptions(lean, real):
    x = torch.ones(2, 3)
    for i, case in enumerate(CASES["failure"]):
        assert outcome(lean.failure_case, i, x) == outcome(real.failure_case, i, x), case


def test_16_bit_arithmetic(lean, real):
    for a, b in [*(torch.randn(50, 2) * 30).tolist(), (1e-7, 6e4), (7e4, 0)]:
        for i, case in enumerate(CASES["reduced"]):
            assert repr(lean.reduced_case(i, a, b)) == repr(real.reduced_case(i, a, b)), case


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*TYPES, "sizes"])
def test_arguments_and_results(lean, real, name):
    x = torch.arange(2)
    values = [
        *(0, 7, -1, 256, 2**31, 2**63, 2**64, 10**400, True, None, 1.5, 1e300, 1j, object()),
        *("", "12", "é\0", "\ud800", b"ab", b"\xff", bytearray(b"a"), x, x[1], torch.tensor(2.5)),
        *(numpy.int32(3), numpy.float32(2.5), numpy.float64(2.5), numpy.True_, numpy.arange(2)),
        *(decimal.Decimal("2.5"), fractions.Fraction(5, 2), torch.nn.Parameter(x * 1.0)),
        *([], (), [1, 2], (1, 2.5), [1, "2"], [[1], (2, 3.5)], [x, x], (x, 3), [x[1], 2], [None]),
        *(torch.Size([2, 3]), range(2), {1}, {1: 2}, {1: 2}.keys(), collections.deque([1, 2])),
    ]
    ours, theirs = (getattr(module, f"same_{name}") for module in (lean, real))
    for value in values:
        assert outcome(ours, value, x=x) == outcome(theirs, value, x=x), value
    assert outcome(ours, (i for i in (1, 2))) == outcome(theirs, (i for i in (1, 2)))
    for arguments in [(), (1, 1)]:
        assert outcome(ours, *arguments) == outcome(theirs, *arguments)
    with pytest.raises(TypeError):
        ours(value=1)


@pytest.mark.parametrize(
    "setting",
    [LoudMode, lambda: torch.device("meta"), torch.no_grad, torch.inference_mode, "autocast"],
)
def test_torchs_settings_have_the_same_effect(lean, real, setting):
    x, y = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    for case in ("torch::matmul(x, y.t())", "torch::full({2}, 3)", "x.view({-1})"):
        with torch.autocast("cpu") if setting == "autocast" else setting():
            results = [
                m.tensor_case(CASES["tensor"].index(case), x, y, False) for m in (lean, real)
            ]
        with torch.inference_mode(False):
            facts = [
                (r.dtype, r.device, r.requires_grad, r.is_inference(), r.tolist()) for r in results
            ]
        assert facts[0] == facts[1]


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_torch_compile_sees_the_same_graphs(lean, real):
    case = CASES["text"].index("x.sum().item<double>()")

    def graphs_with(module):
        def forward(x):
            first, _ = module.same_tensors([x.sin(), x])
            return first.cos(), module.text_case(case, x, x, False), module.same_sizes([1, 2])

        torch.compiler.reset()
        graphs, x = [], torch.arange(3.0)
        found = torch.compile(forward, backend=lambda g, _: graphs.append(g) or g)(x)
        return described(found), [len(each.graph.nodes) for each in graphs]

    assert graphs_with(lean) == graphs_with(real)


def test_a_global_tensor(lean, real):
    for module in (lean, real):
        x = torch.zeros(3)
        first = module.swap_kept(x)
        assert module.swap_kept(first) is x
        assert first.tolist() == [1, 1]


def test_nothing_leaks_in_100_000_calls(lean):
    x, y, sizes = torch.randn(3, 4), torch.randn(3, 4), [1000, 2000]
    picked = ["x.contiguous()", "x.to(y.options())", "torch::cat({x, y})", "x += y", "x[99]"]
    picked += ["std::get<0>(x.max(1))", "torch::full_like(x, 2.5)", "Tensor()"]
    calls = [(lean.tensor_case, CASES["tensor"].index(case), x, y, False) for case in picked]
    calls += [(lean.same_tensors, [x, y]), (lean.same_tuple, (x, 1000)), (lean.same_sizes, sizes)]
    calls += [(lean.same_string, "text"), (lean.same_int, x), (lean.failure_case, 1, x)]
    calls += [(lean.text_case, CASES["text"].index("x.sum().item<double>()"), x, y, False)]

    def counts_after(rounds):
        for function, *arguments in calls * rounds:
            try:  # noqa: SIM105
                function(*arguments)
            except (RuntimeError, IndexError, TypeError):
                pass
        while gc.collect():  # What earlier tests left can take several passes to free.
            pass
        watched = x, y, sizes, sizes[0], torch.float32, torch.Tensor, RuntimeError
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    before, blocks = counts_after(10)
    nones = sys.getrefcount(None), sys.getrefcount(False)
    after, later_blocks = counts_after(100_000 // len(calls) + 1)
    assert after == before
    assert later_blocks - blocks < 500
    assert (sys.getrefcount(None), sys.getrefcount(False)) == pytest.approx(nones, abs=500)


@pytest.mark.parametrize("x", [torch.ones(2, device="meta"), torch.ones(2).to_sparse()])
def test_a_tensor_without_plain_memory_is_refused(lean, x):
    with pytest.raises(ValueError, match=r"cannot read a torch\.\w+ tensor.*lean=False"):
        lean.text_case(CASES["text"].index("x.dim()"), x, x, False)


def test_a_guard_refuses_the_cpu(lean, real):
    x = torch.ones(1)
    assert outcome(lean.gpu_state, x) == outcome(real.gpu_state, x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_dispatched_kernel(lean, real, dtype):
    x = torch.randn(37, 129, device="cuda").to(dtype).t()
    assert described(lean.scaled(x, 0.3)) == described(real.scaled(x, 0.3))
    expected = torch.where(x > 0, x.double() * 0.3, x.double() ** 2 + 1)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-7)
    torch.testing.assert_close(lean.scaled(x, 0.3).double(), expected, rtol=tolerance, atol=1e-7)


@pytest.mark.gpu
def test_accessors_and_cublas(lean, real):
    a, b = torch.randn(33, 17, device="cuda"), torch.randn(17, 5, device="cuda")
    assert torch.equal(lean.row_sums(a.t()), real.row_sums(a.t()))
    assert torch.equal(lean.product(a, b), real.product(a, b))
    torch.testing.assert_close(lean.row_sums(a.t()), a.double().sum(0).float())
    torch.testing.assert_close(lean.product(a, b), (a.double() @ b.double()).float())


@pytest.mark.gpu
def test_streams_and_devices(lean, real):
    for device in range(torch.cuda.device_count()):
        x, stream = torch.ones(1, device=device), torch.cuda.Stream(device)
        assert lean.gpu_state(x) == real.gpu_state(x)
        assert torch.cuda.current_device() == 0
        with torch.cuda.stream(stream):
            assert lean.gpu_state(x) == real.gpu_state(x)
            assert lean.gpu_state(x)[:2] == [stream.cuda_stream, device]


@pytest.mark.gpu
def test_in_a_cuda_graph(lean):
    x, graph = torch.rand(1000, device="cuda"), torch.cuda.CUDAGraph()
    lean.scaled(x, 2)
    with torch.cuda.graph(graph):
        out = lean.scaled(x, 2)
    x.uniform_(1, 2)
    graph.replay()
    assert torch.equal(out, 2 * x)


def test_a_failed_launch(lean, real):
    """With no GPU, it fails for that reason."""
    result = outcome(lean.bad_launch)
    assert result == outcome(real.bad_launch)
    assert result[0] is torch.AcceleratorError
