"""A small GPT learns the same with our attention as with SDPA."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import vortex_kernels as vk
from tests.ops.attention.oracle import error

WIDTH, HEADS, LENGTH, WORDS, STEPS = 128, 2, 64, 16, 60


class Block(nn.Module):
    def __init__(self, dropout_p):
        super().__init__()
        self.dropout_p = dropout_p
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout_p, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def losses(device, context, dropout_p=0.0):
    """Each token is to repeat the one three places back, which only attention can find."""
    torch.manual_seed(0)
    words, places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
    layers = nn.Sequential(Block(dropout_p), Block(dropout_p), nn.Linear(WIDTH, WORDS))
    model = nn.ModuleList([words, places, layers]).to(device)
    optimiser, found = torch.optim.Adam(model.parameters(), 3e-3), []
    with context as report:
        for tokens in torch.randint(WORDS, (STEPS, 8, LENGTH)).to(device):
            with torch.autocast(device, torch.bfloat16):
                logits = layers(words(tokens) + places.weight)
            loss = F.cross_entropy(logits[:, 3:].float().mT, tokens[:, :-3])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            found.append(loss.item())
    return torch.tensor(found), report


def test_the_loss_curve_is_sdpas(device, ours):
    expected, _ = losses(device, contextlib.nullcontext())
    found, report = losses(device, vk.override_sdpa())
    assert report.kernels == {ours: 2 * STEPS}
    assert expected[-1] < 0.1 * expected[0]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.large
def test_with_dropout_it_reaches_sdpas_loss(device, ours):
    """The masks differ, so the curves only agree on average."""
    expected, _ = losses(device, contextlib.nullcontext(), 0.1)
    found, report = losses(device, vk.override_sdpa(), 0.1)
    assert report.kernels == {ours: 2 * STEPS}
    assert expected[-10:].mean() < 0.3 * expected[0]
    torch.testing.assert_close(found[-10:].mean(), expected[-10:].mean(), atol=0.03, rtol=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize(("dtype", "kernel"), [(torch.bfloat16, "exact"), (None, "torch")], ids=str)
def test_compiled_training_takes_the_rules_kernel_and_is_counted(mode, dtype, kernel):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model = nn.Sequential(Block(0.0), Block(0.0)).cuda()
    compiled = torch.compile(model, fullgraph=True, mode=mode)

    def gradient(run, x):
        model.zero_grad()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = run(x).square().sum()
        loss.backward()
        return model[0].qkv[1].weight.grad.double()

    for step in range(4):  # A warm-up, the recording of CUDA graphs, and replays.
        x = torch.randn(8, 200, WIDTH, device="cuda")
        with vk.override_sdpa() as report:
            found = gradient(compiled, x)
        assert report.kernels == {kernel: 2} or (step and mode != "default")
        assert error(found, gradient(model, x)) < 0.02
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
