"""The rotary embedding, against a product of complex numbers."""

import pytest
import torch

import vortex_kernels as vk
from vortex_kernels.ops import rotary


def tables(device, positions, pairs, dtype=torch.bfloat16):
    angles = 7 * torch.rand(positions, pairs, device=device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def inputs_on(device, queries=5, keys=5, pairs=16, dtype=torch.bfloat16, table=None):
    q, k = (torch.randn(3, n, 6, 80, device=device).to(dtype) for n in (queries, keys))
    first = torch.tensor([0, 90, 31], dtype=torch.int32, device=device)
    return rotary.Inputs(q, k[:, :, ::3], *tables(device, 200, pairs, table or dtype), first)


def assert_turned(results, inputs, interleaved, queries_advance):
    turns = torch.complex(inputs.rotary_cos.double(), inputs.rotary_sin.double())
    width = 2 * turns.shape[1]
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    for out, x, advances in zip(results, inputs[:2], (queries_advance, True), strict=True):
        numbers = torch.complex(*x[..., :width].double().unflatten(-1, shape).unbind(axis))
        for own, first in zip(numbers, inputs.first_positions.tolist(), strict=True):
            own *= turns[first : first + (len(own) if advances else 1), None]
        expected = torch.stack([numbers.real, numbers.imag], axis).flatten(-2)
        step = torch.finfo(x.dtype).eps
        torch.testing.assert_close(out[..., :width].double(), expected, atol=1e-6, rtol=step / 2)
        assert torch.equal(out[..., width:], x[..., width:])
        assert out.is_contiguous()


SIZES = {
    "part of a head": {},
    "whole heads": {"pairs": 40, "queries": 70, "keys": 1},
    "fp32 tables": {"dtype": torch.float16, "table": torch.float32, "queries": 1, "keys": 33},
}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("queries_advance", [False, True])
def test_against_float64(device, poisoned_outputs, sizes, interleaved, queries_advance):
    inputs = inputs_on(device, **SIZES[sizes])
    for positions in (inputs.first_positions, inputs.first_positions.long()):
        given = inputs._replace(first_positions=positions), interleaved, queries_advance
        assert_turned(rotary.rotate(*given), *given)


def test_its_arguments_fit_the_kernels_entry_point():
    assert callable(rotary.program(inputs_on("cpu"), interleaved=True, queries_advance=False))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_sin": torch.ones(200, 8).bfloat16()}, r"^rotary_sin has shape \[200, 8\]"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(200, 48)), "^q has shape"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(200, 8).half()), "^q is .* and"),
        ({"first_positions": torch.tensor([0, 0])}, "a batch of 2"),
        ({"first_positions": torch.tensor([0, -1, 0])}, "a row for each position"),
        ({"first_positions": torch.tensor([0, 196, 0])}, "a row for each position"),
    ],
)
def test_refusals(changes, message):
    rotary.rotate(inputs_on("cpu"), True, True)  # Its plan must not serve the bad call.
    with pytest.raises(vk.UnsupportedInput, match=message):
        rotary.rotate(inputs_on("cpu")._replace(**changes), True, True)
