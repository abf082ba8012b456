import math

import pytest
import torch

from tests.support import Guarded


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """As for the operations, but the probes allocate with torch.empty."""
    allocated, plain = [], torch.empty

    def empty(*shape, **options):
        if not all(isinstance(size, int) for size in shape) or set(options) != {"dtype", "device"}:
            return plain(*shape, **options)
        allocated.append(Guarded(math.prod(shape), **options))
        return allocated[-1].inside.view(shape)

    monkeypatch.setattr(torch, "empty", empty)
    yield
    assert allocated
    assert all(buffer.guards_intact() for buffer in allocated)
