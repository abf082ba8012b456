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
from torch.distributed.tensor.experimental._context_parallel import _attention as ring
from torch.nn.attention import SDPBackend, sdpa_kernel

import vortex_kernels as vk
from tests.ops.attention.derivatives import assert_close, in_float64, seed_for
from tests.ops.attention.oracle import error, exact, random_qkv
from vortex_kernels.integrations.sdpa.scopes import Settings
from vortex_kernels.integrations.torch_flash import Activation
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


def check_dropout(ranks):
    """With equal scores and the identity as V, the output is the mask. The ranks' seeds agree."""
    own = 64 // ranks
    q = torch.zeros(2, ranks, own, 64, device=DEVICE).bfloat16()
    v = shard(torch.eye(64).to(q).expand(2, ranks, 64, 64), own, None).clone().requires_grad_()
    out = vk.sequence_parallel_attention(q, q, v, dropout_p=0.25, deterministic=True)
    kept = (out != 0).float()
    assert abs(kept.mean() - 0.75) < 0.03
    assert error(out, kept.double() / (64 * 0.75)) < 0.005
    if ranks > 1:
        assert abs((kept[:, 0] * kept[:, 1]).mean() - 0.75**2) < 0.05
    out.sum().backward()
    weights = out.detach().float().sum(2)  # of each key, from this rank's queries
    dist.all_reduce(weights)
    assert error(v.grad[..., 0], shard(weights.double(), own, None)) < 0.008


def check_refusals(rank):
    """Every rank raises, so that none waits."""
    q, k, v = random_qkv(DEVICE, heads=3, queries=9)
    with pytest.raises(vk.UnsupportedInput, match="k has 3 heads"):
        vk.sequence_parallel_attention(q, k, v, method="all_to_all")
    for name, value in (("window", (4, 0)), ("dropout_p", 0.1)):
        with pytest.raises(vk.UnsupportedInput, match=f"^{name} is .*'all_to_all'"):
            vk.sequence_parallel_attention(q, k, v, **{name: value})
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


def check_torchs_ring(rank, ranks):
    """The balanced ring inside `context_parallel`, with ours behind the flash operators."""

    def own(x):
        parts = x.chunk(2 * ranks, 2)
        return torch.cat([parts[rank], parts[-1 - rank]], 2)

    def swapped(*tensors):
        return [x.transpose(1, 2).to(DEVICE) for x in tensors]

    # The ring itself stays on the host, where gloo can serve it.
    def forward(q, k, v, is_causal):
        rest = None, None, q.shape[2], k.shape[2], 0.0, is_causal, False
        out, lse, *_ = torch.ops.aten._flash_attention_forward(*swapped(q, k, v), *rest)
        return out.transpose(1, 2).cpu(), lse.cpu()

    def backward(grad, query, key, value, out, logsumexp, is_causal):
        given = *swapped(grad, query, key, value, out), logsumexp.to(DEVICE), None, None
        state = [torch.empty(2, dtype=torch.uint64, device=DEVICE)] * 2
        rest = query.shape[2], key.shape[2], 0.0, is_causal, *state
        found = torch.ops.aten._flash_attention_backward(*given, *rest)
        return [x.transpose(1, 2).cpu() for x in found]

    whole = random_qkv("cpu", queries=96 * ranks)
    qkv, grad, group = [own(x) for x in whole], seed_for(*whole[::2]), dist.group.WORLD
    activation = Activation(DEVICE.upper())
    out, lse = ring._templated_ring_attention(group, 2, forward, *qkv, is_causal=True)
    found = ring._templated_ring_attention_backward(
        group, 2, backward, own(grad), "grad", *qkv, out, lse, True
    )
    activation.remove()
    assert error(out, own(exact(*whole, causal=True)[0])) < 0.005
    if DEVICE == "cuda":  # The reference does not go by the LSE that it is given.
        expected = in_float64(lambda *x: exact(*x, causal=True), whole, [grad])
        assert_close(found[:3], [own(x) for x in expected], qkv)


def on_nccl():
    """All that one GPU allows there: a single rank."""
    dist.init_process_group("nccl")
    for method in ("all_to_all", "ring"):
        check(2, [150], [200], method=method, causal=True)
    check(2, [150], [200], window=(30, 5))
    check_gradients(1)
    check_dropout(1)
    print("rank 0 passed")
    dist.destroy_process_group()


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
    check(ranks, *lengths(ranks)[2], window=(30, 5))
    check_gradients(ranks)
    check_dropout(ranks)
    check_refusals(rank)
    check_torchs_ring(rank, ranks)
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
    on_nccl() if "nccl" in sys.argv else main()
