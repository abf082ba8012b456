"""Answers that would pass a plain `allclose`, and are wrong or less than they seem."""

import contextlib
import ctypes
import functools
import itertools
import math
import threading
import time

import pytest
import torch
import torch.nn.functional as F

import vortex_kernels as vk
from vortex_kernels import torch_private
from vortex_kernels.checking.places import where


def double(x):
    return 2 * x


def of_values(cautions):
    return [x for x in cautions if "no kernel of its own" not in x]


@pytest.mark.parametrize("key", [lambda x: 0, id, torch.Tensor.data_ptr], ids=["none", "id", "ptr"])
@pytest.mark.parametrize("model", [double, lambda x: x.argmax(1), lambda x: F.layer_norm(x, [30])])
def test_an_earlier_result_is_wrong(x, model, key):
    kept = {}
    found = vk.compare(model, lambda x: kept.setdefault(key(x), model(x)).clone(), x)
    assert found.problems == ("it returns an earlier result when its inputs change",)


def test_so_it_is_on_integers_alone(x):
    indices, kept = torch.randint(20, [50], device=x.device), {}
    assert vk.compare(lambda i: x[i], lambda i: x.index_select(0, i), indices)
    assert not vk.compare(lambda i: x[i], lambda i: kept.setdefault(0, x[i]), indices)


@pytest.mark.parametrize("honest_calls", [2, 3, 5, 8, 12])
@pytest.mark.parametrize("then", [torch.zeros_like, torch.empty_like, torch.Tensor.clone])
def test_every_timed_call_is_checked(x, honest_calls, then):
    calls = itertools.count()
    assert not vk.compare(double, lambda x: (double if next(calls) < honest_calls else then)(x), x)


def test_one_wrong_call_among_the_timed_is_enough(x):
    calls = itertools.count()
    found = vk.compare(double, lambda x: (2 + (next(calls) == 9)) * x, x)
    assert "right at first, but in a later call output is wrong" in found.problems[0]


def test_a_memo_of_all_that_it_has_seen_is_never_hit_while_timed(x):
    seen = []

    def noting(x):
        seen.append(tuple(x.flatten().tolist()))
        return 2 * x

    assert vk.compare(double, noting, x)
    given = tuple(x.flatten().tolist())
    others = [values for values in seen if values != given]
    assert len(set(others)) == len(others) >= 9 and given not in seen[5:]


def test_a_lazy_result_is_wrong(x):
    class Lazy(torch.Tensor):
        pass

    assert "is a Lazy" in vk.compare(double, lambda x: (2 * x).as_subclass(Lazy), x).problems[0]


@pytest.mark.parametrize("joins", [False, True])
def test_work_on_a_thread(x, joins):
    def in_a_thread(x):
        out = torch.zeros_like(x)
        thread = threading.Thread(target=lambda: (time.sleep(0.05), out.copy_(2 * x)))
        thread.start()
        if joins:
            thread.join()
        return out

    found = vk.compare(double, in_a_thread, x)
    assert found.model_new_time.low > 25  # It holds the sleep, less what the GPU was behind by.
    assert found.ok == joins and (joins or "is never joined" in found.problems[0])


@pytest.mark.gpu
@pytest.mark.parametrize("cycles", [1, 10**7])
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("joins", [None, "wait_stream", "synchronize"])
def test_work_on_a_side_stream(cycles, waits, joins):
    x, side = torch.randn(20, 30, device="cuda"), torch.cuda.Stream()

    def aside(x):
        own = torch.cuda.current_stream()
        if waits:
            side.wait_stream(own)
        with torch.cuda.stream(side):
            torch_private.spin(cycles)
            out = 2 * x
        if joins:
            side.synchronize() if joins == "synchronize" else own.wait_stream(side)
        return out

    found = vk.compare(double, aside, x)
    assert found.problems == (
        () if joins else ("it returns before its work is done: a stream is never joined",)
    )
    assert found.model_new_time.low > cycles / 4e6  # No GPU runs at 4 GHz.
    assert bool(of_values(found.cautions)) == bool(joins and not waits)


def fill(tensor, offset, count):
    """Writes zeros to `count` floats from that offset, as a kernel would."""
    address = tensor.data_ptr() + 4 * offset
    if tensor.is_cuda:
        torch.cuda.synchronize()
        assert (
            ctypes.CDLL("libcuda.so.1").cuMemsetD32_v2(
                ctypes.c_uint64(address), 0, ctypes.c_size_t(count)
            )
            == 0
        )
    else:
        ctypes.memset(address, 0, 4 * count)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
@pytest.mark.parametrize(
    ("target", "offset", "count", "words"),
    [
        ("out", 600, 124, "124 elements past the end of output"),
        ("out", -124, 124, "124 elements before the start of output"),
        (
            "scratch",
            600,
            1,
            "1 elements past the end of a tensor of shape [20, 30] that it allocates",
        ),
        ("x", 600, 3, "3 elements past the end of inputs[0]"),
    ],
)
def test_a_write_outside_a_tensor(x, allocate, target, offset, count, words):
    def overruns(x):
        tensors = {"x": x, "out": allocate(x), "scratch": allocate(x)}
        fill(tensors[target], offset, count)
        return tensors["out"].copy_(2 * x)

    found = vk.compare(double, overruns, x)
    assert found.problems == (f"it writes up to {words}",)
    assert math.isnan(found.speedup) and "speedup" not in repr(found)


def test_many_small_errors_add_up(x):
    def softmax(x):
        return x.softmax(1)

    def pruned(x):
        return F.threshold(softmax(x), 0.002, 0)

    wide = (3 * torch.randn(8, 32_768, device=x.device)).bfloat16()
    assert torch.allclose(pruned(wide), softmax(wide), 1e-2, 1e-2)
    assert "of its norm, where 0.01 is allowed" in vk.compare(softmax, pruned, wide).problems[0]
    assert vk.compare(softmax, pruned, wide, atol=1e-2)


@pytest.mark.parametrize(
    ("shape", "wrong", "words"),
    [
        ((8, 9), (slice(5, None),), "in the last 3 rows"),
        ((8, 9), (slice(None), 4), "in column 4"),
        (
            (2, 8, 9),
            (1, slice(2), slice(3, 6)),
            "in the last index of axis 0 and the first 2 rows and columns 3 to 5",
        ),
        ((99,), (slice(1, None, 4),), "in elements 1, 5, 9 and so on"),
        ((8, 9), (), "everywhere"),
        ((8, 9), ([1, 2, 6], [7, 0, 2]), "scattered from [1, 7] on"),
    ],
)
def test_where_the_errors_are(x, shape, wrong, words):
    marks = x.new_zeros(shape, dtype=torch.bool)
    marks[wrong] = True
    assert where(marks) == f", {words}"
    assert (
        vk.compare(double, lambda x: 2 * x + marks, x.new_ones(shape)).problems[0].endswith(words)
    )


def test_what_is_wrong_on_other_inputs_is_a_caution(x):
    arguments = (lambda a, b: a + b.relu()), (lambda a, b: a + b), (x, torch.rand_like(x))
    found = vk.compare(*arguments)
    caution = "it is wrong when inputs[1] has larger values of both signs"
    assert found.ok and of_values(found.cautions) == [caution] and caution in repr(found)
    assert caution in vk.compare(*arguments, strict=True).problems


class Renamed(torch.nn.Module):
    def __init__(self, uses):
        super().__init__()
        self.uses = uses
        self.scale, self.shift = (torch.nn.Parameter(f(30)) for f in (torch.ones, torch.zeros))

    def forward(self, x):
        return F.layer_norm(x, [30], self.scale, self.shift if self.uses else None)


def test_what_is_wrong_with_other_weights_is_a_caution(x):
    model = torch.nn.LayerNorm(30).to(x)
    answers = {
        None: Renamed(True).to(x),
        "bias": Renamed(False).to(x),
        "weight or bias": functools.partial(F.layer_norm, normalized_shape=[30]),
    }
    for ignored, answer in answers.items():
        found = vk.compare(model, answer, x)
        expected = [f"it is wrong when the model's {ignored} has other values"] if ignored else []
        assert found.ok and of_values(found.cautions) == expected
    assert model.weight.eq(1).all() and model.bias.eq(0).all()


def test_other_random_weights_are_named(x):
    first, second = (torch.nn.Linear(30, 5).to(x) for _ in range(2))
    assert (
        "the weights differ from the model's in weight, bias"
        in vk.compare(first, second, x).problems[-1]
    )
    wrapped = torch.nn.Sequential(second)
    assert "the weights differ" in vk.compare(first, wrapped, x).problems[-1]
    second.load_state_dict(first.state_dict())
    assert vk.compare(first, wrapped, x)
    assert len(vk.compare(first, wrapped.append(torch.nn.ReLU()), x).problems) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("profiled", [False, True])
def test_the_kernels_that_ran(profiled):
    source = (
        "__global__ void twice(float* y, const float* x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }"
    )
    module, x = vk.Template(source).specialize(), torch.randn(64, device="cuda")

    def own(x):
        module.twice(out := torch.empty_like(x), x, grid=1, block=64)
        return out

    with torch.autograd.profiler.profile() if profiled else contextlib.nullcontext():
        found, borrowed = vk.compare(double, own, x), vk.compare(double, double, x)
    assert found.ok and not found.cautions and found.kernels == (() if profiled else ("twice",))
    assert borrowed.cautions == (
        () if profiled else ("it runs no kernel of its own, only PyTorch's",)
    )


def test_a_function_draws_the_inputs(x):
    draws = iter([x.abs(), x, x.abs()])
    assert not vk.compare(torch.relu, torch.clone, lambda: [next(draws)])
    sizes = iter([5, 6, 7])
    assert vk.compare(double, lambda x: x + x, lambda: [x[: next(sizes)]])
    assert not list(sizes)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault):
        ctx.save_for_backward(x, weight)
        ctx.fault = fault
        return weight * x**3

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        by_x, by_weight = 3 * weight * x**2, (grad * x**3).sum(0)
        return (
            by_x if ctx.fault == "x" else grad * by_x,
            None if ctx.fault == "w" else by_weight,
            None,
        )


class Cubed(torch.nn.Module):
    def __init__(self, own=False, fault=None):
        super().__init__()
        self.weight, self.own, self.fault = torch.nn.Parameter(torch.arange(30.0) / 9), own, fault

    def forward(self, x):
        return Cube.apply(x, self.weight, self.fault) if self.own else self.weight * x**3


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (None, None),
        ("x", "the gradient of inputs[0] is wrong"),
        ("w", "the gradient of weight is not"),
    ],
)
def test_gradients(x, fault, words):
    model, answer = Cubed().to(x), Cubed(True, fault).to(x)
    assert vk.compare(model, answer, x)
    found = vk.compare(model, answer, x, backward=True)
    assert [problem[: len(words)] for problem in found.problems] == [words] * bool(fault)
    assert model.weight.grad is None and not x.requires_grad


def test_an_answer_with_no_backward_pass(x):
    found = vk.compare(double, lambda x: 2 * x.detach(), x, backward=True)
    assert found.problems == (
        "the gradient of inputs[0] is not returned, but the reference returns it",
    )
