import dataclasses
import math

import pytest
import torch

import vortex_kernels as vk
from vortex_kernels.checking import stopwatch


def double(x):
    return 2 * x


def test_a_right_module(x):
    model = torch.nn.Linear(30, 5, device=x.device)
    found = vk.compare(model, lambda x: x @ model.weight.T + model.bias, [x])
    assert found and found.ok and found.problems == ()
    assert found.max_error < 1e-5
    for time in (found.model_time, found.model_new_time):
        assert 0 < time.low <= time.median <= time.high
    assert "model_new matches model" in repr(found)
    assert (found.device == "the CPU") != x.is_cuda


def test_the_errors_and_the_tolerances(x):
    found = vk.compare(double, lambda x: 2.02 * x, x)
    assert not found
    assert found.relative_error == pytest.approx(0.01, rel=1e-3)
    assert found.max_error == pytest.approx(0.02 * x.abs().max().item(), rel=1e-3)
    assert "of a wrong result" in repr(found)
    assert vk.compare(double, lambda x: 2.02 * x, x, rtol=0.011, atol=0)
    assert vk.compare(double, lambda x: 2.002 * x, x.bfloat16())


def test_speedup_is_the_models_time_over_the_new_ones(x, monkeypatch):
    def clock(referee, function, *rest):
        return 6.0 if function is double else 2.0, timed(referee, function, *rest)[1]

    timed = stopwatch._timed
    monkeypatch.setattr(stopwatch, "_timed", clock)
    found = vk.compare(double, lambda x: x + x, x)
    assert (found.model_time.median, found.model_new_time.median, found.speedup) == (6, 2, 3)


def with_a_hole(x):
    out = torch.empty_like(x)
    out[:-1] = 2 * x[:-1]
    return out


def reads_scratch(x):
    return 2 * x + 0 * x.new_empty(1).clamp(-1, 1)


def writes_through_a_pointer(x):
    out = 2 * x
    x.data[0, 0] = 5  # This leaves the version as it was.
    return out


WRONG = {
    "output is unwritten in 30 of 600 elements, in the last row": with_a_hole,
    "output is unwritten in 600 of 600": torch.empty_like,
    "depends on memory that was never written": reads_scratch,
    "inputs[0] was changed": writes_through_a_pointer,
    "[0] was changed": lambda x: x.mul_(2),
    "output is wrong in 1 of 600 elements, by up to inf": lambda x: (2 * x).masked_fill(
        x == x.max(), math.nan
    ),
    "output has shape": lambda x: 2 * x[None],
    "output has dtype torch.float64": lambda x: 2 * x.double(),
    "output is not returned": lambda x: None,
    "output[1] is returned, but": lambda x: (2 * x, x),
}


@pytest.mark.parametrize("message", WRONG)
def test_each_kind_of_wrong(x, message):
    before = x.clone()
    found = vk.compare(double, WRONG[message], (x,))
    assert any(message in problem for problem in found.problems), found.problems
    assert torch.equal(x, before)


def test_zeros_do_not_pass_for_small_values(x):
    assert not vk.compare(lambda x: x / 1000, torch.zeros_like, x.bfloat16())


def test_integers_are_exact_and_may_equal_a_poison(x):
    large = torch.full_like(x, 2**60, dtype=torch.int64)
    assert not vk.compare(lambda n: n + 1, lambda n: n + 2, large)
    assert vk.compare(lambda n: n * 0 - 1, lambda n: torch.empty_like(n).fill_(-1), large)
    assert "unwritten" in vk.compare(lambda n: n * 0 - 1, torch.empty_like, large).problems[0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.float8_e4m3fn, torch.complex64, torch.float16])
def test_other_dtypes(x, dtype):
    assert vk.compare(lambda x: x.relu().to(dtype), lambda x: x.clamp(min=0).to(dtype), x)
    assert not vk.compare(lambda x: x.relu().to(dtype), lambda x: (-x).relu().to(dtype), x)


def test_nan_and_infinity_agree_only_with_themselves(x):
    x[0, :2] = torch.tensor([math.nan, math.inf])
    assert vk.compare(double, lambda x: x + x, x)
    assert "in 2 of" in vk.compare(double, lambda x: (2 * x).nan_to_num(), x).problems[0]


def test_a_model_that_works_in_place(x):
    def model(out, x):
        torch.mul(x, 2, out=out)

    # The buffer already holds the answer.
    assert vk.compare(model, lambda out, x: (out.copy_(x + x), None)[1], (2 * x, x))
    assert "inputs[0] is wrong" in vk.compare(model, lambda out, x: None, (2 * x, x)).problems[0]


def test_every_call_gets_fresh_inputs_with_their_strides_and_aliasing(x):
    def model(view, parts):
        assert (view.stride(), view.storage_offset()) == ((1, 30), 1)
        assert parts["whole"].abs().le(8 * x.abs()).all() and parts["count"] == 3
        view += 100
        assert parts["whole"][0, 1] > 50

    assert vk.compare(model, model, (x.T[1:], {"whole": x, "count": 3}))


def test_nested_results_are_named_and_escaped(x):
    Result = dataclasses.make_dataclass("Result", ["parts"])
    found = vk.compare(lambda x: Result({"<b>": [x, 1]}), lambda x: Result({"<b>": (x, 2)}), x)
    assert found.problems == ("output.parts['<b>'][1] is wrong in 1 of 1 elements, by up to 1",)
    assert "<b>" not in found._repr_html_()


def test_both_see_the_same_random_numbers(x):
    assert vk.compare(torch.nn.Dropout(), lambda x: torch.nn.functional.dropout(x), x)


def test_under_inference_mode_and_torch_compile(x):
    with torch.inference_mode():
        assert vk.compare(double, torch.compile(double, backend="eager", fullgraph=True), x + 1)
    assert not vk.compare(double, torch.compile(with_a_hole, backend="eager", fullgraph=True), x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_new": torch.nn.ReLU}, "model_new is <class"),
        ({"inputs": {"x": 1}}, "inputs is a dict"),
        ({"inputs": [torch.eye(2).to_sparse()]}, r"inputs\[0\] is not a plain"),
        ({"strict": 1}, "strict is 1"),
        ({"backward": True, "model": torch.Tensor.argmax}, "no output of model has a gradient"),
        ({"rtol": math.nan}, "rtol is nan"),
        ({"model": lambda x: "text"}, "nothing to check against"),
        ({"model": lambda x: x * math.nan}, "nothing to check against"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.compare(**{"model": double, "model_new": double, "inputs": torch.ones(2), **changes})


@pytest.mark.hopper
def test_the_shipped_model_new_against_sdpa():
    inputs = list(torch.randn(3, 2, 4, 1000, 64, device="cuda").bfloat16())
    found = vk.compare(torch.nn.functional.scaled_dot_product_attention, vk.ModelNew(), inputs)
    assert found.ok, found
    assert 0 < found.relative_error < 0.01
