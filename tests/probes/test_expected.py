"""The closed forms that the probes are checked against, held to plain loops."""

import struct

import pytest

from vortex_kernels.probes import Geometry, expected


def test_the_handoff_sum_of_1000_epochs():
    assert expected.handoff(1000, True, Geometry()).tolist() == [1000, 8499288, 0, 128]
    assert expected.handoff(1000, False, Geometry()).tolist() == [1000, 0, 0, 128]


@pytest.mark.parametrize("epochs", [2, 255, 256, 257])
def test_the_handoff_sum_of_another_geometry(epochs):
    total = sum(2 * (e % 256) + sum((e + c) % 256 for c in range(304)) for e in range(epochs))
    geometry = Geometry(consumer_warps=3, score_bytes=304)
    assert expected.handoff(epochs, True, geometry).tolist() == [epochs, total, 0, 96]


@pytest.mark.parametrize("iterations", [1, 1023, 1024, 1025, 2048, 7777])
def test_tensor_values(iterations):
    count = 1 + sum(-1 if step // 1024 % 2 else 1 for step in range(iterations))
    (word,) = struct.unpack("I", struct.pack("2e", count, count))
    int8, fp8, idle = [32 * iterations] * 4, [word] * 4, [0] * 4
    for mode, roles in enumerate((int8 + fp8, int8 + idle, idle + fp8)):
        assert expected.tensor_issue(iterations, mode, Geometry()).tolist() == [0, 0, *roles]


def state_sum(count, offset, iterations):
    state = [(offset + i * i) % 251 for i in range(count)]
    for _ in range(iterations):
        for i in range(count):
            state[i] = (state[i] + state[(i + 1) % count]) % 251
    return sum(state)


@pytest.mark.parametrize("iterations", [1, 6, 333])
def test_register_sums(iterations):
    scores, consumers, both = (expected.registers(3, iterations, r, Geometry()) for r in range(3))
    assert scores[2, 70] == state_sum(32, 72, iterations) + state_sum(16, 72, iterations)
    assert consumers[1, 319] == state_sum(128, 320, iterations)
    assert scores[0].nonzero().flatten().tolist() == list(range(64, 192))
    assert consumers[0].nonzero().flatten().tolist() == list(range(192, 320))
    assert both.equal(scores + consumers)
