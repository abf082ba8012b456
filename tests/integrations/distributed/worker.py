"""What each rank checks, under torchrun. The first argument is the device."""

import contextlib
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import vortex_kernels as vk
from tests.ops.attention.oracle import error, exact, random_qkv
from vortex_kernels.integrations.sdpa.scopes import Settings
from vortex_kernels.integrations.transformers.attend import attend

DEVICE, EXACT = sys.argv[1], Settings("exact", wait=True)


def lengths(ranks):
    """Of the queries and of the keys."""
    even, uneven = [64] * ranks, [150, 1, 0, 77][:ranks]
    return [
        (even, even),
        (uneven, uneven),
        (uneven, [0, 200, 33, 90][:ranks]),
        (uneven, [9] * ranks),
    ]


def shard(x, sizes, group):
    return x.split(sizes, 2)[dist.get_rank(group)]


def check(heads, queries, keys, group=None, method="auto", precision="exact", **options):
    whole = random_qkv(DEVICE, 2, 2 * heads, heads, sum(queries), sum(keys), 64, 32)
    q, k, v = map(shard, whole, (queries, keys, keys), [group] * 3)
    out, lse = vk.sequence_parallel_attention(
        q, k, v, group=group, method=method, precision=precision, return_lse=True, **options
    )
    expected, expected_lse = (shard(x, queries, group) for x in exact(*whole, **options))
    assert (out.shape, out.dtype, out.device) == (expected.shape, q.dtype, q.device)
    assert error(out, expected) < (0.005 if precision == "exact" else 0.06)
    tolerance = 2e-4 if precision == "exact" else 0.2
    torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance, rtol=1e-5)


def check_gradients(ranks):
    sizes = [50, 33, 21, 70][:ranks]
    whole = random_qkv(DEVICE, 2, 2 * ranks, ranks, sum(sizes), dim=64, value_dim=32)
    own = [shard(x, sizes, None).clone().requires_grad_() for x in whole]
    vk.sequence_parallel_attention(*own, causal=True).square().sum().backward()
    doubles = [x.double().requires_grad_() for x in whole]
    exact(*doubles, causal=True)[0].square().sum().backward()
    for x, double in zip(own, doubles, strict=True):
        assert error(x.grad, shard(double.grad, sizes, None)) < 0.01
    with pytest.raises(vk.UnsupportedInput, match="requires a gradient"):
        vk.sequence_parallel_attention(*own, method="ring")


def check_refusals(rank):
    """Every rank raises, so that none waits."""
    q, k, v = random_qkv(DEVICE, heads=3, queries=9)
    with pytest.raises(vk.UnsupportedInput, match="k has 3 heads"):
        vk.sequence_parallel_attention(q, k, v, method="all_to_all")
    with pytest.raises(vk.UnsupportedInput, match="the ranks differ"):
        vk.sequence_parallel_attention(q, k, v, causal=rank == 0)
    with pytest.raises(vk.UnsupportedInput, match="v is torch.float16" if rank == 1 else "rank 1"):
        vk.sequence_parallel_attention(q, k, v.half() if rank == 1 else v)


def check_context_parallel(ranks):
    """In every order, each way in gives what torch's own function does there.

    On the CPU, torch can only share out its plain arithmetic, and that with no mask.
    """
    mesh = init_device_mesh(DEVICE, (ranks,))
    whole = random_qkv(DEVICE, queries=64 * ranks)

    def attempt(attend, *order):
        qkv = [x.clone() for x in whole]
        blocks = {
            "torch": context_parallel(mesh, buffers=qkv, buffer_seq_dims=[2] * 3),
            "ours": vk.override_sdpa("int8"),
        }
        with contextlib.ExitStack() as stack, sdpa_kernel(SDPBackend.MATH):
            reports = [stack.enter_context(blocks[name]) for name in order]
            out = attend(*qkv)
            alone = torch._C._nn.scaled_dot_product_attention(*qkv)
        assert all(report.kernels == {"torch": 1} for report in filter(None, reports))
        assert F.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention
        return out, alone

    def through_torch(*qkv):
        return F.scaled_dot_product_attention(*qkv)

    def through_transformers(*qkv):
        return attend(EXACT, None, *qkv, None, is_causal=False)[0].transpose(1, 2)

    expected, alone = attempt(through_torch, "torch")
    assert error(alone, expected.double()) > 0.1
    for function in (through_torch, through_transformers, vk.ModelNew()):
        for order in (["torch"], ["torch", "ours"], ["ours", "torch"]):
            assert torch.equal(attempt(function, *order)[0], expected)
    with pytest.raises(vk.UnsupportedInput, match="context_parallel is on"):
        attempt(lambda *qkv: attend(EXACT, None, *qkv, None, softcap=5.0), "torch")


def main():
    # Ranks that share a GPU cannot use NCCL, which would be chosen for them.
    backend = "gloo" if torch.cuda.is_available() else None
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=200))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    for heads in (ranks, 3):  # All-to-all, and the ring.
        for queries, keys in lengths(ranks):
            for causal in (False, True, "top_left"):
                check(heads, queries, keys, causal=causal)
        sinks = 3 + torch.randn(2 * heads, device=DEVICE)
        check(heads, *lengths(ranks)[2], causal=True, sinks=sinks, softcap=5.0, scale=0.3)
        check(heads, *lengths(ranks)[0], precision="int8")
    check(ranks, *lengths(ranks)[1], method="ring", causal=True)
    check_gradients(ranks)
    check_refusals(rank)
    if ranks == 4:
        group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
        for heads in (2, 3):
            check(heads, *lengths(2)[1], group, causal=True)
    check(ranks, *lengths(ranks)[1], init_device_mesh("cpu", (ranks,)).get_group(), causal=True)
    if DEVICE == "cpu":  # With GPU tensors it needs NCCL.
        check_context_parallel(ranks)
    dist.barrier()
    print(f"rank {rank} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
