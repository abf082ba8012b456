import pytest
import torch

import vortex_kernels as vk
from tests.ops.mla.support import random_bits, shifted
from tests.support import needs_gpu_memory, same_bits


def deepseek(device, tokens=33, heads=16, dtype=torch.bfloat16):
    """q_nope as a product over the heads leaves it, and q_rope as a slice of q."""
    q_nope = random_bits(device, heads, tokens, 512, dtype=dtype).transpose(0, 1)
    return q_nope, random_bits(device, tokens, heads, 192, dtype=dtype)[..., 128:]


def check(q_nope, q_rope):
    before = q_nope.clone(), q_rope.clone()
    q = vk.concat_mla_absorb_q(q_nope, q_rope)
    assert q.is_contiguous()
    assert same_bits(q, torch.cat(before, -1))
    assert all(map(same_bits, (q_nope, q_rope), before))
    return q


@pytest.mark.parametrize(
    ("tokens", "heads", "dtype"),
    [
        (1, 128, torch.bfloat16),
        (37, 5, torch.float8_e4m3fn),
        (0, 16, torch.half),
        (2, 65_536, torch.half),
    ],
    ids=str,
)
def test_equals_cat(device, tokens, heads, dtype, poisoned_outputs):
    check(*deepseek(device, tokens, heads, dtype))


LAYOUTS = {
    "one element in": lambda n, r: (n, shifted(r)),
    "columns strided": lambda n, r: (n.mT.contiguous().mT, r),
    "expanded": lambda n, r: (n[:1].expand_as(n), r[:, :1].expand_as(r)),
    "odd widths": lambda n, r: (n[..., :7], r[..., :3]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, poisoned_outputs):
    check(*LAYOUTS[layout](*deepseek(device)))


def test_under_torch_compile(device):
    parts = deepseek(device)
    assert same_bits(torch.compile(vk.concat_mla_absorb_q, backend="eager")(*parts), check(*parts))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    needs_gpu_memory(12)
    q_nope, q_rope = deepseek("cuda", 33_000, 128)
    q = vk.concat_mla_absorb_q(q_nope, q_rope)
    for rows in (slice(None, None, 33), slice(-3, None)):
        assert same_bits(q[rows], torch.cat([q_nope[rows], q_rope[rows]], -1))


@pytest.mark.gpu
def test_graph_replay():
    parts = deepseek("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = vk.concat_mla_absorb_q(*parts)
    for part in parts:
        part.normal_()
    graph.replay()
    assert same_bits(q, check(*parts))


BAD = {
    "q_rope is a NoneType": lambda n, r: (n, None),
    "q_rope is torch.float16": lambda n, r: (n, r.half()),
    "q_rope is on meta": lambda n, r: (n, r.to("meta")),
    r"q_nope has shape \[16, 512\]": lambda n, r: (n[0], r[0]),
    r"q_rope has shape \[33, 1, 64\]": lambda n, r: (n, r[:, :1]),
    "q_nope requires a gradient": lambda n, r: (n.detach().requires_grad_(), r),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments(device, message):
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.concat_mla_absorb_q(*BAD[message](*deepseek(device)))
