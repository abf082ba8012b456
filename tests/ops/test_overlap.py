import random

import torch

from vortex_kernels.ops.overlap import overlaps, overlaps_itself

POSITIONS = torch.arange(400)


def random_view(rng):
    shape = [rng.randint(0, 4) if rng.random() < 0.1 else rng.randint(1, 4) for _ in range(3)]
    return POSITIONS.as_strided(shape, [rng.randint(0, 25) for _ in shape], rng.randint(0, 60))


def test_agrees_with_listing_every_element():
    rng = random.Random(0)
    outcomes = set()
    for _ in range(3000):
        a, b = random_view(rng), random_view(rng)
        in_a, in_b = (set(view.flatten().tolist()) for view in (a, b))
        expected = bool(in_a & in_b), len(in_a) < a.numel()
        assert (overlaps(a, b), overlaps_itself(a)) == expected
        outcomes.add(expected)
    assert len(outcomes) == 4


def test_large_interleaved_slices_are_told_apart():
    buffer = torch.empty(2000, 128, 320, dtype=torch.uint8)
    assert not overlaps(buffer[..., :192], buffer[..., 192:])
    assert overlaps(buffer[..., :192], buffer[-1:, -1:, 191:])
    assert not overlaps_itself(buffer[..., :192])


def test_elements_of_different_sizes():
    rng, outcomes = random.Random(1), set()
    memory = torch.zeros(3200, dtype=torch.uint8)
    for _ in range(1000):
        a, b = (
            memory.view(dtype).as_strided(view.shape, view.stride(), view.storage_offset())
            for dtype, view in ((torch.int8, random_view(rng)), (torch.int32, random_view(rng)))
        )
        memory.zero_()
        a.fill_(1)
        outcomes.add(expected := bool(b.any()))
        assert overlaps(a, b) == overlaps(b, a) == expected
    assert len(outcomes) == 2
