"""The kernels behind the ceilings really do the work that they are credited with."""

import pytest
import torch

from vortex_kernels.probes import hardware_limits, sampling

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize("kind", hardware_limits.WGMMA_TYPES)
def test_wgmma(kind, poisoned_outputs):
    a, b = hardware_limits.wgmma_operands(kind, sampling.generator())
    product, counts = hardware_limits.launch_wgmma(kind, a, b, blocks=3, rounds=17)
    exact = a.double() @ b.double().T
    tolerance = {"bf16": 1e-5, "int8": 0, "fp8": hardware_limits.WGMMA_TOLERANCE}[kind]
    assert ((product - exact).norm(dim=(2, 3)) <= tolerance * exact.norm()).all()
    assert counts[:, 1].equal(17 * product[:, 0, 0, 0].double())


def test_the_fp8_accumulator_is_exact_on_small_integers():
    start, a, b = (
        torch.randint(-2, 3, shape, device="cuda").float()
        for shape in ((64, 8), (64, 512), (8, 512))
    )
    sums = hardware_limits.accumulate_fp8(start, *(x.to(torch.float8_e4m3fn) for x in (a, b)))
    assert sums.equal(start + a @ b.T)


def word(*parts):
    """Joins equal parts into 32 bits, the lowest first."""
    return torch.stack(parts, -1).view(torch.float32)[..., 0]


def byte(x):
    return x.view(torch.int32).clamp(0, 255).to(torch.uint8)


def low_bytes(x):
    return x[..., None].view(torch.uint8)[..., :2].unbind(-1)


STEPS = {
    "fma_f32": lambda x, y: x / 2 + y,
    "ex2_f32": lambda x, y: (-x).exp2(),
    "ex2_f16x2": lambda x, y: (-x.view(torch.float16)).exp2().view(torch.float32),
    "cvt_f32_s32": lambda x, y: x.view(torch.int32).float(),
    "cvt_pack_u8": lambda x, y: word(byte(y), byte(x), *low_bytes(y)),
    "cvt_bf16x2": lambda x, y: word(y.bfloat16(), x.bfloat16()),
    "cvt_e4m3x2": lambda x, y: word(
        *(z.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8) for z in (x, y, y, x))
    ),
}


@pytest.mark.parametrize("kernel", hardware_limits.INSTRUCTIONS)
@pytest.mark.parametrize("steps", [1, 2, 19])
def test_instructions(kernel, steps):
    state = torch.rand(2, 1024, 16, device="cuda").half().view(torch.float32)
    words = [word.contiguous() for word in state.unbind(2)]
    for i in list(range(8)) * steps:
        words[i] = STEPS[kernel](words[i], words[(i + 1) % 8])
    hardware_limits.launch_instruction(kernel, state.view(torch.uint32), steps)
    if kernel.startswith("ex2"):
        dtype = torch.float16 if kernel == "ex2_f16x2" else torch.float32
        torch.testing.assert_close(
            state.view(dtype), torch.stack(words, 2).view(dtype), atol=2e-3, rtol=0
        )
    else:
        assert state.view(torch.int32).equal(torch.stack(words, 2).view(torch.int32))
