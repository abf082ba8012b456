"""create_block_mask against torch's."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as torchs

import vortex_kernels as vk
from tests.ops.attention.flex import variants
from tests.support import DEVICES

LISTS = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block_size", [128, (64, 32), (300, 7)], ids=str)
def test_it_builds_what_torch_does(device, block_size):
    ids = variants.document_ids(2, 2000, 400, device)

    def mask_mod(b, h, q, k):
        return (ids[b, q] == ids[b, k]) & (q + 200 * h >= k)

    for sizes in ((2, 3, 1100, 900), (None, None, 1, 1500), (2, None, 1024, 1024)):
        arguments = mask_mod, *sizes, device, block_size
        ours, theirs = vk.create_block_mask(*arguments), torchs.create_block_mask(*arguments)
        assert type(ours) is torchs.BlockMask and ours.mask_mod is mask_mod
        assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
        for name in LISTS:
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"separate_full_blocks": False},
        {"compute_dq_write_order": True},
        {"compute_dq_write_order": True, "dq_kv_order": False},
    ],
    ids=str,
)
def test_the_newest_torchs_arguments(device, options):
    accepted = inspect.signature(torchs.create_block_mask).parameters
    assert list(inspect.signature(vk.create_block_mask).parameters)[: len(accepted)] == [*accepted]
    if not options.keys() <= accepted.keys():
        pytest.skip("this torch has nothing to compare with")
    arguments = variants.causal, None, 2, 700, 500, device
    ours, theirs = (x.create_block_mask(*arguments, **options) for x in (vk, torchs))
    for name in [*LISTS, "dq_write_order", "dq_write_order_full", "dq_kv_order_spt"]:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)


@pytest.mark.gpu
def test_128k_tokens_take_under_100_mb():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block_mask = vk.create_block_mask(variants.causal, None, None, 2**17, 2**17)
    assert torch.cuda.max_memory_allocated() - before < 100e6
    assert block_mask.full_kv_num_blocks.flatten().tolist() == list(range(1024))
    assert (block_mask.kv_num_blocks == 1).all()
