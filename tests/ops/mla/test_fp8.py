import math

import pytest
import torch

import vortex_kernels as vk
from tests.ops.attention.problems import assert_compiles_cleanly
from tests.ops.mla.support import LAYOUTS, random_bits
from tests.support import Guarded, needs_gpu_memory, run_python, same_bits
from vortex_kernels.ops.mla.concat import CONCAT_SOURCE, concat_constants

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def deepseek(device, tokens=33, heads=12):
    k = random_bits(device, tokens, heads, 192, dtype=E4M3)
    shapes = (tokens, heads, 256), (tokens, 1, 64)
    kv, k_rope = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes)
    return k, kv[..., :128], k_rope


def assert_converted(k, k_nope, k_rope, scale):
    """A float64 quotient, rounded to fp32, is the right fp32 quotient."""
    joined = torch.cat([k_nope, k_rope.expand(-1, k.shape[1], -1)], -1).double()
    quotient = joined / torch.as_tensor(scale, dtype=torch.float32).to(joined).view(1)
    largest = torch.finfo(k.dtype).max
    expected = quotient.float().clamp(-largest, largest).to(k.dtype)
    torch.testing.assert_close(k.float(), expected.float(), atol=0, rtol=0, equal_nan=True)


def check(k, k_nope, k_rope, scale=0.03):
    before = k_nope.clone(), k_rope.clone()
    assert vk.concat_mla_k(k, k_nope, k_rope, scale=scale) is None
    assert all(map(same_bits, (k_nope, k_rope), before))
    assert_converted(k, k_nope, k_rope, scale)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("target", [E4M3, E5M2], ids=str)
def test_every_bit_pattern(device, source, target):
    k_nope = torch.arange(2**16, device=device).short().view(source).view(64, 8, 128)
    k_rope = random_bits(device, 64, 1, 64, dtype=source)
    for number in (1, 0.03, 3.0, 7.0, 1e-37, 1e-18, 1e18, 1e38, *torch.randn(20).exp().tolist()):
        for scale in (number, torch.tensor(float(number), device=device)):
            output = Guarded(64 * 8 * 192, target, device)
            check(output.inside.view(64, 8, 192), k_nope, k_rope, scale)
            assert output.guards_intact()


def test_saturation(device):
    k, k_nope, k_rope = deepseek(device)
    k_nope[0, 0, :5] = torch.tensor([math.inf, -1e30, 225, 3, math.nan])
    vk.concat_mla_k(k, k_nope, k_rope, 0.5)
    assert k[0, 0, :4].float().tolist() == [448, -448, 448, 6]
    assert k[0, 0, 4].float().isnan()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check(*LAYOUTS[layout](*deepseek(device)))


def test_odd_widths_and_no_tokens(device):
    k, k_nope, k_rope = deepseek(device)
    check(k[..., :10], k_nope[..., :7], k_rope[..., :3])
    check(k[:0], k_nope[:0], k_rope[:0])


@pytest.mark.gpu
def test_a_graph_follows_the_scale_on_the_device():
    tensors, scale = deepseek("cuda"), torch.ones(1, 1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        vk.concat_mla_k(*tensors, scale)
    scale.fill_(0.01)
    tensors[1].normal_()
    graph.replay()
    assert_converted(*tensors, 0.01)


@pytest.mark.gpu
def test_90000_tokens():
    needs_gpu_memory(10)
    tensors = deepseek("cuda", 90_000, 128)
    vk.concat_mla_k(*tensors, 0.03)
    assert_converted(*(x[89::90] for x in tensors), 0.03)
    assert_converted(*(x[-3:] for x in tensors), 0.03)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_it_compiles(arch):
    assert_compiles_cleanly(CONCAT_SOURCE, concat_constants(*deepseek("cpu")), arch=arch)


BAD = {
    "give a scale": lambda k, n, r: (k, n, r),
    "k is torch.bfloat16; accepted with": lambda k, n, r: (k.bfloat16(), n, r, 1.0),
    "k_nope is torch.float32; accepted with": lambda k, n, r: (k, n.float(), r.float(), 1.0),
    "k_rope is torch.float16, but k_nope": lambda k, n, r: (k, n, r.half(), 1.0),
    "scale is 0": lambda k, n, r: (k, n, r, 0),
    "scale is -1": lambda k, n, r: (k, n, r, -1),
    "scale is nan": lambda k, n, r: (k, n, r, math.nan),
    "scale is inf": lambda k, n, r: (k, n, r, math.inf),
    r"scale is \[1\]": lambda k, n, r: (k, n, r, [1]),
    "scale is torch.bfloat16": lambda k, n, r: (k, n, r, r.new_ones(1)),
    r"of shape \[2\]": lambda k, n, r: (k, n, r, r.new_ones(2).float()),
    "scale is on meta": lambda k, n, r: (k, n, r, torch.ones(1, device="meta")),
    "k overlaps scale": lambda k, n, r: (k, n, r, k.view(torch.float32)[-1, -1, -1]),
    "k overlaps k_rope": lambda k, n, r: (k, n, k.view(r.dtype)[:, -1:, -64:], 1.0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_change_nothing(device, message):
    k, k_nope, k_rope = deepseek(device)
    before = k.clone()
    with pytest.raises(vk.UnsupportedInput, match=message):
        vk.concat_mla_k(*BAD[message](k, k_nope, k_rope))
    assert same_bits(k, before)


def test_a_scale_tensor_of_0_is_named(device):
    script = f"""
import torch, vortex_kernels as vk
from tests.ops.mla.test_fp8 import deepseek
vk.concat_mla_k(*deepseek({device!r}), torch.zeros(1, device={device!r}))
torch.ones(1, device={device!r}).item()
"""
    done = run_python("-c", script, check=False)
    assert done.returncode and "scale must be from 1e-37" in done.stdout + done.stderr
